PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One test process per core suits a CPU. On a single GPU, try WORKERS=2.
WORKERS ?= auto

.PHONY: demo test lint

demo: $(VENV)/.demo-installed
	$(BIN)/python examples/digits_vit.py

test: $(VENV)/.test-installed
	$(BIN)/python -m pytest -q -n $(WORKERS) --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy precision_kit

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo-installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e ".[vision,examples]"
	touch $@

$(VENV)/.test-installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e ".[vision,bnb,accelerate,lightning,onnx,transformers,examples,bench,dev]"
	touch $@ $(VENV)/.demo-installed
