"""Installs the build, and looks at what it holds."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MOEKIT_BUILD", ROOT / "build"))


def output_of(*command, cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder):
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def check_symbols(library, headers):
    """It exports what the headers declare, and never prints or exits."""
    text = "".join(header.read_text() for header in headers)
    declared = set(re.findall(r"^MOEKIT_API [^(]*\b(moekit_\w+)\(", text, re.MULTILINE))
    assert set(output_of("nm", "-Dj", "--defined-only", library).split()) == declared
    used = {name.split("@")[0] for name in output_of("nm", "-Dju", library).split()}
    assert not used & {"abort", "exit", "printf", "puts", "stdout", "stderr", "__assert_fail"}
    assert "MPI_Abort" not in used
