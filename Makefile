# The everyday commands. Each installs what it lacks; CMake does the building.
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=

# For `make bench`.
TYPES ?= Q4_K Q4_0 Q3_K Q6_K Q8_0 BF16
PRESET ?= qwen3-30b-a3b
SKEW ?= 0

VENV := $(BUILD)/venv
SOURCES = $(shell find bench cli examples include $(wildcard plugins) src tests -name '*.[ch]')
MAKEFLAGS += --no-print-directory

# $(call cmake,FOLDER,FLAGS,TARGETS)
cmake = cmake -S . -B $(1) --log-level=WARNING $(CMAKE_FLAGS) $(2) >/dev/null && \
        cmake --build $(1) --parallel $(JOBS) --target $(3)

.PHONY: all demo test developer-build bench bench-formats bench-residual bench-real lint format clean
.NOTPARALLEL:

all:
	@scripts/need build
	@$(call cmake,$(BUILD),,moekit_command moekit_shared)

demo: all
	$(BUILD)/moekit bench --preset qwen3-30b-a3b --verify

developer-build:
	@scripts/need build test
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON,all)

test: developer-build $(VENV)/has-test
	ctest --test-dir $(BUILD) --output-on-failure
	@$(call cmake,$(BUILD)/sanitized,-DMOEKIT_TESTS=ON -DMOEKIT_SANITIZE=ON \
	    -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS='-O1 -g1',c_tests)
	ctest --test-dir $(BUILD)/sanitized --output-on-failure
	MOEKIT=$(BUILD)/moekit MOEKIT_BUILD=$(BUILD) $(VENV)/bin/pytest

bench: $(BUILD)/ggml/lib
	@scripts/need build test
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON -DMOEKIT_GGML=$(abspath $(BUILD)/ggml),versus_ggml)
	OMP_PROC_BIND=true $(BUILD)/bench/versus_ggml $(BUILD)/random.gguf $(PRESET) $(SKEW) $(TYPES)

bench-formats bench-residual: bench-%: developer-build
	OMP_PROC_BIND=true $(BUILD)/bench/$*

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

-include python/rules.mk plugins/llama.cpp/rules.mk

clean:
	rm -rf $(BUILD)

$(VENV)/bin/pip:
	@scripts/need python
	python3 -m venv $(VENV)

$(VENV)/has-%: requirements/%.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

$(BUILD)/ggml/lib: | $(VENV)/bin/pip
	@scripts/need build peer
	bench/build_ggml $(VENV)/bin/pip $(BUILD)/ggml $(JOBS)
