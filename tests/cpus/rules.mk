# The instruction sets that this machine may lack: Arm's under qemu, and x86's through SIMDe.

# For the conformance cases on Arm. Without it they run in every precision, for a minute more.
ARM_OPTIONS ?= --precision fast

ARM := $(BUILD)/arm
SIMDE := $(BUILD)/simde
CPU_TESTS := test_activations test_bf16_dots test_kernels test_train_matmuls

.PHONY: arm-build simde-build test-cpus test-arm test-x86 bench-loops

$(ARM)-libraries:
	scripts/unpack-debs $@ arm64 libjson-c5 libjson-c-dev libcmocka0 libcmocka-dev

$(SIMDE):
	@scripts/need conda
	micromamba create --quiet --yes --prefix $(abspath $@) -c conda-forge simde=0.8.2

arm-build: | $(ARM)-libraries
	@scripts/need build test emulation arm
	@$(call cmake,$(ARM),--toolchain $(abspath tests/cpus/aarch64.cmake) -DMOEKIT_TESTS=ON \
	    -DMOEKIT_CUDA=OFF -DCMAKE_FIND_ROOT_PATH=$(abspath $(ARM)-libraries),moekit_command $(CPU_TESTS))

simde-build: | $(SIMDE)
	@scripts/need build test
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON -DMOEKIT_SIMDE=$(abspath $(SIMDE))/include,moekit_command simde_programs)

test-cpus: test-arm test-x86

test-arm: arm-build
	tests/cpus/arm $(ARM) '$(wildcard $(CONFORMANCE))' $(ARM_OPTIONS)

test-x86: simde-build
	tests/cpus/x86 $(BUILD) $(wildcard $(CONFORMANCE))

bench-loops: all arm-build
	@scripts/need mca
	python3 bench/inner_loops.py $(BUILD)/CMakeFiles $(ARM)/CMakeFiles
