"""The package depends on Ax only in `botorch_opuq.ax`, and on its private names in one module."""

import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import botorch_opuq as opuq

SUBCLASSED_AX_MODULES = [
    "api/client.py",
    "adapter/base.py",
    "adapter/torch.py",
    "core/experiment.py",
    "core/parameter.py",
    "generation_strategy/generation_node.py",
    "orchestration/orchestrator.py",
    "service/utils/best_point_mixin.py",
    "storage/sqa_store/with_db_settings_base.py",
    "utils/common/base.py",
]


def test_private_ax_names_exist_and_occur_only_in_the_internals_module():
    ax_source = "".join((files("ax") / name).read_text() for name in SUBCLASSED_AX_MODULES)
    for path in (Path(opuq.__file__).parent / "ax").glob("*.py"):
        private_names = set(re.findall(r"(?:\.|def )(_[a-z]\w+)", path.read_text()))
        ax_names = {
            name for name in private_names if re.search(rf"(self\.|def ){name}\b", ax_source)
        }
        assert ax_names == (private_names if path.stem == "internals" else set())


def test_package_imports_without_ax():
    script = "import sys; sys.modules['ax'] = None; import botorch_opuq"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
