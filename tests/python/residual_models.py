"""Checkpoints with residual streams, and both rules in NumPy float64."""

import gguf_models
import hf_models
import numpy as np
from containers import floats
from hf_models import LAYER
from oracle import sigmoid

STREAMS, RANK, HIDDEN, EPSILON = 3, 20, 64, 0.01
WIDTH, MIXES = STREAMS * HIDDEN, STREAMS * (STREAMS + 2)
ITERATIONS, SINKHORN_EPSILON = 3, 0.02


def rms(values):
    return values / np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + EPSILON)


def gated(layer, streams, norm, down, up, inject):
    normed = rms(streams).ravel() * norm.ravel()
    low = down @ normed / STREAMS
    x = (normed * sigmoid(up @ (low * sigmoid(low)))).reshape(STREAMS, -1).mean(axis=0)
    return streams + np.outer(2 * sigmoid(inject @ normed / STREAMS), layer(x))


def sinkhorn(layer, streams, norm, mix, base, scale):
    mixes = mix @ rms(streams.ravel()) * np.repeat(scale, [STREAMS, STREAMS, STREAMS**2]) + base
    pre, post, matrix = np.split(mixes, [STREAMS, 2 * STREAMS])
    matrix = np.exp(matrix.reshape(STREAMS, STREAMS))
    matrix = matrix / matrix.sum(axis=1, keepdims=True) + SINKHORN_EPSILON
    for axis in [0] + [1, 0] * (ITERATIONS - 1):
        matrix = matrix / (matrix.sum(axis=axis, keepdims=True) + SINKHORN_EPSILON)
    x = rms((sigmoid(pre) + SINKHORN_EPSILON) @ streams) * norm
    return np.outer(2 * sigmoid(post), layer(x)) + matrix.T @ streams


def add_tensors(model, shapes):
    """Returns their values."""
    values = []
    for name, shape in shapes.items():
        deviation = 1 if len(shape) == 1 or "norm" in name else shape[-1] ** -0.5
        tensor, exact = floats(model.rng.normal(size=shape) * deviation, "F32")
        if isinstance(model, hf_models.Model):
            model.tensors[f"{model.recipe.prefix}{LAYER}.{name}"] = tensor
        else:
            model.add(name, exact.astype(np.float32))
        values.append(exact)
    return values


def gated_shapes(names, norm_shape):
    shapes = [norm_shape, (RANK, WIDTH), (WIDTH, RANK), (STREAMS, WIDTH)]
    return {f"{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}


def sinkhorn_shapes(suffix):
    shapes = {"hc_ffn_fn": (MIXES, WIDTH), "hc_ffn_base": (MIXES,), "hc_ffn_scale": (3,)}
    return {"ffn_norm.weight": (HIDDEN,)} | {name + suffix: shapes[name] for name in shapes}


CONFIG = {"rms_norm_eps": EPSILON, "hc_count": STREAMS, "hc_lowrank": RANK, "hc_mult": STREAMS}
CONFIG |= {"hc_eps": SINKHORN_EPSILON, "hc_sinkhorn_iters": ITERATIONS}
KEYS = {
    "attention.layer_norm_rms_epsilon": EPSILON,
    "hyper_connection.count": STREAMS,
    "hyper_connection.low_rank": RANK,
    "hyper_connection.sinkhorn_iterations": ITERATIONS,
    "hyper_connection.epsilon": SINKHORN_EPSILON,
}
HF_GATED = [
    f"mlp_hyper_connection.{name}"
    for name in ["hc_norm", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"]
]
GGUF_GATED = [f"hc_ffn_{name}" for name in ["norm", "down", "up", "inject"]]
CASES = {
    "qwen4_exp": (gated, gated_shapes(HF_GATED, (WIDTH,))),
    "qwen4exp": (gated, gated_shapes(GGUF_GATED, (STREAMS, HIDDEN))),
    "deepseek_v4": (sinkhorn, sinkhorn_shapes("")),
    "deepseek_v4-hash": (sinkhorn, sinkhorn_shapes("")),
    "deepseek4": (sinkhorn, sinkhorn_shapes(".weight")),
}


def make_model(family):
    if family in hf_models.FAMILIES:
        return hf_models.Model(hf_models.FAMILIES[family].but(CONFIG, intermediate_size=8))
    return gguf_models.Model(gguf_models.ARCHITECTURES[family].but(KEYS, intermediate_size=8))
