# The GPU back ends' tests. They run the kernels on DEVICE, which is PoCL where there is no GPU, and
# the CUDA kernels on the emulator. There they take a sample of the formats and token counts, unless
# MOEKIT_THOROUGH=1. `make emulated-cuda` builds a command whose `--device cuda` is the emulator.
DEVICE ?= opencl
CONFORMANCE ?= ../shared/conformance

# The builds under $(BUILD) then compile the CUDA kernels once between them.
export MOEKIT_KERNEL_CACHE ?= $(abspath $(BUILD))/kernels

.PHONY: gpu-build gpu-kit-programs test-gpu test-gpu-sanitized test-gpu-python conformance-gpu
.PHONY: test-gpu-real-model emulated-cuda test-emulated-cuda conformance-emulated-cuda test-cuda-code

gpu-build:
	@scripts/need build test gpu
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON,moekit_command gpu_tests)

gpu-kit-programs: gpu-build
	@$(call cmake,$(BUILD),,moekit_shared gpu_tilings)

test-gpu: gpu-build $(VENV)/has-test
	$(BUILD)/tests/gpu/test_device $(DEVICE)
	MOEKIT=$(BUILD)/moekit MOEKIT_DEVICE=$(DEVICE) $(VENV)/bin/pytest tests/gpu/test_device_command.py

# Downloads Granite, and leaves the trace of its routing in $(BUILD).
test-gpu-real-model: python-package
	@scripts/need gpu
	$(WITH_PACKAGE) tests/gpu/real_model.py $(DEVICE) $(BUILD)/granite.trace

test-gpu-python: python-package $(VENV)/has-test
	@scripts/need gpu
	MOEKIT_DEVICE=$(DEVICE) $(WITH_PACKAGE) -m pytest -o pythonpath='tests/python tests/package bench examples' \
	    tests/gpu/test_device_package.py tests/gpu/test_device_models.py

conformance-gpu: gpu-build
	tests/gpu/conformance $(CONFORMANCE) $(BUILD)/moekit $(DEVICE)

emulated-cuda:
	@scripts/need build test emulated-cuda
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON,emulated_command)

test-emulated-cuda: emulated-cuda
	@$(call cmake,$(BUILD),,emulated_tests)
	$(BUILD)/tests/gpu/test_cuda_driver
	$(BUILD)/tests/gpu/test_emulated cuda
	MOEKIT_EMULATED_CAPABILITY=86 MOEKIT_EMULATED_SEED=2 $(BUILD)/tests/gpu/test_emulated cuda 'every_layout*'

conformance-emulated-cuda: emulated-cuda
	tests/gpu/emulated_conformance $(CONFORMANCE) $(BUILD)/emulated-cuda/moekit

# On the emulator, the sanitizers see into the kernels too. That is slow, so they get a share of the
# tests. PoCL's compiler leaks, so leaks are not looked for there.
test-gpu-sanitized:
	@scripts/need build test gpu emulated-cuda
	@$(call sanitized,emulated_tests gpu_tests)
	for tests in 'every_activation*' 'every_layout*' 'skewed*' 'activations*' 'token_ids*' \
	    'the_gated*' 'running_out*' 'overlap*'; do \
	    $(BUILD)/sanitized/tests/gpu/test_emulated cuda "$$tests" || exit; done
	for tests in 'the_*' 'cache*' 'faults*'; do ASAN_OPTIONS=detect_leaks=0:use_sigaltstack=0 \
	    $(BUILD)/sanitized/tests/gpu/test_device $(DEVICE) "$$tests" || exit; done

test-cuda-code: all $(VENV)/has-test $(BUILD)/cuda-tools
	PATH=$(abspath $(BUILD))/cuda-tools/bin:$$PATH MOEKIT_BUILD=$(BUILD) $(VENV)/bin/pytest tests/gpu/test_cuda_code.py

$(BUILD)/cuda-tools:
	@scripts/need conda
	micromamba create --quiet --yes --prefix $(abspath $@) -c conda-forge cuda-cuobjdump=13 cuda-nvdisasm=13
