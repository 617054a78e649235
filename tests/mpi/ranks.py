"""Starts the command on several ranks."""

import re
import subprocess
from pathlib import Path

from conftest import LAYER
from installation import BUILD

MPIRUN = Path(__file__).with_name("mpirun")
OUTPUTS = {"--output": "y.npy", "--experts-out": "ids.npy", "--weights-out": "weights.npy"}


def run_words(moekit, path, *options):
    files = [word for flag, name in OUTPUTS.items() for word in (flag, moekit.output.parent / name)]
    inputs = ["--input", moekit.input, "--token-ids", moekit.token_ids]
    return [*moekit.program, "run", path, "--layer", LAYER, *inputs, *files, *options]


def take_outputs(moekit, done):
    assert done.returncode == 0, done.stderr
    files = {path.name: path.read_bytes() for path in moekit.output.parent.iterdir()}
    assert set(files) == set(OUTPUTS.values())
    for name in files:
        (moekit.output.parent / name).unlink()
    return files


def build_setting(name):
    return re.search(rf"^{name}:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)[1]


def launch(*commands):
    """One rank for each command."""
    words = [str(word) for command in commands for word in (":", "-n", 1, *command)]
    return subprocess.run([MPIRUN, *words[1:]], capture_output=True, text=True, timeout=120)
