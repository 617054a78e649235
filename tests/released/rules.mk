# The promises to users of the commits in tests/released/commits.
#
# Each release is taken out of git's history and built. Its ABI and its names are compared with
# today's, its C tests and examples run against today's library, as binaries and as sources, its
# Python suites run on today's command and wheel, and the files that it writes must open today.
#
# Its tests of private things are listed in internal-tests. A file in patches lets a public test run
# if its helpers use internals, or if it matches a message by a word that has since been renamed.
.PHONY: released-needs test-released

# Before the build, which has an MPI part only if it finds MPI.
released-needs:
	@scripts/need build test mpi gpu released

test-released: released-needs developer-build python-package $(VENV)/has-test $(BUILD)/digits.csv
	MOEKIT_BUILD=$(BUILD) $(VENV)/bin/pytest tests/released
