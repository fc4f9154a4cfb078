PYTHON ?= python3
REPORTS ?= reports
BIN := .venv/bin

.PHONY: run test test-stand-in lint peers bench gpu-check reproduce

run: .venv/installed
	$(BIN)/python recipes/remix_longtail.py --quick --methods finetune er remix

# A process for each core. A file's tests stay together, so that those on SLURM take turns.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses=8 --dist=loadfile

# The GPU tests on a stand-in card, which is not a GPU: see docs/gpu.md.
test-stand-in: .venv/installed
	$(BIN)/python -m tests.stand_in $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# FFCV builds against OpenCV and TurboJPEG: see docs/data.md.
peers: .venv/installed
	$(BIN)/python -m pip install -q -e ".[ffcv,dali]"

bench: .venv/installed
	mkdir -p "$(REPORTS)"
	$(BIN)/python -m pytest bench --benchmark-json="$(REPORTS)/bench.json" --benchmark-quiet $(ARGS)
	$(BIN)/python -m bench.report "$(REPORTS)" "$(REPORTS)/bench.json"

# These two install nothing, so that they work offline: with no .venv they use the machine's packages.
OFFLINE := PYTHONPATH=src $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))

gpu-check:
	$(OFFLINE) -m bench.gpu_check "$(REPORTS)/gpu-check.json" $(ARGS)

reproduce:
	$(OFFLINE) -m bench.reproduce $(ARGS)

# In two steps, so that numba-cuda takes torch's CUDA toolkit. In one, pip picks the newest toolkit
# and then looks for an older torch that accepts it. From Python 3.15 on, the second step is skipped,
# because numba-cuda has no build for it yet.
.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15))' || \
		$(BIN)/python -m pip install -q -e ".[cu13]"
	touch $@
