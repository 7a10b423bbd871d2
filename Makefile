# Everything is installed into $(VENV), at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint check-wheel install constraints

demo: install
	@$(BIN)/tokenrig demo

# The tests start hundreds of processes, which must not each compile the package.
test: $(VENV)/has-test
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The base install, from a wheel, must work with nothing else beside it.
check-wheel: $(VENV)/has-pip
	rm -rf build/wheel && $(PYTHON) -m venv --without-pip build/wheel
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	$(BIN)/python -m pip --python build/wheel install --quiet -c constraints.txt build/wheel/*.whl
	cd build/wheel && bin/python -c 'import tokenrig.cli.conversation'
	cd build/wheel && bin/python ../../build-support/try_base_install.py
	cd build/wheel && bin/tokenrig serve any --port 0 2>&1 | grep -F 'pip install ".[llamacpp]"'

install: $(VENV)/has-tokenrig

# Pins whatever the environment holds now. torch's own dependencies differ from build to build.
constraints: $(VENV)/has-test $(VENV)/has-lint
	{ echo "# The tested versions. Written by 'make constraints'."; \
	  $(BIN)/python -m pip list --format freeze --exclude-editable \
	  | grep -viE '^(nvidia|cuda|triton)' | sed 's/+.*//'; } > constraints.txt

$(VENV)/has-pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "tokenrig needs Python 3.11 or newer. Name one, as in: make demo PYTHON=python3.12"; \
	  exit 1; }
	@echo "Making a virtual environment in $(VENV)."
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) pip
	@touch $@

$(VENV)/has-llamacpp: $(VENV)/has-pip constraints.txt
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || { \
	  echo "llama.cpp needs a C++ compiler. Install one (g++ or clang++), then run make again."; \
	  exit 1; }
	@$(BIN)/python -c 'import llama_cpp' 2>/dev/null || \
	  echo "Compiling llama.cpp for this machine. It takes about 3 minutes on two cores, once."
	@CMAKE_BUILD_PARALLEL_LEVEL=$${CMAKE_BUILD_PARALLEL_LEVEL:-$$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)} \
	  $(INSTALL) llama-cpp-python \
	  -C cmake.define.LLAVA_BUILD=OFF \
	  -C "cmake.define.CMAKE_PROJECT_INCLUDE=$(CURDIR)/build-support/trim-llama.cmake"
	@touch $@

$(VENV)/has-tokenrig: $(VENV)/has-llamacpp pyproject.toml
	@echo "Installing tokenrig."
	@$(INSTALL) --editable ".[llamacpp]"
	@touch $@

# Most of torch, transformers and Ray is never imported, so it isn't compiled beforehand.
$(VENV)/has-test $(VENV)/has-lint: $(VENV)/has-%: $(VENV)/has-tokenrig
	@echo "Installing the $* tools."
	@$(INSTALL) --no-compile --group $*
	@touch $@
