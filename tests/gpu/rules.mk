# The GPU back ends' tests. They run the kernels on DEVICE, which is PoCL where there is no GPU.
DEVICE ?= opencl
CONFORMANCE ?= ../shared/conformance

# The builds under $(BUILD) then compile the CUDA kernels once between them.
export MOEKIT_KERNEL_CACHE ?= $(abspath $(BUILD))/kernels

.PHONY: gpu-build test-gpu test-gpu-sanitized test-gpu-python conformance-gpu

gpu-build:
	@scripts/need build test gpu
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON,moekit_command gpu_tests)

test-gpu: gpu-build $(VENV)/has-test
	tests/gpu/check_cuda $(BUILD)
	$(BUILD)/tests/gpu/test_device $(DEVICE)
	MOEKIT=$(BUILD)/moekit MOEKIT_DEVICE=$(DEVICE) $(VENV)/bin/pytest tests/gpu/test_device_command.py

# PoCL's compiler leaks, so leaks are looked for only with the mock of CUDA.
test-gpu-sanitized:
	@scripts/need build test gpu
	@$(call sanitized,gpu_tests)
	tests/gpu/check_cuda $(BUILD)/sanitized
	ASAN_OPTIONS=detect_leaks=0:use_sigaltstack=0 $(BUILD)/sanitized/tests/gpu/test_device $(DEVICE)

test-gpu-python: python-package $(VENV)/has-test
	@scripts/need gpu
	MOEKIT_DEVICE=$(DEVICE) $(WITH_PACKAGE) -m pytest tests/gpu/test_device_package.py

conformance-gpu: gpu-build
	tests/gpu/conformance $(CONFORMANCE) $(BUILD)/moekit $(DEVICE)
