"""Layers and matrices over the caller's arrays."""

import gc
import pickle
import weakref

import gguf
import hf_layouts
import numpy as np
import pytest
import torch
from hf_models import FAMILIES, Model
from support import TOKENS, assert_close, normal

import moekit
from moekit import Matrix, ops

SHAPE = (48, 96)


def stack(experts, name):
    return np.stack([getattr(expert, name).weight for expert in experts]).astype(np.float32)


@pytest.mark.parametrize("precision", ["f32", "reference"])
@pytest.mark.parametrize("kind", [np.asarray, lambda a: torch.tensor(a).bfloat16()])
def test_a_layer_with_everything(x, kind, precision):
    wanted = Model(FAMILIES["qwen3_next"]).layer
    names = ("gate", "up", "down")
    layer = moekit.Layer(
        routing=moekit.Routing(8, 2, renormalize=True),
        router=kind(wanted.router.weight),
        shared_router=kind(wanted.shared_router.weight[0]),
        **{name: kind(stack(wanted.experts, name)) for name in names},
        **{f"shared_{name}": kind(getattr(wanted.shared, name).weight) for name in names},
        precision=precision,
    )
    gc.collect()
    assert_close(layer(x), wanted(x, range(TOKENS)))


@pytest.mark.parametrize(("precision", "kept"), [("fast", False), ("reference", True)])
def test_only_reference_precision_keeps_the_weights(x, precision, kept):
    up, down = normal(2, 8, 64), normal(2, 64, 8)
    wanted, watch = 3 * np.maximum(x[0] @ up[1].T, 0) ** 2 @ down[1].T, weakref.ref(up)
    layer = moekit.Layer(up=up, down=down, activation="relu_squared", precision=precision)
    del up
    assert (watch() is not None) == kept
    assert_close(layer.experts(x[0], [1, -1], [3.0, 5.0]), wanted)
    with pytest.raises(ValueError, match="without a router"):
        layer(x)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(layer)


def test_wrong_layers():
    up, down = normal(2, 8, 64), normal(2, 64, 8)
    with pytest.raises(ValueError, match="down has 1 matrices for 2 experts"):
        moekit.Layer(gate=up, up=up, down=down[:1])
    with pytest.raises(ValueError, match="down matrix of expert 0"):
        moekit.Layer(gate=up, up=up, down=up)
    with pytest.raises(TypeError, match="routing"):
        moekit.Layer(gate=up, up=up, down=down, router=normal(2, 64))


def test_strides_and_bias():
    weights, bias, x = normal(*SHAPE), normal(SHAPE[0]), normal(3, SHAPE[1])
    for view in (weights.T.copy().T, weights[::-1], np.broadcast_to(weights[0], SHAPE)):
        assert_close(moekit.Linear(Matrix(view, bias=bias))(x), x @ view.T + bias)
    assert_close(moekit.Linear(weights, quantize="int8")(x), x @ weights.T, 0.008)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q8_0"])
def test_gguf_blocks(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = gguf.quantize(normal(*SHAPE), kind)
    assert np.array_equal(ops.dequantize(Matrix(blocks, name)), gguf.dequantize(blocks, kind))


def fp8(t):
    weights = torch.from_numpy(t[".weight"]).view(torch.float8_e4m3fn)
    return Matrix(weights, scales=t[".weight_scale_inv"], group=(48, 40))


def nvfp4(t):
    scales = {"scales": t[".weight_scale"], "scale_format": "FP8_E4M3", "group": (1, 16)}
    return Matrix(t[".weight"], "FP4_E2M1", factor=t[".weight_scale_2"], **scales)


def zero_points(t):
    scales = {"scales": t[".weight_scale"], "offsets": t[".weight_zero_point"], "group": (1, 32)}
    return Matrix(t[".weight_packed"], "UINT4", **scales)


def in_words(format):
    def describe(t):
        scales = {"scales": t[".scales"].T, "offsets": t[".qzeros"].T, "group": (1, 32)}
        return Matrix(t[".qweight"].T, format, column_groups=t.get(".g_idx"), **scales)

    return describe


DESCRIBE = {
    "fp8-block": fp8,
    "nvfp4-modelopt": nvfp4,
    "int4-zero-point": zero_points,
    "gptq-act-order": in_words("GPTQ4"),
    "gptq-2": in_words("GPTQ2"),
    "gptq-3-v2": in_words("GPTQ3_V2"),
    "gptq-8": in_words("GPTQ8"),
    "awq": in_words("AWQ4"),
}


@pytest.mark.parametrize("name", DESCRIBE)
def test_codes_with_scales(name):
    tensors, wanted = hf_layouts.LAYOUTS[name][0](np.random.default_rng(1), SHAPE)
    matrix = DESCRIBE[name]({suffix: tensor.data for suffix, tensor in tensors.items()})
    assert_close(ops.dequantize(matrix), wanted)


def test_minimums_in_bf16_bits():
    tensors, wanted = hf_layouts.mlx(np.random.default_rng(1), SHAPE, bits=3)
    codes, scales, offsets = (tensor.data for tensor in tensors.values())
    parts = {"scales": scales, "offsets": offsets, "scale_format": "BF16", "group": (1, 32)}
    assert_close(ops.dequantize(Matrix(codes, "UINT3", **parts)), wanted)


BYTES, ONES = np.zeros((4, 18), np.uint8), np.ones((4, 1), np.float32)


@pytest.mark.parametrize(
    ("weights", "keywords", "phrase"),
    [
        (BYTES, {}, "format named"),
        (BYTES, {"format": "Q4_9"}, "unknown format"),
        (BYTES, {"format": "Q8_0"}, "not a row"),
        (BYTES, {"format": "Q4_0", "shape": (4, 64)}, "not a row"),
        (BYTES, {"format": "Q4_0", "shape": (5, 32)}, "weights must have"),
        (BYTES, {"format": "F32"}, "4 bytes"),
        (BYTES, {"format": "UINT4"}, "need scales"),
        (BYTES, {"format": "UINT4", "scales": ONES, "group": (1, 16)}, r"shape \[4, 3\]"),
        (BYTES, {"format": "UINT4", "scales": ONES, "group": (1, 0)}, "group"),
        (BYTES, {"format": "UINT4", "scales": ONES, "offsets": ONES[1:]}, "offsets must have"),
        (ONES, {"format": "BF16"}, "cannot hold"),
        (ONES, {"shape": (4, 2)}, "weights must have"),
        (ONES, {"bias": ONES[0]}, "bias must have"),
        (ONES[0], {}, "weights must have"),
        (ONES[:0], {}, "cannot have the shape"),
    ],
)
def test_wrong_matrices(weights, keywords, phrase):
    with pytest.raises((TypeError, ValueError), match=phrase):
        ops.dequantize(Matrix(weights, **keywords))
