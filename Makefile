# The version in .python-version has every optional library. Any other from 3.12 on works too.
PREFERRED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PREFERRED_PYTHON) -c '' 2>/dev/null && echo $(PREFERRED_PYTHON) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := api cli common data ensemble evaluate fusion infer models ood reconstruction report serve store train
BUILD_INPUTS := pyproject.toml setup.py $(shell find csrc -type f)
MODULES := $(shell find $(SOURCES) -name '*.py')

# The install leaves bytecode to first use, which saves minutes, so Python must be free to write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench bench-pipeline

demo: $(VENV)/installed
	$(BIN)/sigmadepth demo

test: $(VENV)/installed lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p sigmadepth
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/python -m bench

bench-pipeline: $(VENV)/installed
	$(BIN)/python -m bench.pipeline throughput
	$(BIN)/python -m bench.pipeline interfaces

# A strict editable install is a tree of links, which mypy can follow; a new module needs a new link.
$(VENV)/installed: $(BUILD_INPUTS) $(VENV)/modules
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --prefer-binary --no-compile -e ".[dev]" --config-settings editable_mode=strict
	touch $@

$(VENV)/modules: FORCE
	@mkdir -p $(VENV)
	@echo $(MODULES) | cmp -s - $@ || echo $(MODULES) > $@

FORCE:
