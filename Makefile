PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test test-peers lint bench

train: $(VENV)/.installed
	$(BIN)/sneppx train $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-peers: $(VENV)/.installed-dev $(VENV)/.installed-peers
	$(BIN)/pytest -m peers tests/peers $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench
	for name in attention grouped_matmul linear_scan train_step footprint spmv spmm pagerank; do \
		$(BIN)/python -m experiments.benchmarks.$$name || exit; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
