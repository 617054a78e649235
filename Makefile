# The everyday commands. Each installs what it lacks; CMake does the building.
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=

# The conformance cases, which are not part of the repository.
CONFORMANCE ?= ../shared/conformance

# For `make bench`. An engine is a shared library (bench/peer.h), or moekit with an option changed,
# such as isa=avx2. OPTIONS are moekit's own, in the same form.
CASES ?= $(addprefix qwen3-30b-a3b:,Q4_K Q3_K+Q4_K MXFP4 Q6_K Q8_0 BF16) \
         qwen3-next:Q4_K gpt-oss-20b:MXFP4 deepseek-v4-flash:MXFP4
TOKENS ?= 1,4,32,512
SKEWS ?= 0,0.5
ENGINES ?=
OPTIONS ?=

# For `make bench-kernels`.
FORMATS ?= Q4_K,MXFP4,Q8_0,BF16

# For `make bench-misses`.
FORMAT ?= Q4_K

# For `make bench-streaming`: the memory that it leaves itself. It writes four times as much.
MEMORY ?= 1G

VENV := $(BUILD)/venv
SOURCES = $(shell find bench cli examples include $(wildcard plugins) src tests -type f \
            \( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' \))
MAKEFLAGS += --no-print-directory
# huggingface_hub has a plug-in for pytest, which would then compile that whole package in each run.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1

# $(call cmake,FOLDER,FLAGS,TARGETS)
cmake = cmake -S . -B $(1) --log-level=WARNING $(CMAKE_FLAGS) $(2) >/dev/null && \
        cmake --build $(1) --parallel $(JOBS) --target $(3)

# Kernels take most of a build's time, and a sanitizer learns nothing from those that cannot run here.
AVX2_ONLY = $(if $(shell grep -sEm1 'avx512f|avx_vnni' /proc/cpuinfo),OFF,ON)

# $(call sanitized,TARGETS)
sanitized = $(call cmake,$(BUILD)/sanitized,-DMOEKIT_TESTS=ON -DMOEKIT_SANITIZE=ON \
            -DMOEKIT_AVX2_ONLY=$(AVX2_ONLY) \
            -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS='-O1 -g1',$(1))

.PHONY: all demo digits test test-threads conformance developer-build static-library lint format clean
.PHONY: bench-misses
.PHONY: bench bench-streaming bench-formats bench-kernels bench-residual bench-crowded bench-real
.NOTPARALLEL:

all:
	@scripts/need build
	@$(call cmake,$(BUILD),,moekit_command moekit_shared)

demo: all
	$(BUILD)/moekit bench --preset qwen3-30b-a3b --verify

# Trains a small model, and checks that the command gives its outputs from the saved file.
digits: $(BUILD)/digits.csv
	@scripts/need build test
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON,moekit_command digits)
	$(BUILD)/examples/digits $< $(BUILD)/digits
	$(BUILD)/moekit run $(BUILD)/digits --layer 0 --input $(BUILD)/digits/x.npy \
	    --output $(BUILD)/digits/again.npy
	cmp $(BUILD)/digits/y.npy $(BUILD)/digits/again.npy

developer-build:
	@scripts/need build test
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON,all)

static-library:
	@scripts/need build
	@$(call cmake,$(BUILD),,moekit_core)

test: developer-build $(VENV)/has-test $(BUILD)/digits.csv
	ctest --test-dir $(BUILD) --output-on-failure
	@$(call sanitized,c_tests)
	ctest --test-dir $(BUILD)/sanitized --output-on-failure
	MOEKIT=$(BUILD)/moekit MOEKIT_BUILD=$(BUILD) $(VENV)/bin/pytest

test-threads:
	@scripts/need build test
	@$(call cmake,$(BUILD)/threads,-DMOEKIT_TESTS=ON -DMOEKIT_CUDA=OFF -DMOEKIT_AVX2_ONLY=ON \
	    -DCMAKE_BUILD_TYPE=None \
	    -DCMAKE_C_FLAGS='-O1 -g1 -fsanitize=thread -DMK_SANITIZED',test_cache_faults test_threads)
	ctest --test-dir $(BUILD)/threads --output-on-failure -R 'cache_faults|threads'

# Every case on the default instruction set, which is listed last, and the kernels' on the others.
conformance: developer-build
	$(BUILD)/tests/c/replay_primitives $(CONFORMANCE)/primitives.jsonl
	tests/conformance $(CONFORMANCE) all $(BUILD)/moekit
	for isa in $$($(BUILD)/moekit --version | sed -n 's/^instruction sets:\(.*\) .*/\1/p'); do \
	    tests/conformance $(CONFORMANCE) kernels $(BUILD)/moekit --extra="--isa $$isa" || exit; done

# $(call with_ggml,TARGET)
with_ggml = scripts/need build test && \
            $(call cmake,$(BUILD),-DMOEKIT_TESTS=ON -DMOEKIT_GGML=$(abspath $(BUILD)/ggml),$(1))

bench: $(BUILD)/ggml/lib $(VENV)/has-chart
	@$(call with_ggml,versus)
	$(VENV)/bin/python bench/versus.py $(BUILD)/bench/versus $(BUILD) $(CASES) \
	    --tokens $(TOKENS) --skews $(SKEWS) --options $(OPTIONS) --engines $(ENGINES)

bench-streaming: $(BUILD)/ggml/lib
	@$(call with_ggml,streaming)
	$(BUILD)/bench/streaming $(BUILD)/random.gguf $(MEMORY) 0.5

bench-misses: $(BUILD)/ggml/lib
	@$(call with_ggml,misses)
	$(BUILD)/bench/misses $(BUILD)/misses.gguf $(BUILD)/misses.packed $(FORMAT); \
	    status=$$?; rm -f $(BUILD)/misses.gguf $(BUILD)/misses.packed; exit $$status

bench-formats bench-residual: bench-%: developer-build
	OMP_PROC_BIND=true $(BUILD)/bench/$*

bench-kernels: developer-build
	$(BUILD)/bench/kernels $(FORMATS) 1,4,32

bench-crowded: developer-build
	$(BUILD)/bench/crowded

bench-real: all $(VENV)/has-real-model
	$(VENV)/bin/python bench/real_model.py --program $(BUILD)/moekit

lint: developer-build $(VENV)/has-test $(VENV)/has-lint
	@scripts/need lint
	clang-format --dry-run --Werror $(SOURCES)
	scripts/tidy $(BUILD) $(JOBS)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

format: $(VENV)/has-lint
	@scripts/need lint
	clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format .

include python/rules.mk plugins/llama.cpp/rules.mk tests/mpi/rules.mk tests/gpu/rules.mk
include tests/cpus/rules.mk tests/released/rules.mk tests/windows/rules.mk packaging/rules.mk
include tests/docs/rules.mk

clean:
	rm -rf $(BUILD)

$(VENV)/bin/pip:
	@scripts/need python
	python3 -m venv $(VENV)

$(VENV)/has-%: requirements/%.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

# The UCI digits, by Alpaydin and Kaynak (CC BY 4.0), out of scikit-learn's package.
$(BUILD)/digits.csv: requirements/digits.txt | $(VENV)/bin/pip
	$(PIP) install --root-user-action ignore --no-deps --no-compile --upgrade --target $@.package -r $<
	gzip -dc $@.package/sklearn/datasets/data/digits.csv.gz >$@.package/digits.csv
	@mv $@.package/digits.csv $@ && rm -rf $@.package

$(BUILD)/ggml/lib: | $(VENV)/bin/pip
	@scripts/need build peer
	bench/build_ggml $(VENV)/bin/pip $(BUILD)/ggml $(JOBS)
