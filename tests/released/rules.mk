# The promises to users of the commits in tests/released/commits. CONTRIBUTING.md describes them.
.PHONY: released-needs test-released

# Before the build, which has an MPI part only if it finds MPI.
released-needs:
	@scripts/need build test mpi gpu released

test-released: released-needs developer-build python-package $(VENV)/has-test $(BUILD)/digits.csv
	MOEKIT_BUILD=$(BUILD) $(VENV)/bin/pytest tests/released
