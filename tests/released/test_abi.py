"""Today's libraries and headers keep each release's binary and source interface."""

import re
import shutil

import pytest
from abi import Interface, complaints_of
from releases import COMMITS, TODAY, build_release


@pytest.fixture
def interface(release, tmp_path):
    return Interface(release.headers, tmp_path)


@pytest.mark.parametrize("name", ["libmoekit.so", "libmoekit_mpi.so"])
def test_the_soname_and_every_symbol_remain(release, name):
    assert not complaints_of("abidiff", "--no-added-syms", release.build / name, TODAY.build / name)


def test_types_have_changed_only_by_growing(interface):
    assert not interface.binary_changes(TODAY.headers)


def test_every_name_remains(interface):
    assert not interface.source_changes(TODAY.headers)


# The rest tests those checks, on the oldest release's headers with one edit.
GROWN = r"(\} moekit_options;)", r"int64_t added; \1"
BINARY_BREAKS = {
    "a field is inserted": [(r"(int64_t threads;)", r"int64_t added; \1")],
    "a field changes type": [(r"float temperature;", "int32_t temperature;")],
    "a growing struct's field changes type": [GROWN, (r"int64_t threads;", "double threads;")],
    "a renamed field changes type": [(r"float temperature;", "union { int t, temperature; };")],
    "a struct without a size grows": [(r"(\} moekit_error;)", r"int added; \1")],
    "an enumerator changes": [(r"MOEKIT_ERR_IO = 2", "MOEKIT_ERR_IO = 20")],
    "a parameter changes": [(r"moekit_isa_name\(int64_t", "moekit_isa_name(int")],
    "a function goes": [(r"moekit_version\(", "moekit_release(")],
}
SOURCE_BREAKS = {
    "a field is renamed": [(r"int64_t threads;", "int64_t workers;")],
    "an enumerator is renamed": [(r"MOEKIT_ERR_IO\b", "MOEKIT_ERR_FILE")],
    "a limit changes": [(r"MOEKIT_MAX_THREADS \d+", "MOEKIT_MAX_THREADS 8")],
    "an inline function goes": [(r"moekit_default_options\(", "moekit_new_options(")],
}
HARMLESS = [
    GROWN,
    (r"float temperature;", "union { float divisor, temperature; };"),
    (r"(\} moekit_status;)", r"MOEKIT_ERR_ADDED = 99 \1"),
    (r"(MOEKIT_API const char \*moekit_version)", r"MOEKIT_API void moekit_added(void);\n\1"),
]


@pytest.fixture
def oldest(tmp_path):
    return Interface(build_release(COMMITS[0]).headers, tmp_path)


def edited(interface, edits):
    headers = shutil.copytree(interface.headers, interface.folder / "edited")
    for pattern, replacement in edits:
        paths = [path for path in headers.rglob("*.h") if re.search(pattern, path.read_text())]
        assert paths, f"no header has {pattern}"
        for path in paths:
            path.write_text(re.sub(pattern, replacement, path.read_text()))
    return headers


@pytest.mark.parametrize("name", BINARY_BREAKS)
def test_a_binary_break_is_noticed(oldest, name):
    assert "summary" in oldest.binary_changes(edited(oldest, BINARY_BREAKS[name]))


@pytest.mark.parametrize("name", SOURCE_BREAKS)
def test_a_source_break_is_noticed(oldest, name):
    assert "facts.c" in oldest.source_changes(edited(oldest, SOURCE_BREAKS[name]))


def test_additions_pass(oldest):
    headers = edited(oldest, HARMLESS)
    assert not oldest.binary_changes(headers) + oldest.source_changes(headers)
