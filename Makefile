# The version in .python-version, else python3. The second directory escapes pyenv's reading of
# that file, which fails where the version is not installed.
PYTHON ?= $(shell for name in python$$(cat .python-version) python3; do for directory in . /; do \
	(cd $$directory && $$name -c 'import sys; print(sys.executable)') 2>/dev/null && exit; done; done)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: env demo test lint docs bench

env: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: env
	$(BIN)/gpu-ppls fit --demo --cpu
	$(BIN)/mpiexec -n 2 $(BIN)/gpu-ppls fit --demo --cpu --method deflate

test: env
	$(BIN)/python -m pytest -q -n 2

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: env
	$(BIN)/python docs/generate_api_reference.py

bench: env
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m bench
