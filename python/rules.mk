# The Python package. Tests and benchmarks use it as a wheel, unpacked into $(SITE).
WHEELS := $(BUILD)/dist
SITE := $(BUILD)/site
OLDEST := $(BUILD)/oldest-transformers
PIP := $(VENV)/bin/pip --quiet --disable-pip-version-check
WITH_PACKAGE := PYTHONPATH=$(abspath $(SITE)) $(VENV)/bin/python

.PHONY: wheel linked-wheel python-package test-python
.PHONY: bench-generate bench-packed bench-perplexity bench-resident-rules bench-finetune bench-train

# $(call build_wheel,FOLDER,FLAGS)
build_wheel = rm -rf $(WHEELS) && CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PIP) wheel --no-build-isolation \
              --no-deps --config-settings build-dir=$(1) $(2) --wheel-dir $(WHEELS) .

wheel: $(VENV)/has-wheel
	@scripts/need build
	$(call build_wheel,$(BUILD)/wheel)

# The same wheel, from the code that `make` has compiled.
linked-wheel: all $(VENV)/has-wheel
	@scripts/need mpi # for the transport, which the tests of clusters use
	$(call build_wheel,$(BUILD)/linked-wheel,-C cmake.define.MOEKIT_PREBUILT=$(abspath $(BUILD)))

python-package: linked-wheel $(VENV)/has-real-model
	@rm -rf $(SITE)
	$(PIP) install --root-user-action ignore --no-deps --target $(SITE) $(WHEELS)/*.whl

test-python: python-package $(VENV)/has-test $(VENV)/has-mpi $(OLDEST)
	MOEKIT=$(BUILD)/moekit MOEKIT_WHEELS=$(WHEELS) \
	    MOEKIT_OLDEST=$(OLDEST) $(WITH_PACKAGE) -m pytest tests/package

$(OLDEST): requirements/oldest-transformers.txt | $(VENV)/bin/pip
	@rm -rf $@ $@.partial
	$(PIP) install --root-user-action ignore --no-deps --no-compile --target $@.partial -r $<
	@mv $@.partial $@

# LAYERS of Qwen3-30B-A3B's 48. Each takes 1.2 GB on disk, and about 4 GB of memory in plain float32.
LAYERS ?= 4
bench-generate: python-package
	$(WITH_PACKAGE) bench/generate.py $(BUILD)/random-qwen3-$(LAYERS) --layers $(LAYERS)

# WAYS: see `bench/train.py --help`.
bench-train: python-package
	$(WITH_PACKAGE) bench/train.py $(if $(WAYS),--ways $(WAYS))

bench-packed: python-package
	$(WITH_PACKAGE) bench/packed.py $(BUILD)/packed-granite

bench-perplexity: python-package
	$(WITH_PACKAGE) bench/perplexity.py

bench-resident-rules: python-package
	$(WITH_PACKAGE) bench/resident_rules.py

bench-finetune: python-package
	PYTHONPATH=$(abspath $(SITE)):examples $(VENV)/bin/python bench/lora_curves.py

# mypy reads the types of torch.
lint: $(VENV)/has-real-model
