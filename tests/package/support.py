"""What the package's tests share. Checkpoint writers and the oracle come from tests/python."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from oracle import worst_error

ROOT = Path(__file__).resolve().parents[2]
TOKENS = 12


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(got, wanted, tolerance=2e-5):
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert got.shape == wanted.shape
    columns = wanted.shape[-1]
    assert worst_error(got.reshape(-1, columns), wanted.reshape(-1, columns)) <= tolerance


def output_of(*command, cwd=None, **variables):
    """A variable of None is removed from the environment."""
    merged = os.environ | variables
    environment = {name: str(value) for name, value in merged.items() if value is not None}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_python(code, *arguments, python=sys.executable, **keywords):
    """Collecting garbage while torch is imported, and again at exit, would take seconds."""
    code = (
        "import atexit, gc; gc.set_threshold(10**6); atexit.register(gc.freeze)\n"
        + textwrap.dedent(code)
    )
    return output_of(python, "-c", code, *arguments, **keywords)
