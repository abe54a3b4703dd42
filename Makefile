# Each target sets up all it needs in .venv, from the versions in requirements-dev.txt.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO_READY := .venv/.demo-ready

# Modules are compiled at their first import, and the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick demo lint bench

# One worker more than two cores, since many tests wait for a process or a server.
test: $(READY)
	$(if $(ARGS),,$(BIN)/python -m pytest -n 2 -q tests/gpus)
	$(BIN)/python -m pytest -n 3 --dist worksteal -q $(ARGS)

quick: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -p tests.quick -m 'not slow' --durations 5 $(ARGS)

demo: $(DEMO_READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

$(DEMO_READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c requirements-dev.txt -e . scikit-learn
	touch $@

# torch is there by now, so nothing else picks another build of it.
$(READY): $(DEMO_READY)
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	touch $@
