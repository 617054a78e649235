# The MPI part's tests. $MPIEXEC names the launcher, if the build's MPI is not the default one.

.PHONY: mpi-build test-mpi conformance-mpi bench-mpi

mpi-build:
	@scripts/need build test mpi
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON,moekit_command moekit_shared test_mpi)

test-mpi: mpi-build $(VENV)/has-test
	for ranks in 1 2 3 5; do \
	    timeout 120 tests/mpi/mpirun -n $$ranks $(BUILD)/tests/mpi/test_mpi || exit; done
	MOEKIT=$(BUILD)/moekit MOEKIT_BUILD=$(BUILD) $(VENV)/bin/pytest tests/mpi

conformance-mpi: mpi-build
	tests/mpi/conformance $(CONFORMANCE) $(BUILD)/moekit

bench-mpi: mpi-build
	@$(call cmake,$(BUILD),,bytes_sent)
	for ranks in 2 4 8; do tests/mpi/mpirun -n $$ranks $(BUILD)/bench/bytes_sent \
	    qwen3-30b-a3b qwen3-next deepseek-v4-flash glm-5.2 || exit; done
