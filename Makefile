PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One test process per core suits a CPU. On a single GPU, try WORKERS=2.
WORKERS ?= auto

# The oldest torch that setup.cfg admits, with a torchvision and a torchao that import on it.
# Its Triton's interpreter needs a NumPy before 2.4.
OLDEST := torch==2.9.1 torchvision==0.24.1 torchao==0.16.0 numpy==2.3.5

# An install compiles the C kernels, so it is made again when they change.
BUILD := setup.cfg setup.py $(wildcard precision_kit/kernels/native/csrc/*)

.PHONY: demo test test-quick test-oldest lint docs

demo: $(VENV)/.demo-installed
	$(BIN)/python examples/digits_vit.py

test: $(VENV)/.test-installed
	$(BIN)/python -m pytest -q -n $(WORKERS) --maxprocesses 8 --dist worksteal $(ARGS)

test-quick:
	$(MAKE) test ARGS="-m 'not slow' $(ARGS)"

test-oldest:
	$(MAKE) test VENV=$(VENV)-oldest PINS="$(OLDEST)"

docs: $(VENV)/.test-installed
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy precision_kit

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo-installed: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install -e ".[vision,examples]"
	touch $@

$(VENV)/.test-installed: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install -e ".[vision,bnb,accelerate,lightning,onnx,transformers,diffusers,examples,bench,dev]" $(PINS)
	touch $@ $(VENV)/.demo-installed
