"""The GGUF types of ik_llama.cpp, against rows that its own decoder has read."""

from pathlib import Path

import numpy as np
import pytest
from gguf_models import GATED, LAYER, Model
from oracle import Linear

VECTORS = np.load(Path(__file__).with_name("vectors") / "ik_llama.npz")
# name -> its number in a file, and the bytes of the scale that starts a row
TYPES = {
    "Q6_0": (133, 0),
    "IQ2_K": (137, 0),
    "IQ3_K": (138, 0),
    "IQ4_K": (139, 0),
    "IQ5_K": (140, 0),
    "IQ6_K": (141, 0),
    "IQ2_KS": (145, 2),
    "IQ3_KS": (156, 2),
    "IQ4_KS": (144, 4),
    "IQ4_KSS": (146, 4),
    "IQ5_KS": (152, 4),
}


def decoded(name):
    """IQ6_K's decoder evaluates a cubic, which the table of the library's kernels rounds."""
    values = VECTORS[f"{name} values"].astype(np.float64)
    if name != "IQ6_K":
        return values
    blocks = VECTORS[name].reshape(-1, 212)
    scales = blocks[:, :2].copy().view("f2").astype(float) * blocks[:, 4:20].view("i1")
    scales = scales.repeat(16).reshape(values.shape)
    return np.round(values / np.where(scales, scales, 1)) * scales


def random_rows(rng, name, count, columns):
    """Each row takes its blocks at random from one of the known rows, whose scale it has."""
    header, stored = TYPES[name][1], VECTORS[name]
    rows, blocks = rng.integers(0, 4, (count, 1)), rng.integers(0, 2, (count, columns // 256))
    body = stored[:, header:].reshape(4, 2, -1)[rows, blocks].reshape(count, -1)
    values = decoded(name).reshape(4, 2, 256)[rows, blocks]
    return np.hstack([stored[rows[:, 0], :header], body]), values


class IkModel(Model):
    def __init__(self, recipe, name, number=None):
        self.name, self.number, self.experts = name, number or TYPES[name][0], []
        super().__init__(recipe)

    def linears(self, stem, type_name, shape):
        if "inp" in stem:
            return super().linears(stem, type_name, shape)
        stored, weights = random_rows(self.rng, self.name, np.prod(shape[:-1]), shape[-1])
        self.experts.append((f"blk.{LAYER}.{stem}.weight", stored, shape))
        return [Linear(matrix) for matrix in weights.reshape(-1, *shape[-2:])]

    def save(self, folder):
        def add_experts(writer):
            for name, stored, shape in self.experts:  # with uint8, it would look the type up
                writer.add_tensor(name, stored.view(np.int8), shape, self.number)

        return super().save(folder, add_experts)


@pytest.mark.parametrize(
    ("name", "arrangement"), [*((name, "stacked") for name in TYPES), ("IQ4_KS", "merged")]
)
def test_type(moekit, tmp_path, name, arrangement):
    """With only eight different blocks, rounded activations would not average out as they do in a
    real matrix. The C tests therefore cover `fast`, on random blocks."""
    model = IkModel(GATED.but(hidden=512, intermediate_size=256, arrangement=arrangement), name)
    moekit.check(model.save(tmp_path), model.layer, ("reference", "f32"))


@pytest.mark.parametrize(("number", "name"), [(153, "IQ2_KT"), (157, "IQ2_KL"), (339, "IQ4_K_R4")])
def test_other_types_are_refused_by_name(moekit, tmp_path, number, name):
    model = IkModel(GATED.but(hidden=256, intermediate_size=256), "IQ4_K", number)
    moekit.refuses(model.save(tmp_path), name, "_exps.weight")
