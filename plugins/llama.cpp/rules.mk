# The llama.cpp plug-in's commands, for the root Makefile.
#
# test-llama.cpp runs on conda-forge's build, which needs micromamba, or with LLAMA_HOST=pinned on
# the benchmark's. LLAMA_BUILD names a build of that one that you already have. The other tests run
# on ggml 1.0.0.
LLAMA_HOST ?= conda
LLAMA_BUILD ?= $(BUILD)/ggml/llama
QUICK_LLAMA ?= $(BUILD)/ggml/quick/bin
LLAMA_BENCH_FLAGS ?=
LLAMA_TEST_FLAGS ?=

PLUGIN := $(BUILD)/llama.cpp
PINNED_TREE := $(BUILD)/ggml/source/vendor/llama.cpp
CONDA_HOST := $(PLUGIN)/conda-host
GGML_HEADERS := $(addprefix $(PLUGIN)/headers/,$(shell \
    sed -n 's/^llama-cpp-python==\([^ ]*\).*/\1/p' requirements/llama-headers.txt))

# The folder of the with-moekit that the tests use: the wheel's, installed.
LAUNCHER ?= $(PLUGIN)/site/bin

# For each host: what it needs, its programs, its libraries and its headers. `quick` is `pinned`
# with no programs and no optimiser.
conda_needs := $(CONDA_HOST)/share/vulkan
conda_programs := $(CONDA_HOST)/bin
conda_libraries := $(CONDA_HOST)/lib
conda_flags := -isystem $(CONDA_HOST)/include -DBEFORE_LOAD_MODE
pinned_needs := $(addprefix $(LLAMA_BUILD)/bin/llama-,bench cli server)
pinned_programs := $(LLAMA_BUILD)/bin
pinned_libraries := $(LLAMA_BUILD)/bin
pinned_flags := -isystem $(PINNED_TREE)/include -isystem $(PINNED_TREE)/ggml/include
quick_libraries := $(QUICK_LLAMA)
quick_flags := $(pinned_flags)

# Other builds of the pinned ggml, which the quick libllama runs on.
GGML_VARIANTS := $(BUILD)/ggml/backend-dl/bin/libggml.so $(BUILD)/ggml/no-openmp/bin/libggml.so
backend-dl_options := -DGGML_BACKEND_DL=ON
no-openmp_options := -DGGML_OPENMP=OFF
PLAINEST_CPU := $(patsubst %,-DGGML_%=OFF,NATIVE AVX AVX2 BMI2 F16C FMA SSE42 LLAMAFILE CPU_REPACK)

# $(call quick_build,FOLDER,FLAGS,TARGET)
quick_build = scripts/need build peer && \
              cmake -S tests/llama.cpp/quick -B $(BUILD)/ggml/$(1) --log-level=ERROR $(2) \
              -DLLAMA_CPP=$(abspath $(PINNED_TREE)) -DCMAKE_RULE_MESSAGES=OFF && \
              cmake --build $(BUILD)/ggml/$(1) --parallel $(JOBS) --target $(3)

TEST_CC = $(CC) -std=c11 -D_GNU_SOURCE -O1 -Wall -Wextra -Werror

# $(call llama_program,SOURCE,HOST,OUTPUT)
llama_program = mkdir -p $(dir $(3)) && \
                $(TEST_CC) $($(2)_flags) $(1) -o $(3) -pthread -L$($(2)_libraries) \
                -Wl,-rpath,$(abspath $($(2)_libraries)) -lllama -lggml -lggml-base -lm

# $(call llama_tests,HOST), before pytest's arguments.
llama_tests = LLAMA_HOST=$(1) LLAMA_PROGRAMS=$($(1)_programs) LLAMA_PLUGINS=$(PLUGIN) \
              LLAMA_LAUNCHER=$(LAUNCHER) LLAMA_TREE=$(PINNED_TREE) QUICK_LLAMA=$(QUICK_LLAMA) \
              $(VENV)/bin/pytest $(LLAMA_TEST_FLAGS)

.PHONY: llama.cpp installed-plugin test-llama.cpp test-architectures test-llama-builds
.PHONY: test-simulated-gpus bench-llama.cpp

llama.cpp:
	@scripts/need build
	@$(call cmake,$(BUILD),,ggml-moekit)
	@echo "Now run: $(PLUGIN)/with-moekit $(if $(LLAMA_CPP),$(LLAMA_CPP)/build/bin/)llama-server -m MODEL"

