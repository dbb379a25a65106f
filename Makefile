PYTHON ?= python3
BIN := .venv/bin
BENCH := $(PYTHON) -m botorch_opuq.benchmarks.cli

.PHONY: demo test gpu-check

demo: .venv/installed
	$(BIN)/opuq-bench two-peak --strategy ucb

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

# With the interpreter at hand, and nothing installed.
gpu-check:
	$(BENCH) gpu-check
	$(BENCH) two-peak --form parameters --strategy ucb --device cuda
	$(BENCH) advection --scale paper --rule bait --device cuda
	$(BENCH) wave --scale paper --rule bait --device cuda
	if $(PYTHON) -c 'import neuralop' 2>/dev/null; then $(PYTHON) -m examples.compare.fno step --device cuda; fi

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[ax,dask,dev]'
	touch $@
