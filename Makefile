PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
TITAN_IMPORTS := array-record attn-gym cloudpickle einops etils grain httpx portpicker prime-pydantic-config renderers \
	spmd-types torch-remat

.PHONY: demo test campaign limits test-servers lint

demo: .venv/.train
	rm -rf runs/demo
	$(BIN)/python examples/demo/corpus.py runs/demo/data
	$(BIN)/stepfeed train examples/demo/recipe.yaml --stop-at 150
	$(BIN)/stepfeed train examples/demo/recipe.yaml
	$(BIN)/python examples/demo/summary.py runs/demo

# The tests start many processes, which need cached bytecode. Page faults take much of their time, so glibc is
# told to use huge pages, and to keep 256 MiB of freed memory.
test: export PYTHONDONTWRITEBYTECODE =
test: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

campaign: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m campaign $(ARGS)

limits: .venv/.dev
	$(BIN)/python tests/campaign/limits.py

test-servers: .venv/.dev
	$(BIN)/python -m pytest -s tests/test_real_servers.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("stepfeed needs Python 3.11+: make PYTHON=python3.12 …")'
	$(PYTHON) -m venv .venv

.venv/.train: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[train]'
	touch $@

# The tests read trl's stock chat templates, and check the drafter against speculators' model.
# litdata and mosaicml-streaming write the shards that the tests read.
# torchtitan and megatron-core train on the tests' batches, and TITAN_IMPORTS is what torchtitan imports.
# Their own dependencies would bring another torch.
.venv/.dev: .venv/.train
	$(INSTALL) --editable '.[all,dev]'
	$(INSTALL) --no-deps trl speculators hs-connectors litdata mosaicml-streaming
	$(INSTALL) --no-deps megatron-core torchtitan $(TITAN_IMPORTS)
	touch $@
