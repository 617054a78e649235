# The manual: its generated pages, and the test of its examples.
.PHONY: docs test-docs

docs: all
	python3 scripts/reference.py $(BUILD)/moekit

test-docs: python-package $(conda_needs) $(VENV)/has-test $(VENV)/has-mpi
	@scripts/need test mpi gpu
	PATH="$(abspath $(SITE)/bin):$(abspath $(VENV)/bin):$$PATH:$(abspath $(conda_programs))" \
	    MOEKIT_BUILD=$(BUILD) $(WITH_PACKAGE) -m pytest tests/docs
