"""Properties of the package as a whole. import-linter checks the import direction."""

import re
from pathlib import Path

import botorch_opuq as opuq

API_PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def test_api_page_lists_every_public_name():
    documented_names = set(re.findall(r"`(\w+)", API_PAGE.read_text(encoding="utf-8")))
    assert set(opuq.__all__) - documented_names == set()
