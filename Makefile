# Each target installs what it needs into .venv. Only Python and make are needed, and not root.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench soak
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-examples
	$(BIN)/python examples/digits.py run

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -m "not slow"

test-all: $(VENV)/.with-test-all
	$(BIN)/python -m pytest

lint: $(VENV)/.with-test-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.with-bench
	$(BIN)/python -m tests.benchmarks $(ARGS)

soak: $(VENV)/.with-test
	$(BIN)/python -m tests.simulation.soak $(ARGS)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
