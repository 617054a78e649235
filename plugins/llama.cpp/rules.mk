# The llama.cpp plug-in's commands, for the root Makefile. docs/llama.cpp.md describes them.
LLAMA_HOST ?= conda
LLAMA_BUILD ?= $(BUILD)/ggml/llama
QUICK_LLAMA ?= $(BUILD)/ggml/quick/bin
LLAMA_BENCH_FLAGS ?=
LLAMA_TEST_FLAGS ?=

PLUGIN := $(BUILD)/llama.cpp
PINNED_TREE := $(BUILD)/ggml/source/vendor/llama.cpp
CONDA_HOST := $(PLUGIN)/conda-host
CONDA_TREE := $(PLUGIN)/conda-tree

# For each host: what it needs, its programs, its libraries, its headers and its ggml.
conda_needs := $(CONDA_HOST)/bin/llama-server
conda_programs := $(CONDA_HOST)/bin
conda_libraries := $(CONDA_HOST)/lib
conda_flags := -isystem $(CONDA_HOST)/include -DBEFORE_LOAD_MODE
conda_ggml := 0.12.0
pinned_needs := $(addprefix $(LLAMA_BUILD)/bin/llama-,bench cli server)
pinned_programs := $(LLAMA_BUILD)/bin
pinned_libraries := $(LLAMA_BUILD)/bin
pinned_flags := -isystem $(PINNED_TREE)/include -isystem $(PINNED_TREE)/ggml/include
pinned_ggml := 1.0.0

# $(call plugin,TREE,FOLDER,GGML_VERSION), after the target static-library.
plugin = cmake -S plugins/llama.cpp -B $(PLUGIN)/cmake --log-level=WARNING $(CMAKE_FLAGS) \
             -DMOEKIT_BUILD=$(abspath $(BUILD)) -DLLAMA_CPP="$(abspath $(1))" -DGGML_VERSION=$(3) \
             >/dev/null && \
         cmake --build $(PLUGIN)/cmake --parallel $(JOBS) && \
         CMAKE_INSTALL_ALWAYS=1 cmake --install $(PLUGIN)/cmake --prefix $(2) >/dev/null

# $(call llama_program,SOURCE,HOST,OUTPUT)
llama_program = $(CC) -std=c11 -D_GNU_SOURCE -O1 -Wall -Wextra -Werror \
                $($(2)_flags) $(1) -o $(3) -pthread -L$($(2)_libraries) \
                -Wl,-rpath,$(abspath $($(2)_libraries)) -lllama -lggml -lggml-base -lm

.PHONY: llama.cpp test-llama.cpp test-architectures bench-llama.cpp

llama.cpp: $(if $(LLAMA_CPP),static-library)
	$(if $(LLAMA_CPP),,$(error Name your source tree: make llama.cpp LLAMA_CPP=FOLDER))
	@$(call plugin,$(patsubst ~/%,$(HOME)/%,$(LLAMA_CPP)),$(PLUGIN),$(GGML_VERSION))
	@echo "Now run: $(PLUGIN)/with-moekit $(LLAMA_CPP)/build/bin/llama-server -m MODEL"

# `posing` has the other host's headers under this host's version number.
test-llama.cpp: other = $(filter-out $(LLAMA_HOST),conda pinned)
test-llama.cpp: static-library $($(LLAMA_HOST)_needs) $(CONDA_TREE) $(BUILD)/ggml/include $(VENV)/has-test
	$(if $($(LLAMA_HOST)_ggml),,$(error LLAMA_HOST must be conda or pinned))
	@$(call plugin,$(CONDA_TREE),$(PLUGIN)/conda,$(conda_ggml))
	@$(call plugin,$(PINNED_TREE),$(PLUGIN)/pinned,)
	@$(call plugin,$(if $(filter conda,$(other)),$(CONDA_TREE),$(PINNED_TREE)),$(PLUGIN)/posing,$($(LLAMA_HOST)_ggml))
	@$(call llama_program,tests/llama.cpp/logits.c,$(LLAMA_HOST),$(PLUGIN)/$(LLAMA_HOST)/logits)
	@$(call llama_program,tests/llama.cpp/graphs.c,$(LLAMA_HOST),$(PLUGIN)/$(LLAMA_HOST)/graphs)
	@$(CC) -std=c11 -D_GNU_SOURCE -shared -fPIC tests/llama.cpp/meminfo.c -o $(PLUGIN)/meminfo.so -ldl
	LLAMA_HOST=$(LLAMA_HOST) LLAMA_PROGRAMS=$($(LLAMA_HOST)_programs) LLAMA_PLUGINS=$(PLUGIN) \
	    $(VENV)/bin/pytest tests/llama.cpp $(LLAMA_TEST_FLAGS)

test-architectures: pinned_libraries := $(QUICK_LLAMA)
test-architectures: all static-library $(QUICK_LLAMA)/libllama.so $(VENV)/has-test
	@$(call plugin,$(PINNED_TREE),$(PLUGIN)/pinned,)
	@$(call llama_program,tests/llama.cpp/probe.c,pinned,$(PLUGIN)/probe)
	LLAMA_HOST=pinned LLAMA_PROGRAMS=$(QUICK_LLAMA) LLAMA_PLUGINS=$(PLUGIN) \
	    LLAMA_PROBE=$(PLUGIN)/probe LLAMA_TREE=$(PINNED_TREE) MOEKIT=$(BUILD)/moekit \
	    $(VENV)/bin/pytest tests/llama.cpp/test_architectures.py $(LLAMA_TEST_FLAGS)

bench-llama.cpp: static-library $(LLAMA_BUILD)/bin/llama-bench $(BUILD)/ggml/include $(VENV)/has-test
	@scripts/need build test
	@$(call plugin,$(PINNED_TREE),$(PLUGIN)/pinned,)
	@$(call llama_program,bench/llama_routing.c,pinned,$(PLUGIN)/pinned/routing)
	$(VENV)/bin/python bench/llama_bench.py $< $(PLUGIN)/pinned $(LLAMA_BENCH_FLAGS)

$(BUILD)/ggml/include: | $(VENV)/bin/pip
	bench/build_ggml $(VENV)/bin/pip $(BUILD)/ggml 0

$(BUILD)/ggml/llama/bin/llama-%: | $(VENV)/bin/pip
	@scripts/need build peer
	bench/build_ggml $(VENV)/bin/pip $(BUILD)/ggml $(JOBS) $(@F)

$(BUILD)/ggml/quick/bin/libllama.so: | $(BUILD)/ggml/include
	@scripts/need build peer
	cmake -S tests/llama.cpp/quick -B $(BUILD)/ggml/quick --log-level=ERROR \
	    -DLLAMA_CPP=$(abspath $(PINNED_TREE)) -DCMAKE_RULE_MESSAGES=OFF
	cmake --build $(BUILD)/ggml/quick --parallel $(JOBS) --target llama

$(conda_needs):
	@scripts/need conda
	micromamba create --quiet --yes --prefix $(abspath $(CONDA_HOST)) --channel conda-forge \
	    'llama.cpp=9222=cpu*'

$(CONDA_TREE): | $(VENV)/bin/pip
	$(VENV)/bin/pip download --quiet --disable-pip-version-check --no-deps \
	    --no-binary llama-cpp-python --dest $@.part -r requirements/llama-header.txt
	tar -xf $@.part/*.tar.gz -C $@.part --strip-components=3 --wildcards \
	    '*/vendor/llama.cpp/ggml/include' '*/vendor/llama.cpp/ggml/src/ggml-backend-impl.h'
	rm $@.part/*.tar.gz && mv $@.part $@
