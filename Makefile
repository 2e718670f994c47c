# Every target first installs what it needs into a virtual environment.
PYTHON ?= python3
VENV ?= .venv
# The release of torch that tfuse is developed and measured on. It brings its own Triton.
TORCH ?= torch==2.11.*

BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-long fuzz fuzz-large fuzz-products fuzz-attention fuzz-memory fuzz-state sanitize ops-table lint gate dashboard

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=worksteal

# The long tests, in the first shard, and every op of PyTorch's OpInfo database.
# A second run resumes the first, and shards share one folder.
SHARD ?= 1/1
ONLY ?=
COMMIT = $(shell git rev-parse --short HEAD)
OPINFO_RESULTS ?= build/opinfo/$(COMMIT)

test-long: $(READY)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[models]"
	$(if $(filter 1/%,$(SHARD)),$(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=8 -m long)
	PYTHONPATH=tests $(BIN)/python tests/opinfo/opinfo_run.py $(OPINFO_RESULTS) --shard $(SHARD) --only='$(ONLY)'

PROGRAMS ?= 20000

fuzz: $(READY)
	PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz_run.py build/fuzz/$(COMMIT) --programs $(PROGRAMS) --shard $(SHARD)

fuzz-large: $(READY)
	PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz_run.py build/fuzz-large/$(COMMIT) --large --programs $(PROGRAMS) --shard $(SHARD)

fuzz-products: PROGRAMS = 5000
fuzz-products: $(READY)
	PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz_run.py build/fuzz-products$(if $(LARGE),-large)/$(COMMIT) --products \
		$(if $(LARGE),--large) --compile 10 --programs $(PROGRAMS) --shard $(SHARD)

fuzz-attention: PROGRAMS = 1000
fuzz-attention: $(READY)
	PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz_attention_run.py build/fuzz-attention/$(COMMIT) --programs $(PROGRAMS) --shard $(SHARD)

fuzz-memory: PROGRAMS = 1000
fuzz-memory: $(READY)
	PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz_memory_run.py build/fuzz-memory/$(COMMIT) --programs $(PROGRAMS) --shard $(SHARD)

fuzz-state: PROGRAMS = 5000
fuzz-state: $(READY)
	PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz_state_run.py build/fuzz-state/$(COMMIT) --programs $(PROGRAMS) --shard $(SHARD)

sanitize: $(READY)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=.:tests compute-sanitizer --tool memcheck --error-exitcode 1 \
		--kernel-name kns=tfuse_ $(BIN)/python tests/sanitize_workloads.py --shard $(SHARD)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=.:tests compute-sanitizer --tool memcheck --error-exitcode 1 \
		--kernel-name kns=tfuse_ $(BIN)/python tests/sanitize_workloads.py --suite products,attention --divisor 1 --shard $(SHARD)

ops-table: $(READY)
	PYTHONPATH=tests $(BIN)/python tests/opinfo/opinfo_table.py $(OPINFO_RESULTS) docs/ops.md

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gate: $(READY)
	$(BIN)/python -m perf gate

dashboard: $(READY)
	$(BIN)/python -m perf dashboard
