# The build for Windows, and its tests under Wine.
#
# test-windows runs the system's C tests, the command's tests and the conformance cases.
# test-windows-all adds every C test and every precision. test-windows-hosts runs the plug-in in
# llama.cpp, and the wheel in Python.
WINDOWS := $(BUILD)/windows
WINDOWS_LIBRARIES := $(BUILD)/windows-libraries
WINDOWS_LLAMA := $(BUILD)/windows-llama.cpp
WINDOWS_PYTHON := $(BUILD)/windows-python
WINDOWS_TOOLCHAIN := --toolchain $(abspath cmake/mingw.cmake) \
                     -DCMAKE_FIND_ROOT_PATH=$(abspath $(WINDOWS_LIBRARIES))

with_wine = MOEKIT_BUILD=$(BUILD) tests/windows/with-wine $(BUILD)

.PHONY: windows windows-wheel test-windows test-windows-all test-windows-hosts

$(WINDOWS_LIBRARIES):
	@scripts/need build windows
	scripts/windows-libraries $@

# $(call for_windows,AVX2_ONLY,TARGETS)
for_windows = $(call cmake,$(WINDOWS),$(WINDOWS_TOOLCHAIN) -DMOEKIT_TESTS=ON -DMOEKIT_AVX2_ONLY=$(1), \
              moekit_command moekit_shared ggml-moekit $(2))

windows: | $(WINDOWS_LIBRARIES)
	@scripts/need build test windows
	@$(call for_windows,OFF)

windows-wheel: $(VENV)/has-wheel | $(WINDOWS_LIBRARIES)
	@scripts/need build windows
	CMAKE_ARGS='$(WINDOWS_TOOLCHAIN) $(CMAKE_FLAGS)' CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	    _PYTHON_HOST_PLATFORM=win-amd64 $(PIP) wheel --no-build-isolation --no-deps \
	    --config-settings build-dir=$(BUILD)/windows-wheel --wheel-dir $(or $(DIST),dist) .

# For CI: AVX2 alone, the C tests that meet the system, and each conformance case in one precision.
WINE_TESTS := cache_files mlp_saving os threads
test-windows: $(VENV)/has-test | $(WINDOWS_LIBRARIES)
	@scripts/need build test windows wine
	@$(call for_windows,ON,$(addprefix test_,$(WINE_TESTS)))
	$(with_wine) tests/windows/run $(BUILD) '^($(subst $() ,|,$(WINE_TESTS)))$$' \
	    '$(wildcard $(CONFORMANCE))' --precision fast

test-windows-all: $(VENV)/has-test | $(WINDOWS_LIBRARIES)
	@scripts/need build test windows wine
	@$(call for_windows,OFF,c_tests)
	$(with_wine) tests/windows/run $(BUILD) . '$(wildcard $(CONFORMANCE))'

# The plug-in in llama.cpp, and the wheel in Python.
test-windows-hosts: windows windows-wheel $(WINDOWS_LLAMA)/bin/logits.exe $(VENV)/has-test | $(WINDOWS_PYTHON)
	@scripts/need wine
	MOEKIT_DIST=$(or $(DIST),dist) $(with_wine) $(VENV)/bin/pytest tests/windows/test_windows_plugin.py \
	    tests/windows/test_windows_wheel.py

# Wine 8 lacks functions that NumPy 2 calls.
$(WINDOWS_PYTHON): | $(VENV)/bin/pip
	@scripts/need conda
	micromamba create --quiet --yes --platform win-64 --prefix $(abspath $@) -c conda-forge python=3.11
	$(PIP) install --platform win_amd64 --python-version 3.11 --only-binary :all: \
	    --target $@/Lib/site-packages numpy==1.26.4

$(WINDOWS_LLAMA)/bin/logits.exe: tests/llama.cpp/logits.c $(WINDOWS_LLAMA)/bin/libllama.dll
	x86_64-w64-mingw32-gcc-posix $(pinned_flags) $< -o $@ -pthread $(@D)/libllama.dll $(@D)/ggml.dll \
	    $(@D)/ggml-base.dll
	for library in libgcc_s_seh-1 libgomp-1 libstdc++-6 libwinpthread-1; do \
	    cp $$(x86_64-w64-mingw32-g++-posix -print-file-name=$$library.dll) $(@D) || exit; done

$(WINDOWS_LLAMA)/bin/libllama.dll: | $(BUILD)/ggml/include
	@scripts/need build windows-c++
	cmake -S tests/llama.cpp/quick -B $(WINDOWS_LLAMA) --log-level=ERROR -DCMAKE_SYSTEM_NAME=Windows \
	    -DCMAKE_SYSTEM_PROCESSOR=x86_64 -DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc-posix \
	    -DCMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix -DCMAKE_CXX_FLAGS=-Wa,-mbig-obj \
	    -DLLAMA_CPP=$(abspath $(PINNED_TREE)) -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF \
	    -DGGML_LLAMAFILE=OFF -DGGML_CPU_REPACK=OFF -DCMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601
	cmake --build $(WINDOWS_LLAMA) --parallel $(JOBS) --target llama ggml-cpu
