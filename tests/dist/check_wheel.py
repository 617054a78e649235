"""Runs a layer through the installed package and its command, on any system. It needs only NumPy.

usage: python tests/dist/check_wheel.py [EMULATOR...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import moekit

sys.path.append(str(Path(__file__).parents[1] / "python"))
from hf_models import FAMILIES, LAYER, Model
from oracle import worst_error

model = Model(FAMILIES["deepseek_v3"])
x = np.random.default_rng(0).standard_normal((12, 64), np.float32)
wanted = model.layer(x, [0] * len(x))

with tempfile.TemporaryDirectory() as name:
    folder = model.save(Path(name, "modèle"))
    for isa in moekit.instruction_sets():
        with moekit.open(folder, isa=isa) as opened, opened.layer(LAYER, precision="f32") as layer:
            assert worst_error(layer(x), wanted) < 2e-5, isa

    np.save(folder / "x.npy", x)
    command = [
        *sys.argv[1:],
        Path(sys.prefix, "Scripts" if sys.platform == "win32" else "bin", "moekit"),
    ]
    files = "--input", folder / "x.npy", "--output", folder / "y.npy"
    options = f"--layer={LAYER}", "--precision=f32", "--memory=200K"
    subprocess.run([*command, "run", folder, *files, *options], check=True)
    assert worst_error(np.load(folder / "y.npy"), wanted) < 2e-5

print("passed on", *moekit.instruction_sets())
