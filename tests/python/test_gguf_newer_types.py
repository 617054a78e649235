"""The GGUF types that the gguf package cannot decode, by their definitions."""

import gguf
import numpy as np
import pytest
from conftest import EXACT, INT8_BY_32
from gguf_models import GATED, Model
from hf_layouts import e4m3, pack
from oracle import Linear

Q1_0, Q2_0, F8_E4M3 = 41, 42, 43
SIZES = {Q1_0: (128, 18), Q2_0: (64, 18), F8_E4M3: (1, 1)}


def narrow_blocks(rng, kind, shape):
    bits, values = {Q1_0: (1, [-1, 1]), Q2_0: (2, [-1, 0, 1, 2])}[kind]
    block = SIZES[kind][0]
    codes = rng.integers(0, len(values), (np.prod(shape) // block, block))
    scales = (rng.choice([-1.3, -0.7, 0.6, 1.2], (len(codes), 1)) / np.sqrt(shape[-1])).astype("f2")
    blocks = np.hstack([scales.view(np.uint8), pack(codes, bits, np.uint8)])
    return blocks.reshape(*shape[:-1], -1), (np.take(values, codes) * scales).reshape(shape)


class NewerModel(Model):
    def __init__(self, recipe, kind):
        self.kind = kind
        super().__init__(recipe)

    def linears(self, stem, type_name, shape):
        if "inp" in stem:
            return super().linears(stem, type_name, shape)
        if self.kind == F8_E4M3:
            stored = (self.rng.integers(0, 40, shape) + self.rng.choice([0, 128], shape)).astype(
                "u1"
            )
            weights = e4m3(stored)
        else:
            stored, weights = narrow_blocks(self.rng, self.kind, shape)
        self.add(f"{stem}.weight", stored, self.kind)
        weights = weights.reshape(-1, *shape[-2:])
        if self.recipe.scaled:
            factors = self.rng.uniform(0.5, 2, len(weights)).astype(np.float32)
            weights = weights * self.add(f"{stem}.scale", factors)[:, None, None]
        return [Linear(matrix, np.zeros(len(matrix))) for matrix in weights]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (Q1_0, {}),
        (Q2_0, {}),
        (F8_E4M3, {}),
        (F8_E4M3, {"scaled": True}),
        (F8_E4M3, {"scaled": True, "arrangement": "merged"}),
    ],
)
def test_type(moekit, tmp_path, monkeypatch, kind, changes):
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, kind, SIZES[kind])
    model = NewerModel(GATED.but(hidden=256, intermediate_size=128, **changes), kind)
    fast = EXACT if kind == F8_E4M3 else INT8_BY_32
    moekit.check_all_precisions(model.save(tmp_path), model.layer, fast)
