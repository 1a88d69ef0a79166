PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
BUILD := build/dev
TORCH := torch==2.11.0
BUILD_REQUIREMENTS := '$(TORCH)' 'scikit-build-core>=1.2' 'pybind11>=3.0'
DEBIAN_PACKAGES := g++ cmake ninja-build ccache nlohmann-json3-dev libxxhash-dev libgtest-dev

# One compiler a core; Ninja's default of two more only takes memory.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

# A file's tests stay together, since they share models and clusters.
PYTEST = $(BIN)/pytest -q -n $(WORKERS) --dist loadfile --no-loadscope-reorder
WORKERS ?= 2

CPP_FILES = $(shell find src tests -name '*.cpp' -o -name '*.cu' -o -name '*.h')

.PHONY: install quickstart quickstart-offline check test test-cpp test-python test-thorough test-single-rank bench lint format \
	ledger gpu-kit gpu-check gpu-check-rehearsal bundle compat cross docs fuzz sanitize sanitize-threads system-packages clean always

install: $(VENV)/.installed
	cmake --build $(BUILD)
	cmake --install $(BUILD) --prefix "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')" >/dev/null

quickstart: install
	$(BIN)/onefold quickstart

quickstart-offline: install
	$(BIN)/onefold quickstart --offline

# Files that differ from the upstream branch, or else from the last commit.
BASE ?= $(shell git merge-base HEAD @{upstream} 2>/dev/null || echo HEAD)
CHANGED = $(shell git diff --name-only --diff-filter=d $(BASE); git ls-files --others --exclude-standard)
CHANGED_CPP = $(filter %.cpp %.cu %.h,$(CHANGED))
QUICK_TESTS = $(foreach topic,layers cli sft grpo data row_keys plan,tests/python/test_$(topic).py)

check: test-cpp
	$(PYTEST) -m 'not thorough' $(sort $(QUICK_TESTS) $(filter tests/python/test_%.py,$(CHANGED)))
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(if $(filter %.py %.pyi,$(CHANGED)),$(BIN)/mypy)
	$(if $(CHANGED_CPP),$(BIN)/clang-format --dry-run --Werror $(CHANGED_CPP))
	$(if $(CHANGED_CPP),$(BIN)/python .ci/clang_tidy.py $(BUILD) $(CHANGED_CPP))

test: test-cpp test-python

test-cpp: install
	$(BUILD)/onefold_tests --gtest_brief=1
	ATEN_CPU_CAPABILITY=avx2 $(BUILD)/onefold_tests --gtest_brief=1 --gtest_filter='Backends/*cpu_float32:Hybrid*'

test-python: install
	$(PYTEST) -m 'not thorough'

test-thorough: install
	$(PYTEST) -m thorough

test-single-rank: test-cpp
	$(BIN)/pytest -q $(foreach topic,sft grpo families generate resume,tests/python/test_$(topic).py)

# The oldest torch that is supported and the newest, each in an environment of its own.
COMPAT ?= torch==2.9.* torch
compat:
	set -ef; for torch in $(COMPAT); do \
		folder=build/compat/$$(echo $$torch | tr -d '=*'); \
		$(MAKE) test-single-rank TORCH=$$torch VENV=$$folder/venv BUILD=$$folder/engine; \
	done

CONFIGURE = cmake -S . -G Ninja -DONEFOLD_CUDA_KERNELS=OFF -DPython_EXECUTABLE=$(abspath $(BIN)/python) \
	-Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir)

# Compiles, without linking, as an Ascend container would. Debian's package is g++-11-aarch64-linux-gnu.
cross: $(VENV)/.installed
	$(CONFIGURE) -B build/cross -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++-11
	cmake --build build/cross --target onefold_core

# Optimised, so that it fuses multiplies and adds, and so rounds, as the released build does.
sanitize: $(VENV)/.installed
	$(CONFIGURE) -B build/sanitize -DONEFOLD_BUILD_TESTS=ON -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_CXX_FLAGS='-g1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	cmake --build build/sanitize --target onefold_tests
	build/sanitize/onefold_tests --gtest_brief=1

