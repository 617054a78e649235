"""The installed MPI part."""

import numpy as np
import pytest
from hf_models import FAMILIES, LAYER, Model
from installation import ROOT, check_symbols, install, output_of
from ranks import MPIRUN, build_setting


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"))


def check_example(program, folder, **variables):
    model = Model(FAMILIES["deepseek_v3"])
    path = model.save(folder / "model")
    lines = output_of(MPIRUN, "-n", "2", program, path, str(LAYER), **variables).splitlines()
    assert len(lines) == 2
    for rank, line in enumerate(sorted(lines)):
        wanted = model.layer.token(((np.arange(64) + rank) % 7 - 3) / 2, 0)[:3]
        assert [float(word) for word in line.split()[4:7]] == pytest.approx(wanted, rel=1e-4)


def test_cmake_finds_it(prefix, tmp_path):
    compiler = build_setting("MPI_C_COMPILER")
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DMPI_C_COMPILER={compiler}"]
    output_of("cmake", "-S", ROOT / "examples", "-B", tmp_path, *settings)
    output_of("cmake", "--build", tmp_path, "--target", "ranks")
    check_example(tmp_path / "ranks", tmp_path)


def test_pkg_config_finds_it(prefix, tmp_path):
    folder, program = next(prefix.rglob("pkgconfig")), tmp_path / "ranks"
    flags = output_of("pkg-config", "--cflags", "--libs", "moekit-mpi", PKG_CONFIG_PATH=folder)
    compiler = build_setting("MPI_C_COMPILER")
    output_of(compiler, "-std=c99", ROOT / "examples/ranks.c", *flags.split(), "-o", program)
    check_example(program, tmp_path, LD_LIBRARY_PATH=folder.parent)


def test_it_exports_all_headers_and_never_prints_or_exits(prefix):
    check_symbols(next(prefix.rglob("libmoekit_mpi.so.0")), prefix.glob("include/moekit/*.h"))


def test_the_command_finds_its_sibling_through_a_link(prefix, tmp_path):
    (tmp_path / "link").symlink_to(prefix / "bin/moekit")
    assert output_of(MPIRUN, "-n", "2", tmp_path / "link", "--version").count("moekit 0.") == 1
