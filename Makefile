PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test emulated lint bench gpu

demo: .venv/installed
	$(BIN)/python examples/digits/make_table.py
	$(BIN)/stoker train examples/digits/digits.yaml

# Three processes even on two cores, as many tests wait for a child.
# Each child would compile Stoker again where Python is told to write no bytecode.
test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 3 -q
	$(MAKE) emulated

# The `gpu` tests on an emulated CUDA device, which needs processes of its own.
emulated: .venv/installed
	EMULATE_CUDA=1 $(BIN)/pytest -n auto --maxprocesses 4 -q -rs

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install -q -e ".[bench]"
	$(BIN)/python -m benchmarks

# Installs nothing, so that it also serves on a GPU machine with no network.
gpu: export PYTHONPATH := $(CURDIR)/src:$(PYTHONPATH)
gpu:
	$(PYTHON) -m pytest -q -m gpu
	$(PYTHON) -m benchmarks gpu-mlp gpu-transformer gpu-cnn gpu-resnet50 --repeats 1
	$(PYTHON) -m benchmarks.seeds --device cuda --only stoker tuned --repeats 1
	$(PYTHON) -m benchmarks.skeleton --device cuda --files 200
	$(PYTHON) -m benchmarks.detection --device cuda --precision bf16 --size 640 --images 400 \
		--batch-size 8 --workers 8 --repeats 2

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
