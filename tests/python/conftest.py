"""Runs the `moekit` command that the environment variable MOEKIT names."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from oracle import worst_error
from traces import text_of

os.environ.setdefault("OMP_DYNAMIC", "false")  # the threads that a test asks for all run

DEFAULT_PROGRAM = Path(__file__).resolve().parents[2] / "build" / "moekit"
# On the worst token. `fast` rounds activations only for integer weights, and then measures 1.1% to
# 2.2% in blocks of 32, and 2.3% to 3.4% in the blocks of 256 that K-quants and IQ types take.
EXACT, INT8_BY_32, INT8_BY_256 = 2e-5, 0.025, 0.035
PRECISIONS = ("reference", "f32", "fast")
LAYER, TOKENS = 1, 16


class Command:
    def __init__(self, folder):
        program = os.environ.get("MOEKIT")
        words = shlex.split(program) if program else [str(DEFAULT_PROGRAM)]
        self.program = [os.path.abspath(word) if os.path.isfile(word) else word for word in words]
        self.folder = folder
        self.input, self.token_ids = folder / "x.npy", folder / "token_ids.npy"
        self.output = folder / "out" / "y.npy"
        self.output.parent.mkdir(parents=True)
        self.write_input(64)

    def __call__(self, *arguments, cwd=None):
        command = [*self.program, *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=60, check=False, cwd=cwd
        )

    def write_input(self, hidden):
        """Values that float16 holds exactly, so that every dtype can carry them."""
        x = np.random.default_rng(3).normal(size=(TOKENS, hidden)).astype(np.float16)
        np.save(self.input, x.astype(np.float32))
        np.save(self.token_ids, np.arange(TOKENS, dtype=np.int32))
        return x

    def run(self, path, *options, layer=LAYER, cwd=None):
        self.output.unlink(missing_ok=True)
        files = ["--input", self.input, "--token-ids", self.token_ids, "--output", self.output]
        return self("run", path, "--layer", layer, "--threads", 1, *files, *options, cwd=cwd)

    def result(self, path, precision="f32", cwd=None):
        done = self.run(path, "--precision", precision, cwd=cwd)
        assert done.returncode == 0, done.stderr
        return np.load(self.output)

    def check(self, path, layer, precisions=("f32",), cwd=None, fast=EXACT):
        """The checkpoint must compute `layer` on every token: exactly, or within `fast` in that."""
        wanted = layer(self.write_input(layer.hidden), range(TOKENS))
        for precision in precisions:
            error = worst_error(self.result(path, precision, cwd), wanted)
            assert error <= (fast if precision == "fast" else EXACT), f"{precision}: {error:.2e}"

    def check_all_precisions(self, path, layer, fast=EXACT):
        self.check(path, layer, PRECISIONS, fast=fast)

    def refuses(self, path, *phrases, layer=LAYER, options=()):
        """The run must fail with every phrase in its message, and leave no file."""
        done = self.run(path, *options, layer=layer)
        assert done.returncode == 1, done.stderr
        message = done.stderr.replace(str(self.folder.parent), "")  # it holds the test's name
        for phrase in phrases:
            assert phrase in message
        assert not list(self.output.parent.iterdir())

    def inspect(self, path):
        done = self("inspect", path, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture
def moekit(tmp_path):
    return Command(tmp_path / "run")


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "traces").mkdir()
    return tmp_path / "traces" / "t.jsonl"


@pytest.fixture
def report(moekit, trace):
    def run(records, *options):
        trace.write_bytes(records if isinstance(records, bytes) else text_of(records).encode())
        done = moekit("report", trace, "--json", "--threads", 1, *options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
