"""The sources include each other in the order that docs/architecture.md states."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ORDER = re.findall(r"^\| `([\w/.]+)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
SOURCES = [
    path.relative_to(ROOT)
    for top in ("include", "src", "cli", "plugins", "examples", "bench", "tests")
    for pattern in ("*.[ch]", "*.cu", "*.cuh", "*.cpp")
    for path in (ROOT / top).rglob(pattern)
    if path.is_file()
]


def part_of(path):
    parts = [part for part in ORDER if path.is_relative_to(part)]
    assert parts, f"the table in docs/architecture.md has no folder for {path}"
    return parts[0]


def included(path):
    """The project's own headers, found as the compiler finds them."""
    for mark, name in re.findall(r'^#include (["<])(.+)[">]', (ROOT / path).read_text(), re.M):
        folders = [path.parent, "src", "cli", "tests/c"] if mark == '"' else []
        places = [(ROOT / folder / name).resolve() for folder in [*folders, "include"]]
        found = [place.relative_to(ROOT) for place in places if place.is_file()]
        assert found or mark == "<", f"{path} includes {name}, which is nowhere"
        yield from found[:1]


def includes():
    return [(path, header) for path in SOURCES for header in included(path)]


def test_a_folder_includes_only_those_before_it():
    upward = [
        f"{path} includes {header}"
        for path, header in includes()
        if ORDER.index(part_of(header)) > ORDER.index(part_of(path))
    ]
    assert not upward


def test_plug_ins_and_examples_use_only_the_public_headers():
    """The plug-in is built with the library, so it shares its layer over the operating system."""
    allowed = {"plugins": {"include/moekit", "src/base", "src/os"}, "examples": {"include/moekit"}}
    for top, parts in allowed.items():
        used = {
            part_of(header)
            for path, header in includes()
            if path.parts[0] == top and part_of(header) != part_of(path)
        }
        assert used == parts


def test_no_headers_include_each_other():
    graph = {path: set(included(path)) for path in SOURCES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES)


ISO_C = """assert ctype errno fenv float inttypes limits math signal stdalign stdarg stdatomic
    stdbool stddef stdint stdio stdlib string time"""
ON_EVERY_SYSTEM = "getopt strings pthread"  # MinGW has them too
COMPILERS_AND_LIBRARIES = (
    r"\w*intrin|arm_\w+|cpuid|mpi|xxhash|(moekit|json-c|simde|sanitizer)/.*|cuda_\w+|mma"
)
SYSTEMS = {"posix", "linux", "macos", "windows", "launcher"}


def test_only_the_folders_of_systems_include_their_headers():
    portable = "|".join([*ISO_C.split(), *ON_EVERY_SYSTEM.split(), COMPILERS_AND_LIBRARIES])
    found = [
        f"{path} includes <{name}>"
        for path in SOURCES
        if path.parts[0] in ("include", "src", "cli", "plugins") and not SYSTEMS & set(path.parts)
        for name in re.findall(r"^ *# *include <(.+)>", (ROOT / path).read_text(), re.M)
        if not re.fullmatch(rf"({portable})\.h", name)
        and not (name == "omp.h" and part_of(path) in ("src/threads", "plugins/llama.cpp"))
    ]
    assert not found
