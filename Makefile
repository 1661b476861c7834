# Each target sets up .venv and builds the package first.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# Without bytecode, each of the tests' subprocesses would compile torch's modules again.
unexport PYTHONDONTWRITEBYTECODE
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test test-builds lint bench gpu-check wheel

demo: $(VENV)/extra-demo
	python examples/demo.py

test: $(VENV)/extra-dev
	OMP_WAIT_POLICY=passive python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-builds: $(VENV)/extra-dev
	OMP_WAIT_POLICY=passive python -m pytest -q -n 2 --dist worksteal -m other_builds tests/build

lint: $(VENV)/extra-dev
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CXX_FILES)
	mypy

bench: $(VENV)/extra-dev
	python bench $(ARGS)

gpu-check: $(VENV)/extra-dev
	python bench/gpu_check.py $(ARGS)

# A binary also runs on the later minor versions of its architecture. The PTX serves 11.x, and
# everything after 12.x.
wheel: $(VENV)/ready
	TORCH_CUDA_ARCH_LIST='7.5;8.0;9.0;10.0+PTX;12.0' NVCC_APPEND_FLAGS=--compress-mode=size \
		pip wheel --no-build-isolation --no-deps --wheel-dir dist .

# With --no-compile, only the modules that are imported get bytecode.
$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	pip install --quiet --no-compile --upgrade pip setuptools ninja numpy 'torch>=2.11'
	touch $@

# This environment runs on one processor, so only its instruction set is optimized.
$(VENV)/built: $(VENV)/ready setup.py pyproject.toml $(filter csrc/%,$(CXX_FILES))
	TORCHEXT_OPTIMIZE_NATIVE_ONLY=1 pip install --quiet --no-build-isolation --editable .
	touch $@

# With --only-deps, a second extra does not compile the kernels again.
$(VENV)/extra-%: $(VENV)/built
	pip install --quiet --no-compile --no-build-isolation --only-deps '.[$*]'
	touch $@
