# The packages that a release publishes. docs/install.md describes them.
DIST ?= dist
ARCHITECTURES ?= x86_64 aarch64
DIST_TEST_FLAGS ?=

PACKAGING := $(BUILD)/packaging
COMPILERS := $(PACKAGING)/compilers
debian_x86_64 := amd64
debian_aarch64 := arm64

.PHONY: dist source-package dist-macos test-dist check-workflows
.PRECIOUS: $(PACKAGING)/libraries-%

dist: source-package $(addprefix manylinux-,$(ARCHITECTURES))

source-package: $(VENV)/has-wheel $(VENV)/has-dist
	$(VENV)/bin/python -m build --sdist --no-isolation --outdir $(DIST) >/dev/null

manylinux-%: $(VENV)/has-wheel $(VENV)/has-dist | $(COMPILERS) $(PACKAGING)/libraries-%
	@scripts/need build
	PATH=$(abspath $(VENV))/bin:$$PATH:$(abspath $(COMPILERS))/bin CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	    packaging/manylinux $* $(PACKAGING)/libraries-$* $(PACKAGING)/$* $(DIST) $(CMAKE_FLAGS)

# On a Mac, with Homebrew's json-c, libomp and xxhash.
dist-macos: $(VENV)/has-wheel $(VENV)/has-dist
	PATH=$(abspath $(VENV))/bin:$$PATH packaging/macos $(PACKAGING)/macos $(DIST) $(CMAKE_FLAGS)

# Downloads torch and Granite, and compiles the library twice more.
test-dist: $(VENV)/has-test $(VENV)/has-dist $(VENV)/has-real-model | $(COMPILERS) $(PACKAGING)/arm-python
	@scripts/need build emulation
	MOEKIT_DIST=$(DIST) MOEKIT_PACKAGING=$(PACKAGING) $(VENV)/bin/pytest tests/dist $(DIST_TEST_FLAGS)

check-workflows: | $(PACKAGING)/actionlint
	$(PACKAGING)/actionlint/bin/actionlint -shellcheck $(PACKAGING)/actionlint/bin/shellcheck

# These compile against the headers and libraries of an old glibc, whatever the machine's own is.
$(COMPILERS):
	@scripts/need conda
	micromamba create --quiet --yes --prefix $(abspath $@) -c conda-forge \
	    $(foreach each,linux-64 linux-aarch64,gcc_impl_$(each)=14.3 sysroot_$(each)=2.28)

$(PACKAGING)/libraries-%:
	scripts/unpack-debs $@ $(debian_$*) libjson-c5 libjson-c-dev

$(PACKAGING)/arm-python:
	scripts/unpack-debs $@ arm64 python3.11-minimal libpython3.11-minimal libpython3.11-stdlib \
	    libc6 libexpat1 libffi8 libgcc-s1 libssl3 libstdc++6 zlib1g

$(PACKAGING)/actionlint:
	@scripts/need conda
	micromamba create --quiet --yes --prefix $(abspath $@) -c conda-forge actionlint=1.7.12 shellcheck
