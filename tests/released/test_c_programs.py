"""Each release's C tests and examples, on today's shared libraries.

A program is built in two ways. As a `binary` it has the release's headers and is linked to the
release's library, like one that a user built back then. From `source` it has today's of both.
"""

import re

import numpy as np
import pytest
from hf_models import FAMILIES, LAYER, Model
from installation import ROOT, output_of
from releases import SKIPPED, TODAY

MPIRUN = [ROOT / "tests/mpi/mpirun", "-n", "2"]
STRICT = ["-Werror=implicit-function-declaration", "-Werror=incompatible-pointer-types"]


@pytest.fixture(scope="module", params=["binary", "source"])
def built_against(request, release):
    return release if request.param == "binary" else TODAY


def compile_c(version, *arguments, cwd=None):
    flags = ["-std=c11", "-D_GNU_SOURCE", "-fopenmp", *STRICT, f"-I{version.headers}"]
    output_of("mpicc", *flags, *arguments, cwd=cwd)


def launcher(source):
    return MPIRUN if "<moekit/mpi.h>" in source.read_text() else []


def build_program(version, source, folder, *more):
    program = folder / source.stem
    library = "-lmoekit_mpi" if launcher(source) else "-lmoekit"
    compile_c(version, source, *more, f"-L{version.build}", library, "-lm", "-o", program)
    return program


def private_includes(release):
    return [f"-I{release.source / name}" for name in ("src", "cli", "tests/c")]


def helpers(release):
    sources = release.source.glob("tests/c/*.c")
    return [path for path in sources if "int main(" not in path.read_text()]


@pytest.fixture
def support(release, tmp_path):
    """The compiler's arguments for the tests' helpers.

    They make random weights with the release's hidden functions, so its static libraries are linked
    in. Their public symbols are made local first, so that every public call goes to today's code.
    """
    compile_c(release, *private_includes(release), "-c", *helpers(release), cwd=tmp_path)
    archives = [tmp_path / name for name in ("helpers.a", "libmoekit_cli.a", "libmoekit_core.a")]
    output_of("ar", "rc", archives[0], *tmp_path.glob("*.o"))
    for path in archives[1:]:
        output_of("objcopy", "-w", "--localize-symbol=moekit_*", release.build / path.name, path)
    return [*private_includes(release), *archives, "-lcmocka", "-ljson-c"]


def public_tests(release, folder):
    """Copies of their sources, with the skipped functions taken off cmocka's list."""
    for path in sorted(
        [*release.source.glob("tests/c/test_*.c"), *release.source.glob("tests/mpi/*.c")]
    ):
        name, text = str(path.relative_to(release.source)), path.read_text()
        if name in SKIPPED:
            continue
        for entry in SKIPPED:
            if entry.startswith(f"{name}::"):
                text = text.replace(f"TEST({entry.partition('::')[2]}),", "")
        (folder / path.name).write_text(text)
        yield folder / path.name


def test_the_tests_compile_with_todays_headers(release, tmp_path):
    sources = [*public_tests(release, tmp_path), *helpers(release)]
    compile_c(TODAY, *private_includes(release), "-fsyntax-only", *sources)


def test_the_tests_pass_as_binaries(release, support, tmp_path, subtests):
    sources = list(public_tests(release, tmp_path))
    assert sources
    for source in sources:
        with subtests.test(source.name):
            program = build_program(release, source, tmp_path, *support)
            assert " T moekit_" not in output_of("nm", program)
            TODAY.run(*launcher(source), program, cwd=tmp_path)


def numbers(text):
    """Sorted by line, since ranks print in any order."""
    lines = "\n".join(sorted(text.splitlines()))
    return [float(word) for word in re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", lines)]


@pytest.mark.parametrize("name", ["own_weights", "run_layer", "ranks"])
def test_an_example_prints_what_it_did(release, built_against, name, tmp_path):
    model = Model(FAMILIES["deepseek_v3"]).save(tmp_path / "model")
    arguments = {"own_weights": [], "run_layer": [model], "ranks": [model, str(LAYER)]}[name]
    source, printed = release.source / f"examples/{name}.c", []
    for headers, library in [(release, release), (built_against, TODAY)]:
        program = build_program(headers, source, tmp_path)
        printed.append(numbers(library.run(*launcher(source), program, *arguments)))
    assert printed[0]
    np.testing.assert_allclose(printed[1], printed[0], rtol=1e-4)


def test_the_digits_example_still_learns(release, built_against, tmp_path):
    program = build_program(built_against, release.source / "examples/digits.c", tmp_path)
    TODAY.run(program, TODAY.build / "digits.csv", tmp_path / "model")
    held_out = np.loadtxt(TODAY.build / "digits.csv", delimiter=",")[4::5, -1]
    assert np.mean(np.load(tmp_path / "model/y.npy").argmax(axis=1) == held_out) > 0.95
