PYTHON ?= python3
BIN := .venv/bin
# What `exportgate setup` installs for the tests. llama.cpp takes longest, so it comes first.
SETUPS := llama.cpp sentence-transformers optimum openvino-genai onnxruntime-genai
VERDICT_MUTANTS := 'exportgate.verdict.*' 'exportgate.store.ledger.*' 'exportgate.reports.link.*' 'exportgate.reports.outcome_json.*' '*.x_verdict_sections__*' '*.x__proven_lines__*' '*.x_ranked__*' '*.x__by_size__*' '*.x__by_speed__*' '*.x_merge__*' '*CellCollector*snapshots__*'
MUTANTS ?= 'exportgate.metrics.*' 'exportgate.scoring.*' 'exportgate.judge.*' $(VERDICT_MUTANTS)

.PHONY: run gpu test test-fast test-all setup lint mutants

run: .venv/ready
	$(BIN)/pytest -k "llama-mini or gemma4-mini"

# Installs the TensorRT and the ONNX Runtime that suit this machine's GPU, and checks every Gemma.
gpu: .venv/ready
	$(BIN)/exportgate setup gpu
	$(BIN)/pytest -k gemma --gpu

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest tests -n 2 --dist loadfile --durations=25

# All but the tests that export or start a run. tests/marking.py says which those are.
test-fast: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest tests -m "not exports" --durations=5

test-all:
	EXPORTGATE_TEST_ALL=1 $(MAKE) test

setup: .venv/ready $(SETUPS:%=.venv/%/ready)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Not in CI. Lists the changes to the code that compares, judges and decides which no test notices.
mutants: .venv/ready
	$(BIN)/pip install --quiet --constraint constraints.txt mutmut==3.10.0
	rm -rf build/mutants
	mkdir -p build
	OMP_NUM_THREADS=1 $(BIN)/mutmut run --max-children 1 $(MUTANTS)
	$(BIN)/mutmut results | grep -v 'not checked' || true

.venv/ready: pyproject.toml constraints.txt
	@echo "Installing exportgate and its libraries in .venv, which takes a minute or two"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --constraint constraints.txt --editable ".[all,dev]" > .venv/pip.log 2>&1 || { cat .venv/pip.log; exit 1; }
	@touch $@

.venv/%/ready: | .venv/ready
	@$(BIN)/exportgate setup $*
	@touch $@
