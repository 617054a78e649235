"""An installed moekit, as an outside project finds it."""

import numpy as np
import pytest
from hf_models import FAMILIES, Model
from installation import ROOT, check_symbols, install, output_of

OWN_WEIGHTS_OUTPUT = "1.645 -0.440\n0.000 1.462\n"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"))


def core_headers(prefix):
    return [header for header in prefix.glob("include/moekit/*.h") if header.name != "mpi.h"]


def test_cmake_finds_it(prefix, tmp_path):
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON"]
    output_of("cmake", "-S", ROOT / "examples", "-B", tmp_path, *settings)
    output_of("cmake", "--build", tmp_path)
    assert output_of(tmp_path / "own_weights") == OWN_WEIGHTS_OUTPUT

    model = Model(FAMILIES["deepseek_v3"])
    printed = output_of(tmp_path / "run_layer", model.save(tmp_path / "model")).split()[2:5]
    wanted = model.layer.token((np.arange(64) % 7 - 3) / 2, 0)[:3]
    assert [float(word) for word in printed] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-x", "c++"]])
def test_pkg_config_finds_it(prefix, tmp_path, compiler):
    folder = next(prefix.rglob("pkgconfig"))
    flags = output_of("pkg-config", "--cflags", "--libs", "moekit", PKG_CONFIG_PATH=folder).split()
    headers = [f"-include{header}" for header in core_headers(prefix)]
    strict, program = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"], tmp_path / "own_weights"
    output_of(*compiler, *strict, *headers, ROOT / "examples/own_weights.c", *flags, "-o", program)
    assert output_of(program, LD_LIBRARY_PATH=folder.parent) == OWN_WEIGHTS_OUTPUT


def test_the_static_library(prefix, tmp_path):
    source, folder = ROOT / "examples/own_weights.c", next(prefix.rglob("pkgconfig"))
    flags = output_of(
        "pkg-config", "--static", "--cflags", "--libs", "moekit", PKG_CONFIG_PATH=folder
    )
    flags = flags.replace("-lmoekit", "-l:libmoekit.a").split()
    output_of("cc", source, *flags, "-o", tmp_path / "by_pkg_config")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(static C)
        find_package(moekit REQUIRED COMPONENTS static)
        add_executable(by_cmake {source})
        target_link_libraries(by_cmake moekit::static)
    """)
    output_of("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    for program in (tmp_path / "by_pkg_config", tmp_path / "by_cmake"):
        assert "libmoekit" not in output_of("ldd", program)
        assert output_of(program) == OWN_WEIGHTS_OUTPUT

    # An archive cannot hide its names, so they must keep out of a program's way.
    listed = output_of("nm", "-gj", "--defined-only", folder.parent / "libmoekit.a").split()
    assert {name.partition("_")[0] for name in listed if not name.endswith(":")} == {"mk", "moekit"}


def test_the_version_macros_are_the_librarys(prefix, tmp_path):
    version = output_of(prefix / "bin/moekit", "--version").split()[1]
    (tmp_path / "version.c").write_text(f"""
        #include <moekit/moekit.h>
        #if MOEKIT_VERSION == MOEKIT_MAKE_VERSION({version.replace(".", ",")})
        MOEKIT_VERSION_STRING
        #endif
    """)
    expanded = output_of("cc", "-E", "-P", f"-I{prefix}/include", tmp_path / "version.c")
    assert expanded.split()[-1] == f'"{version}"'


def test_it_exports_its_headers_and_never_prints_or_exits(prefix):
    check_symbols(next(prefix.rglob("libmoekit.so.0")), core_headers(prefix))
    assert output_of(prefix / "bin/moekit", "--version").startswith("moekit 0.")


def test_it_needs_no_mpi(prefix):
    for path in (prefix / "bin/moekit", next(prefix.rglob("libmoekit.so.0"))):
        assert "libmpi" not in output_of("ldd", path)