# TSan cannot see into LibTorch or OpenMP, so it is left to judge our own accesses, on one compute thread.
sanitize-threads: $(VENV)/.installed
	$(CONFIGURE) -B build/sanitize-threads -DONEFOLD_BUILD_TESTS=ON -DCMAKE_CXX_FLAGS='-g1 -fsanitize=thread'
	cmake --build build/sanitize-threads --target onefold_tests
	OMP_NUM_THREADS=1 TSAN_OPTIONS='halt_on_error=1 ignore_noninstrumented_modules=1' setarch -R \
		build/sanitize-threads/onefold_tests --gtest_brief=1 --gtest_filter='QueueTest.*' --gtest_repeat=20

# Debian's packages are clang-19, libclang-rt-19-dev and libomp-19-dev. Findings stay in build/fuzz.
CLANG ?= clang++-19
PARSERS ?= $(notdir $(wildcard tests/fuzz/seeds/*))
SECONDS_EACH ?= 60
fuzz: $(VENV)/.installed
	$(CONFIGURE) -B build/fuzz -DONEFOLD_FUZZ=ON -DCMAKE_CXX_COMPILER=$(CLANG)
	cmake --build build/fuzz
	set -e; cd build/fuzz; for parser in $(PARSERS); do \
		mkdir -p corpus/$$parser; \
		ONEFOLD_FUZZ=$$parser ./onefold_fuzz -max_total_time=$(SECONDS_EACH) -timeout=10 -verbosity=0 \
			-print_final_stats=1 -print_funcs=0 corpus/$$parser $(CURDIR)/tests/fuzz/seeds/$$parser; \
	done

docs: install
	$(BIN)/python docs/generate.py

# The host's Python and processor, and any extras.
FOR ?= 3.11 aarch64
bundle: $(VENV)/.installed
	$(BIN)/python bundle/pack.py $(BUILD) $(FOR) $(EXTRAS)

TURNS ?= 3
bench: install
	if command -v llama-batched-bench >/dev/null; then $(BIN)/pip install --quiet gguf; fi
	$(BIN)/python bench/run.py --turns $(TURNS) $(ROWS)

STAND_INS = PYTHONPATH=$(CURDIR)/tests:$(CURDIR)/tests/python $(BIN)/python -m stand_ins

ledger: install
	$(STAND_INS).ledger $(OPTIONS)

# For a GPU host without a network: what is missing there, for its Python.
HOST_PYTHON ?= 3.12
gpu-kit: $(VENV)/.installed
	$(BIN)/python bundle/gpu_kit.py $(BUILD) $(HOST_PYTHON)

# Where `make install` has not been run, the script builds with the host's own torch.
MINUTES ?= 10
HAS_VENV := $(wildcard $(VENV)/.installed)
gpu-check: $(if $(HAS_VENV),install)
	$(if $(HAS_VENV),$(BIN)/python,$(PYTHON)) bench/gpu_check.py --minutes $(MINUTES) $(STAGES)

gpu-check-rehearsal: install
	TORCHDYNAMO_DISABLE=1 $(STAND_INS).cuda $(BIN)/python bench/gpu_check.py --miniature --minutes 30 \
		--work build/gpu-check-rehearsal $(STAGES)

lint: install
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/clang_tidy.py $(BUILD)

format: $(VENV)/.installed
	$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

$(VENV)/.installed: pyproject.toml $(if $(wildcard $(BUILD)/build.ninja),,always) | system-packages
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(BUILD_REQUIREMENTS)
	@echo "Building the engine; the first time takes about five minutes on two cores."
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[test,lint]' \
		-Cbuild-dir=$(BUILD) -Ccmake.define.ONEFOLD_BUILD_TESTS=ON
	touch $@

# Elsewhere than on Debian and Ubuntu, CMake says what is missing and fetches the libraries.
system-packages:
	@command -v dpkg-query >/dev/null || exit 0; \
	wanted="$(DEBIAN_PACKAGES)"; \
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || wanted="$$wanted python3-venv"; \
	$(PYTHON) -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null \
		|| wanted="$$wanted python3-dev"; \
	missing=$$(for name in $$wanted; do \
		dpkg-query -W -f '$${Status}' $$name 2>/dev/null | grep -q 'ok installed' || echo $$name; done); \
	if [ -z "$$missing" ]; then exit 0; fi; \
	if [ "$$(id -u)" != 0 ]; then echo "Run this first: sudo apt-get install -y" $$missing; exit 1; fi; \
	apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $$missing

clean:
	rm -rf build $(VENV)
