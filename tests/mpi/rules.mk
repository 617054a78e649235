# The MPI part's tests. $MPIEXEC names the launcher, if the build's MPI is not the default one.
CONFORMANCE ?= ../shared/conformance

.PHONY: mpi-build test-mpi conformance-mpi

mpi-build:
	@scripts/need build test mpi
	@$(call cmake,$(BUILD),-DMOEKIT_TESTS=ON,moekit_command moekit_shared test_mpi)

test-mpi: mpi-build $(VENV)/has-test
	for ranks in 1 2 3 5; do \
	    timeout 120 tests/mpi/mpirun -n $$ranks $(BUILD)/tests/mpi/test_mpi || exit; done
	MOEKIT=$(BUILD)/moekit MOEKIT_BUILD=$(BUILD) $(VENV)/bin/pytest tests/mpi

conformance-mpi: mpi-build
	tests/mpi/conformance $(CONFORMANCE) $(BUILD)/moekit
