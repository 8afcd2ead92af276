PYTHON ?= python3
# The newest release by default. To test another: make test TORCH=torch==2.15.0
TORCH ?= torch
OLDEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
# pip installs no bytecode, which is slow for torch. Python caches what it imports, or every subprocess would recompile it.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
# Three workers keep two cores busy, because many tests wait for a subprocess or a timeout.
PYTEST := $(BIN)/pytest -n 3 --dist worksteal
OLDEST_BIN := .venv-oldest/bin
CXX_SOURCES := $(shell find csrc tests/kernels/host -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo build test test-fast test-thorough test-oldest docs sanitize lint format benchmark performance install-check gpu-check gpu-tune

demo: .venv/installed
	$(BIN)/summ-ops demo

build: .venv/installed
	$(BIN)/summ-ops build

# mypy uses one core, so it runs beside the build.
test: .venv/installed
	$(MAKE) --jobs=2 --output-sync lint build
	$(PYTEST)

test-fast: build
	$(PYTEST) -m "not slow and not download and not thorough"

test-thorough: build
	$(PYTEST) -m thorough

# The op and model tests on the GPU test machines' versions. Like those machines, it runs the checkout without installing it.
test-oldest: .venv-oldest/installed
	$(OLDEST_BIN)/python -m pytest -n 2 --dist worksteal $(or $(ARGS),tests/ops tests/nn tests/models tests/decoding)

sanitize: .venv/installed
	$(BIN)/python -m tests.kernels.sanitize $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

docs: .venv/installed
	$(BIN)/python docs/generate_api.py

benchmark: .venv/installed
	$(BIN)/pytest benchmarks/

# Only the first setting includes torch.compile, which takes most of the time. With AVX2, torch's bfloat16 is very slow.
WIDE := $(BIN)/pytest benchmarks/ --wide
EAGER := not compiled and not in-graph
performance: .venv/installed
	mkdir -p results
	$(BIN)/pytest benchmarks/ --slow --benchmark-json results/usual.json -k "not (top_down_encoder and base)"
	$(WIDE) --benchmark-json results/wide.json
	$(WIDE) --benchmark-json results/one-thread.json -k "$(EAGER)" --threads 1
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
	  $(WIDE) --benchmark-json results/avx2.json -k "$(EAGER) and (not bfloat16 or wide-one)"
	$(BIN)/python -m benchmarks.publish results/usual.json results/wide.json results/one-thread.json results/avx2.json

# Creates a temporary environment with the latest dependencies, unless ARGS pins a version: ARGS=torch==2.15.0
install-check:
	$(PYTHON) -m tests.install.check $(ARGS)

# These two use the machine's own torch and Triton, so they need no network and no .venv.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-tune:
	$(PYTHON) -m benchmarks.gpu.tune $(ARGS)

.venv/installed: pyproject.toml setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable ".[dev]"
	touch $@

.venv-oldest/installed: pyproject.toml
	test -x $(OLDEST_BIN)/pip || $(OLDEST_PYTHON) -m venv .venv-oldest
	$(OLDEST_BIN)/pip install --quiet --upgrade pip
	$(OLDEST_BIN)/pip install --quiet --group oldest
	touch $@
