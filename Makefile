# Each target installs what it needs into .venv. Only Python and make are needed, and not root.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= .venv-lowest
OLDEST ?= .venv-transformers
NEWEST ?= .venv-python
# With TEST_EXTRA=test, PyTorch is not installed, and the tests that need it are skipped.
TEST_EXTRA ?= test-torch
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 4 --dist worksteal
IN_CI := not release and not soak
QUICK := -m "(essential or not slow) and not alone and $(IN_CI)" $(SIDE_BY_SIDE)

.PHONY: demo test test-all test-gpu test-lowest test-lowest-transformers test-newest release-check
.PHONY: lint bench bench-gpu soak
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-examples
	$(BIN)/python examples/digits.py run

test: $(VENV)/.with-$(TEST_EXTRA)
	$(BIN)/python -m pytest $(QUICK) $(ARGS)

test-all: $(VENV)/.with-test-all
	$(BIN)/python -m pytest $(QUICK)
	$(BIN)/python -m pytest -m "slow and not essential and not alone and $(IN_CI)" $(SIDE_BY_SIDE)
	$(BIN)/python -m pytest -m "alone and $(IN_CI)"

test-gpu: $(VENV)/.with-test-all
	$(BIN)/python -m pytest tests/gpu

# What CI has no time for. Needs root on Debian, and micromamba for the newest Python.
release-check: $(VENV)/.with-test-all .venv-skypilot/bin/sky
	bash .ci/system-packages slurm-client slurmctld slurmd
	$(BIN)/python -m pytest -m "release and not soak"
	$(MAKE) test-lowest test-lowest-transformers test-newest

test-newest: $(NEWEST)/bin/python
	$(MAKE) test PYTHON=$(abspath $<) VENV=.venv-newest TEST_EXTRA=test

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest $(QUICK) $(ARGS)

# The oldest transformers that pyproject.toml allows goes in a folder that comes first on the path.
# Its huggingface_hub lacks the pytest plugin that the newer one has registered, and its Mamba
# downloads a kernel.
test-lowest-transformers: $(VENV)/.with-test-all
	$(BIN)/python -m pip install --quiet --upgrade --target $(OLDEST) "transformers[kernels]==5.3.0"
	$(BIN)/python -m pip install --quiet --upgrade --target $(OLDEST) --no-deps accelerate==1.12.0
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -m pytest tests/transformers -m "$(IN_CI)" \
		-p no:huggingface_hub -k "not Mamba" --numprocesses 2 $(ARGS)

lint: $(VENV)/.with-test-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.with-bench
	$(BIN)/python -m tests.benchmarks $(ARGS)

bench-gpu: $(VENV)/.with-bench
	$(BIN)/python -m tests.benchmarks --gpu $(ARGS)

soak: $(VENV)/.with-test-all
	$(BIN)/python -m tests.simulation.soak $(ARGS)
	$(BIN)/python -m tests.simulation.soak --replicas --kills 300 $(ARGS)
	$(BIN)/python -m tests.oracle.soak
	$(BIN)/python -m pytest -m soak

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# The lowest version of each dependency that pyproject.toml allows. pip cannot choose those.
$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)/bin/python --compile-bytecode \
		--resolution lowest-direct --editable ".[test]"
	touch $@

# SkyPilot checks its own recipe. Its pins would hold back the other packages.
.venv-skypilot/bin/sky:
	$(PYTHON) -m venv .venv-skypilot
	.venv-skypilot/bin/python -m pip install --quiet "skypilot[aws]==0.14.*"

$(NEWEST)/bin/python:
	micromamba create --quiet --yes --prefix $(abspath $(NEWEST)) --channel conda-forge python=3.14

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
