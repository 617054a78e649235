"""Precision bf16 against its rounding points, written out in NumPy."""

import numpy as np
import pytest
from conftest import TOKENS
from hf_models import FAMILIES, QUANTIZED, Model
from oracle import sigmoid, worst_error


def rounded(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(np.float64)


def token(layer, x):
    limit, total = layer.rule.limit, 0
    ids, weights = layer.route(x, 0)
    experts = [(layer.experts[e], weight) for e, weight in sorted(zip(ids, weights, strict=True))]
    for mlp, weight in [*experts, (layer.shared, 1)]:
        gate = np.minimum(rounded(mlp.gate(rounded(x))), limit)
        up = np.clip(rounded(mlp.up(rounded(x))), -limit, limit)
        total = total + rounded(mlp.down(rounded(gate * sigmoid(gate) * up * weight)))
    return rounded(total)


@pytest.mark.parametrize(
    "recipe",
    [FAMILIES["deepseek_v41"], FAMILIES["deepseek_v41-top1"], QUANTIZED["deepseek_v41-fp4"]],
)
def test_rounding_points(moekit, tmp_path, recipe):
    model = Model(recipe)
    x = moekit.write_input(recipe.hidden).astype(np.float64)
    wanted = np.array([token(model.layer, row) for row in x])
    y = moekit.result(model.save(tmp_path / "model"), "bf16")
    # A sum that lies on a rounding boundary may fall either way.
    assert np.sum(np.all(y == wanted, axis=1)) >= TOKENS - 4
    assert worst_error(y, wanted) < 3e-3
