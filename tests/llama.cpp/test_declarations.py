"""The plug-in's own declarations of ggml's types, against ggml's headers of several dates."""

import subprocess
from pathlib import Path

import host
import pytest

HEADERS = host.PLUGINS / "headers"
VERSIONS = {  # each has its folder, and its layout in host_tables.h
    "0.9.8": (HEADERS / "0.3.17", 0),
    "0.11.1": (HEADERS / "0.3.23", 1),
    "0.25.3": (HEADERS / "0.3.36", 1),
    "1.0.0": (host.TREE / "ggml", 2),
}


def facts(folder, ggml=None, layout=None):
    flags = [f"-DLAYOUT={layout}", f"-I{ggml}/include", f"-I{ggml}/src"] if ggml else []
    source, program = Path(__file__).with_name("declarations.c"), folder / "facts"
    built = subprocess.run(["cc", *flags, source, "-o", program], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return subprocess.check_output([program], text=True).splitlines()


@pytest.mark.parametrize("version", VERSIONS)
def test_the_declarations_are_ggmls(tmp_path, version):
    assert facts(tmp_path, *VERSIONS[version]) == facts(tmp_path)


def test_the_check_notices_a_wrong_layout(tmp_path):
    with pytest.raises(AssertionError, match="offsetof"):
        facts(tmp_path, VERSIONS["0.11.1"][0], 0)
