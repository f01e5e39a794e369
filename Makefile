PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench

# Warm a small transformer block, serve it, and print its time and error.
run: .venv/installed
	$(BIN)/python examples/transformer_block.py build/block.onnx
	$(BIN)/cinn-ray warm configs/block.toml
	$(BIN)/python examples/serve_block.py build/block.onnx build/kernels.db

test: .venv/installed-dev
	$(BIN)/python -m pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The figures of docs/performance.md. Takes about half an hour, on an otherwise idle machine.
bench: .venv/installed-dev
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/python benchmarks/workloads/side_by_side.py --work build/bench
	$(BIN)/python benchmarks/workloads/tuned_against_default.py --work build/bench
	$(BIN)/python benchmarks/minilm.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
