PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu

demo: .venv/installed
	$(BIN)/python examples/digits/make_table.py
	$(BIN)/stoker train examples/digits/digits.yaml

test: .venv/installed
	$(BIN)/pytest -n auto --maxprocesses 4 -q

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install -q -e ".[bench]"
	$(BIN)/python -m benchmarks

# Installs nothing, so that it also serves on a GPU machine with no network.
gpu:
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(PYTHON) -m pytest -q -m gpu

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
