# Each target sets up what it needs in .venv and build/. `make help` lists them.

PYTHON ?= python3
JOBS ?= $(shell nproc)
# For CMake, such as DEFINES="SPMUL_CUDA=OFF SPMUL_WERROR=ON".
DEFINES ?=
JULIA ?= julia
BUILD ?= build/release
RUN_CLANG_TIDY ?= run-clang-tidy-22

BIN := .venv/bin
GPUS = $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')
CODE = $(shell find $(wildcard bench compat examples include python/native src tests) -type f \
         -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)')
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# pip leaves bytecode to the first import, which is quicker than compiling all of PyTorch, as long as it is kept.
unexport PYTHONDONTWRITEBYTECODE
# `make -j` runs targets side by side. The builds that they start take JOBS, and must not look for its job server.
unexport MAKEFLAGS
export SPMUL_BUILD := $(abspath $(BUILD))

# $(call install,python,build folder,defines). The folder is kept, so the C++ tests and the next install reuse it.
install = $(1) -m pip install --no-build-isolation --no-compile -Cbuild-dir=$(2) \
            $(addprefix -Ccmake.define.,CMAKE_EXPORT_COMPILE_COMMANDS=ON $(3) $(DEFINES))

.PHONY: help demo package library test install-check aarch64-check asan tsan surface gpu-check vllm-check julia-check lint format clean

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 16

$(BIN)/ninja: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=26.3'
	$(BIN)/python -m pip install --quiet --group build
	@touch $@

# The import leaves the bytecode that each of pytest's workers would otherwise compile for itself.
$(BIN)/pytest: $(BIN)/ninja
	$(BIN)/python -m pip install --no-build-isolation --no-compile --only-deps '.[test]'
	$(BIN)/python -c 'import datasets, matplotlib.figure, peft, scipy.io, sentence_transformers, torch._inductor.compile_fx'
	@touch $@

$(BIN)/ruff: $(BIN)/ninja
	$(BIN)/python -m pip install --quiet --group lint
	@touch $@

# PyTorch is a large download, and the demo needs it only for a GPU's memory.
demo: $(BIN)/ninja ## Prune, compress and multiply a real model's layers
	$(call install,$(BIN)/python,$(BUILD)) '.$(if $(GPUS),[torch])'
	$(BIN)/spmul demo

# With `make -j2`, the packages are installed while the library compiles.
package: $(BIN)/pytest library ## Install spmul in .venv, with every extra that the tests use

library: $(BIN)/ninja
	$(call install,$(BIN)/python,$(BUILD),SPMUL_TESTS=ON) --no-deps .

test: package ## Run every test; those that need a missing GPU are reported as skipped
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --parallel $(JOBS) --progress --output-on-failure --no-tests=error
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal tests/python tests/install/test_library.py

install-check: package ## Install in every supported way, outside the checkout, and run the result
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/python -m pytest --verbose tests/install

# Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest. Forking with threads is beyond the emulator.
AARCH64 = -G Ninja -DCMAKE_MAKE_PROGRAM=$(CURDIR)/$(BIN)/ninja --toolchain $(CURDIR)/cmake/aarch64.cmake
aarch64-check: $(BIN)/ninja ## Cross-compile for aarch64, and run the CPU kernels' tests in an emulator
	$(BIN)/cmake $(AARCH64) -S /usr/src/googletest -B build/$@/gtest -DBUILD_GMOCK=OFF --install-prefix $(CURDIR)/build/$@
	$(BIN)/cmake --build build/$@/gtest --target install
	$(BIN)/cmake $(AARCH64) -B build/$@ -DCMAKE_PREFIX_PATH=$(CURDIR)/build/$@ -DSPMUL_CUDA=OFF -DSPMUL_TESTS=ON \
	  -DSPMUL_WERROR=ON
	$(BIN)/cmake --build build/$@ --target spmul cpu_test
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/$@/tests/cpp/cpu/cpu_test --gtest_filter='-Fork.*:*/avx*'

# $(call sanitized_tests,flags,defines), in the target's own build folder.
define sanitized_tests
	$(BIN)/cmake -B build/$@ -GNinja -DCMAKE_MAKE_PROGRAM=$(CURDIR)/$(BIN)/ninja -DCMAKE_BUILD_TYPE=None \
	  $(foreach language,C CXX,'-DCMAKE_$(language)_FLAGS=$(1) -O1 -g1 -fno-omit-frame-pointer') \
	  $(addprefix -D,SPMUL_TESTS=ON SPMUL_CUDA=OFF $(2))
	$(BIN)/cmake --build build/$@
	$(BIN)/ctest --test-dir build/$@ --parallel $(JOBS) --progress --output-on-failure --no-tests=error