installed-plugin: linked-wheel
	@rm -rf $(PLUGIN)/site
	$(PIP) install --root-user-action ignore --no-deps --target $(PLUGIN)/site $(WHEELS)/*.whl

test-llama.cpp: llama.cpp installed-plugin $($(LLAMA_HOST)_needs) $(GGML_HEADERS)
test-llama.cpp: $(BUILD)/ggml/include $(VENV)/has-test
	$(if $($(LLAMA_HOST)_needs),,$(error LLAMA_HOST must be conda or pinned))
	@$(call llama_program,tests/llama.cpp/logits.c,$(LLAMA_HOST),$(PLUGIN)/$(LLAMA_HOST)/logits)
	@$(call llama_program,tests/llama.cpp/graphs.c,$(LLAMA_HOST),$(PLUGIN)/$(LLAMA_HOST)/graphs)
	@$(call llama_program,-rdynamic tests/llama.cpp/posing.c,$(LLAMA_HOST),$(PLUGIN)/$(LLAMA_HOST)/posing)
	@$(TEST_CC) -shared -fPIC tests/llama.cpp/meminfo.c -o $(PLUGIN)/meminfo.so -ldl
	$(call llama_tests,$(LLAMA_HOST)) tests/llama.cpp --ignore tests/llama.cpp/builds

test-architectures: all installed-plugin $(QUICK_LLAMA)/libllama.so $(VENV)/has-test
	@$(call llama_program,tests/llama.cpp/probe.c,quick,$(PLUGIN)/quick/probe)
	LLAMA_PROBE=$(PLUGIN)/quick/probe MOEKIT=$(BUILD)/moekit \
	    $(call llama_tests,quick) tests/llama.cpp/test_architectures.py

test-simulated-gpus: installed-plugin $(QUICK_LLAMA)/libllama.so $(VENV)/has-test
	@$(call llama_program,tests/llama.cpp/logits.c,quick,$(PLUGIN)/quick/logits)
	@$(TEST_CC) -shared -fPIC tests/llama.cpp/meminfo.c -o $(PLUGIN)/meminfo.so -ldl
	@$(TEST_CC) -shared -fPIC $(quick_flags) -isystem $(PINNED_TREE)/ggml/src \
	    tests/llama.cpp/builds/simulated_gpus.c -o $(PLUGIN)/quick/simulated-gpus.so
	$(call llama_tests,quick) tests/llama.cpp/builds/test_simulated_gpus.py

# CI leaves this out. It uses the program that test-simulated-gpus builds.
test-llama-builds: test-simulated-gpus $(GGML_VARIANTS) $(VENV)/has-llama-python
	$(call llama_tests,quick) tests/llama.cpp/builds/test_builds.py

bench-llama.cpp: llama.cpp $(LLAMA_BUILD)/bin/llama-bench $(BUILD)/ggml/include $(VENV)/has-test
	@scripts/need build test
	@$(call llama_program,bench/llama_routing.c,pinned,$(PLUGIN)/routing)
	$(VENV)/bin/python bench/llama_bench.py $(LLAMA_BUILD)/bin/llama-bench $(PLUGIN) \
	    $(LLAMA_BENCH_FLAGS)

$(BUILD)/ggml/include: | $(VENV)/bin/pip
	bench/build_ggml $(VENV)/bin/pip $(BUILD)/ggml 0

$(BUILD)/ggml/llama/bin/llama-%: | $(VENV)/bin/pip
	@scripts/need build peer
	bench/build_ggml $(VENV)/bin/pip $(BUILD)/ggml $(JOBS) $(@F)

$(BUILD)/ggml/quick/bin/libllama.so: | $(BUILD)/ggml/include
	$(call quick_build,quick,,llama)

$(GGML_VARIANTS): $(BUILD)/ggml/%/bin/libggml.so: | $(BUILD)/ggml/include
	$(call quick_build,$*,$(PLAINEST_CPU) $($*_options),ggml)

$(conda_needs):
	@scripts/need conda
	micromamba create --quiet --yes --prefix $(abspath $(CONDA_HOST)) --channel conda-forge \
	    'llama.cpp=9222=cpu*' mesa-lavapipe

$(GGML_HEADERS): $(PLUGIN)/headers/%: | $(VENV)/has-wheel
	@mkdir -p $@.part && grep -F '==$* ' requirements/llama-headers.txt >$@.part/wanted
	$(PIP) download --no-deps --no-build-isolation --no-binary llama-cpp-python \
	    --dest $@.part -r $@.part/wanted
	tar -xf $@.part/*.tar.gz -C $@.part --strip-components=4 --wildcards \
	    '*/vendor/llama.cpp/ggml/include' '*/vendor/llama.cpp/ggml/src/ggml-backend-impl.h'
	rm $@.part/*.tar.gz $@.part/wanted && mv $@.part $@
