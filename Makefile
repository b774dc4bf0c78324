PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-all setup lint

run: .venv/ready
	$(BIN)/pytest -k "llama-mini or gemma4-mini"

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest tests -n 2 --dist loadfile

test-all:
	EXPORTGATE_TEST_ALL=1 $(MAKE) test

setup: .venv/ready .venv/optimum/ready

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	touch $@

.venv/optimum/ready: | .venv/ready
	$(BIN)/exportgate setup optimum
	touch $@
