# Everything is installed into $(VENV), at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Only for packages that need no compiling and have one build, since it prefers uv to pip.
QUICK_INSTALL := $(BIN)/python build-support/install.py
# Those that work: a Mac without Xcode's tools has a cc too.
C_COMPILER := $(shell for name in $(firstword $(CC)) cc gcc clang; do \
  $$name -E src/tokenrig/backends/native/kernels/thread_pool.c >/dev/null 2>&1 && echo $$name; done)
# The tests start hundreds of processes, which must not each compile the modules that they import.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder
WORKERS ?= 2
# The build of conda-forge's llama.cpp that the conformance suite is run against.
LLAMA_SERVER_PACKAGE := llama.cpp=9222=cpu_*
LLAMA_SERVER := $(abspath $(VENV))/llama-server/bin/llama-server

.PHONY: demo check test lint check-wheel install llamacpp llama-server constraints

# The demo starts several processes, which must not each compile the modules that they import.
demo: install
	@PYTHONDONTWRITEBYTECODE= $(BIN)/tokenrig demo $(if $(PORT),--port $(PORT))

# Lint and the quick tests, to run before each commit.
check: lint
	$(PYTEST) --numprocesses 2 --quick --quiet

# `make test ARGS=--record-durations` updates tests/durations.json, which orders the test files.
test: export TOKENRIG_TESTS_LLAMA_SERVER ?= $(wildcard $(LLAMA_SERVER))
test: $(VENV)/has-tools $(VENV)/has-llamacpp
	$(PYTEST) --numprocesses $(WORKERS) $(ARGS)

lint: $(VENV)/has-tools $(VENV)/has-llamacpp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z '*.c' '*.h' | xargs -0 -r $(BIN)/clang-format --dry-run --Werror

# The base install, from a wheel, must work with nothing else beside it.
check-wheel: export PYTHONDONTWRITEBYTECODE =
check-wheel: $(VENV)/has-tokenrig
	rm -rf build/wheel && $(PYTHON) -m venv --without-pip build/wheel
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	$(BIN)/python -m pip --python build/wheel install --quiet --no-compile -c constraints.txt \
	  build/wheel/*.whl
	cd build/wheel && bin/python -c 'import tokenrig.cli.terminal_chat'
	cd build/wheel && bin/python ../../build-support/try_base_install.py

install: $(VENV)/has-tokenrig $(if $(C_COMPILER),,$(VENV)/has-compiler)

llamacpp: $(VENV)/has-llamacpp

# Optional: without it, the tests of the llama-server engine's conformance skip. It takes 930 MB.
llama-server: | $(VENV)/pyvenv.cfg
	@command -v micromamba >/dev/null || { echo "This needs micromamba on PATH."; exit 1; }
	@echo "Installing llama-server."
	@micromamba create --yes --quiet --prefix $(abspath $(VENV))/llama-server --override-channels \
	  --channel conda-forge '$(LLAMA_SERVER_PACKAGE)'

# Pins whatever the environment holds now. torch's own dependencies differ from build to build.
# uv and ziglang are not always installed, and then keep their pins.
constraints: $(VENV)/has-tools $(VENV)/has-llamacpp
	{ $(BIN)/python -m pip list --format freeze --exclude-editable; \
	  grep -E '^(uv|ziglang)==' constraints.txt; } \
	  | grep -viE '^(nvidia|cuda|triton)' | sed 's/+.*//' | awk -F== '!seen[$$1]++' \
	  | LC_ALL=C sort -f -t= -k1,1 > $(VENV)/pins
	{ echo "# The tested versions. Written by 'make constraints'."; cat $(VENV)/pins; } \
	  > constraints.txt

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "tokenrig needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12"; \
	  exit 1; }
	@echo "Making a virtual environment in $(VENV)."
	@$(PYTHON) -m venv --without-pip $(VENV)

# The pip that comes with Python may be too old for --group and -C, so the tested one is installed.
$(VENV)/has-tokenrig: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	@echo "Installing tokenrig."
	@$(QUICK_INSTALL) pip --editable .
	@touch $@

$(VENV)/has-compiler: $(VENV)/has-tokenrig
	@echo "There is no C compiler here, so one is installed in $(VENV). It takes 410 MB."
	@$(QUICK_INSTALL) --editable ".[compiler]"
	@touch $@

$(VENV)/has-llamacpp: constraints.txt | $(VENV)/has-tokenrig
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || { \
	  echo "llama.cpp needs a C++ compiler. Install one (g++ or clang++), then run make again."; \
	  exit 1; }
	@$(BIN)/python -c 'import llama_cpp' 2>/dev/null || \
	  echo "Compiling llama.cpp for this machine. It takes about 3 minutes on two cores, once."
	@CMAKE_BUILD_PARALLEL_LEVEL=$${CMAKE_BUILD_PARALLEL_LEVEL:-$$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)} \
	  MAKEFLAGS= $(INSTALL) llama-cpp-python \
	  -C cmake.define.LLAVA_BUILD=OFF \
	  -C "cmake.define.CMAKE_PROJECT_INCLUDE=$(CURDIR)/build-support/trim-llama.cmake"
	@touch $@

# pip installs these, since its configuration may choose torch's build. A CUDA build is 3 GB.
# Most of torch, transformers and Ray is never imported, so it isn't compiled beforehand.
# llama.cpp needs none of them, so `make --jobs` can compile it meanwhile.
$(VENV)/has-tools: $(VENV)/has-tokenrig
	@echo "Installing the test and lint tools."
	@$(INSTALL) --no-compile --group test --group lint
	@touch $@