endef
runtime = $(shell $(CXX) -print-file-name=$(1).so)

# Python is not instrumented, so the runtime is preloaded, and the interpreter's own leaks are not looked for.
asan: export ASAN_OPTIONS := allocator_may_return_null=1
asan: package ## Run the CPU tests under AddressSanitizer and UBSan
	$(call sanitized_tests,-fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all,\
	  SPMUL_PYTHON=ON Python_EXECUTABLE=$(CURDIR)/$(BIN)/python)
	rm -rf build/asan/site && mkdir build/asan/site && cp -r python/spmul build/asan/site
	$(BIN)/cmake --install build/asan --component python --prefix build/asan/site
	ASAN_OPTIONS=$$ASAN_OPTIONS:detect_leaks=0 LD_PRELOAD='$(call runtime,libasan) $(call runtime,libstdc++)' \
	  PYTHONPATH=$(CURDIR)/build/asan/site $(BIN)/python -m pytest --capture=sys -m 'not gpu and not unsanitized'

# ThreadSanitizer cannot see the OpenMP runtime's barriers, so this build has only the callers' threads.
tsan: export TSAN_OPTIONS := allocator_may_return_null=1
tsan: $(BIN)/ninja ## Run the C++ tests, with their concurrent callers, under ThreadSanitizer
	$(call sanitized_tests,-fsanitize=thread,SPMUL_OPENMP=OFF)

surface: package ## Record the names that the manual has begun to show
	$(BIN)/python tests/python/surface.py

# The first Python that has what the check needs. Nothing is downloaded, and nothing is installed outside build/.
GPU_PYTHON = $(or $(shell for python in $(PYTHON) $(BIN)/python; do \
                 $$python -c 'import nanobind, pytest, scikit_build_core' 2>/dev/null && echo $$python && break; done), \
               $(error No Python here has nanobind, scikit-build-core and pytest. Run `make package` first))

gpu-check: export SPMUL_REQUIRE_GPU := 1
gpu-check: export PYTHONPATH := $(CURDIR)/build/gpu-check/site
gpu-check: export PATH := $(PATH):$(CURDIR)/$(BIN)
gpu-check: ## Run every GPU test, offline; fails without a GPU
	$(if $(GPUS),,$(error gpu-check needs an NVIDIA GPU, and nvidia-smi lists none))
	$(call install,$(GPU_PYTHON),build/gpu-check,SPMUL_TESTS=ON SPMUL_CUDA=ON) \
	  --no-index --no-deps --upgrade --target '$(PYTHONPATH)' .
	cmake --build build/gpu-check
	ctest --test-dir build/gpu-check -R Gpu --progress --output-on-failure --no-tests=error
	$(GPU_PYTHON) -m pytest -m gpu

# vLLM pins its own PyTorch, so each release gets an environment to itself.
VLLM_RELEASE ?= 0.36.0
unexport VLLM_RELEASE
SERVER = build/vllm-$(VLLM_RELEASE)
vllm-check: ## Test the plug-in in the vLLM that VLLM_RELEASE names; serving over HTTP needs a GPU
	$(PYTHON) -m venv $(SERVER)/venv
	$(SERVER)/venv/bin/python -m pip install --quiet --upgrade 'pip>=25.1'
	$(SERVER)/venv/bin/python -m pip install --quiet --group build pytest vllm==$(VLLM_RELEASE)
	$(call install,$(SERVER)/venv/bin/python,$(SERVER)/spmul) '.[models]'
	$(SERVER)/venv/bin/python -m pytest tests/vllm

julia-check: $(BIN)/ninja ## Test the Julia package on the CPU, with the Julia that JULIA names
	$(if $(shell command -v $(JULIA)),,$(error julia-check needs Julia 1.10 or later; set JULIA to its path))
	$(call install,$(BIN)/python,$(BUILD)) .
	SPMUL_LIBRARY=$$($(BIN)/spmul prefix)/lib/libspmul.so.0 \
	  $(JULIA) --startup-file=no --project=julia julia/test/runtests.jl

# Beside the tests, the slow checks take only the time that those leave idle.
lint: package $(BIN)/ruff ## Check format, lint and types
	@$(BIN)/clang-format --dry-run --Werror $(CODE)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	nice -n 19 $(BIN)/mypy
	nice -n 19 $(RUN_CLANG_TIDY) -quiet -hide-progress -j $(JOBS) -p $(BUILD) -extra-arg=-idirafter$$($(CXX) -print-file-name=include) \
	  '^$(CURDIR)/(bench|compat|examples|python|src|tests)/.*\.(c|cpp)$$'

format: $(BIN)/ruff ## Format all code
	@$(BIN)/clang-format -i $(CODE)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

clean: ## Remove build/ and .venv
	rm -rf build .venv
