PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: run test test-quick test-slow test-arm lint

run: .venv/run-installed
	$(BIN)/halfmax bench --quick

test: lint
	$(PYTEST)

test-quick: .venv/dev-installed
	$(PYTEST) tests/contract tests/test_architecture.py tests/test_docstrings.py tests/test_reference.py

test-slow: .venv/dev-installed
	$(BIN)/pytest --quiet -m slow

test-arm: .venv/arm-installed
	$(BIN)/pytest --quiet -m arm tests/cpu

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# PyTorch is left out here: on Linux it can be gigabytes.
.venv/run-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable . jax onnx onnxruntime scipy
	touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[dev]" torch==2.13.0
	touch $@

.venv/arm-installed: tools/install_arm.sh .venv/dev-installed
	sh tools/install_arm.sh .venv/arm $(BIN)/python
	touch $@
