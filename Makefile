# Every target first installs what it needs into a virtual environment.
PYTHON ?= python3
VENV ?= .venv
# The release of torch that tfuse is developed and measured on. It brings its own Triton.
TORCH ?= torch==2.11.*

BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint gate dashboard

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gate: $(READY)
	$(BIN)/python -m perf gate

dashboard: $(READY)
	$(BIN)/python -m perf dashboard
