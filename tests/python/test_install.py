"""An installed moekit, as an outside project finds it."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hf_models import FAMILIES, Model

ROOT = Path(__file__).resolve().parents[2]
OWN_WEIGHTS_OUTPUT = "1.645 -0.440\n0.000 1.462\n"


def output_of(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    build = os.environ.get("MOEKIT_BUILD", ROOT / "build")
    output_of("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_cmake_finds_it(prefix, tmp_path):
    output_of("cmake", "-S", ROOT / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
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
    headers = [f"-include{header}" for header in prefix.glob("include/moekit/*.h")]
    strict, program = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"], tmp_path / "own_weights"
    output_of(*compiler, *strict, *headers, ROOT / "examples/own_weights.c", *flags, "-o", program)
    assert output_of(program, LD_LIBRARY_PATH=folder.parent) == OWN_WEIGHTS_OUTPUT


def test_it_exports_its_headers_and_never_prints_or_exits(prefix):
    library = next(prefix.rglob("libmoekit.so.0"))
    text = "".join(header.read_text() for header in prefix.glob("include/moekit/*.h"))
    declared = set(re.findall(r"^MOEKIT_API [^(]*\b(moekit_\w+)\(", text, re.MULTILINE))
    assert set(output_of("nm", "-Dj", "--defined-only", library).split()) == declared
    used = {name.split("@")[0] for name in output_of("nm", "-Dju", library).split()}
    assert not used & {"abort", "exit", "printf", "puts", "stdout", "stderr", "__assert_fail"}
    assert output_of(prefix / "bin/moekit", "--version").startswith("moekit 0.")
