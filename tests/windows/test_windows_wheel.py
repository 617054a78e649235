"""The wheel, installed by pip into conda-forge's Python for Windows."""

import os
from pathlib import Path

import gguf_models
import numpy as np
from oracle import worst_error
from wine import BUILD, UNUSUAL, succeed

PYTHON = BUILD / "windows-python/python.exe"
PROGRAM = """
import sys, numpy as np, moekit
model, x, y = sys.argv[1:]
whole = moekit.open(model).layer(1, precision="f32")(np.load(x))
streamed = moekit.open(model).layer(1, precision="f32", memory="128K")(np.load(x))
assert np.array_equal(whole, streamed)
np.save(y, whole)
"""


def test_it_installs_and_runs_a_layer(tmp_path):
    (wheel,) = Path(os.environ["MOEKIT_DIST"]).resolve().glob("moekit-*-win_amd64.whl")
    succeed(PYTHON, "-m", "venv", "--system-site-packages", tmp_path / "venv", timeout=600)
    scripts = tmp_path / "venv/Scripts"
    succeed(scripts / "python.exe", "-m", "pip", "install", "--no-index", "--no-deps", wheel)

    model = gguf_models.Model(gguf_models.typed("Q8_0"))
    x = np.random.default_rng(3).normal(size=(8, model.layer.hidden)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    files = model.save(tmp_path / UNUSUAL), tmp_path / "x.npy", tmp_path / "y.npy"
    succeed(scripts / "python.exe", "-c", PROGRAM, *files)
    assert worst_error(np.load(files[-1]), model.layer(x, range(8))) < 2e-5
    assert (
        "avx2" in succeed(scripts / "with-moekit.exe", scripts / "moekit.exe", "--version").stdout
    )
