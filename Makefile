# Each target sets up all it needs in .venv, from the versions in requirements-dev.txt.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# Modules are compiled at their first import, and the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test demo lint bench

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -q $(ARGS)

demo: $(READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# torch goes first and alone, so that nothing else picks another build of it.
$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$$(grep '^torch==' requirements-dev.txt)"
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt -e .
	touch $@
