"""The stages of a layer, residual streams and the other operations."""

import numpy as np
import pytest
import residual_models as streams
import torch
from hf_models import FAMILIES, LAYER, Model
from support import TOKENS, assert_close, normal

import moekit
from moekit import ops


def test_routing(layer, written, x):
    ids, weights = layer.route(x)
    wanted_ids, wanted_weights = zip(*(written.layer.route(row, 0) for row in x), strict=True)
    assert np.array_equal(ids, wanted_ids)
    assert_close(weights, wanted_weights)
    logits = layer.logits(x)
    assert_close(logits, x @ written.layer.router.weight.T)
    assert all(map(np.array_equal, layer.routing(logits), (ids, weights)))
    scores, selection_scores = layer.routing.scores(logits)
    assert_close(scores, 1 / (1 + np.exp(-logits)))
    assert_close(selection_scores, scores + written.layer.correction_bias)


def test_a_rule_by_token_id_outlives_its_layer(tmp_path, x):
    model = Model(FAMILIES["deepseek_v4-hash"])
    with moekit.open(model.save(tmp_path)).layer(LAYER) as layer:
        routing, logits = layer.routing, layer.logits(x)
        with pytest.raises(ValueError, match="no token ids"):
            layer(x)
    assert np.array_equal(routing(logits, range(TOKENS))[0], model.layer.token_experts[:TOKENS])


def routed_rows(layer, x):
    ids, weights = layer.route(x)
    offsets, requests, positions = ops.sort(ids, layer.info.experts)
    rows = x[requests // layer.info.top_k]
    gate, up = (layer.grouped_matmul(rows, offsets, name) for name in ("gate", "up"))
    return layer.grouped_matmul(layer.activate(gate, up), offsets, "down"), positions, weights


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_stages_add_up_to_the_layer(layer, x, kind):
    x = kind(x)
    ids, weights = layer.route(x)
    assert np.array_equal(layer.experts(x, ids, weights), layer(x))
    routed = ops.combine(*routed_rows(layer, x))
    assert type(routed) is type(x)
    assert np.array_equal(routed, layer.experts(x, ids, weights, part="routed"))
    assert_close(routed + layer.experts(x, part="shared"), layer(x))


def test_sort_skips_empty_slots():
    offsets, requests, positions = ops.sort([[2, -1], [0, 2]], 3)
    assert (offsets.tolist(), requests.tolist()) == ([0, 1, 1, 3], [2, 0, 3])
    assert positions.tolist() == [[1, -1], [0, 2]]


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda layer, x: layer.experts(x[0], [8], [1.0]), "asks for expert 8"),
        (lambda layer, x: layer.experts(x[0], [2**32], [1.0]), "out of range"),
        (lambda layer, x: layer.experts(x[0], [1, 2], [1.0]), "weights must have"),
        (lambda layer, x: layer.experts(x, [[1]], [[1.0]]), "ids must have"),
        (lambda layer, x: layer.experts(x, part="some"), "part must be one of"),
        (lambda layer, x: layer.grouped_matmul(x, [0] * 8 + [13], "up"), "12 rows"),
        (lambda layer, x: layer.grouped_matmul(x, [0, 99] + [12] * 7, "up"), "offset"),
        (lambda layer, x: layer.grouped_matmul(x, [0, 12], "up"), "offsets must have"),
        (lambda layer, x: layer.grouped_matmul(x, [0] + [12] * 8, "down"), "96"),
        (lambda layer, x: layer.activate(x[1:], x), "gate must have"),
        (lambda layer, x: layer.routing(x), "logits must have"),
        (lambda layer, x: moekit.Routing(4, 5), "experts per token"),
        (lambda layer, x: moekit.Routing(4, 2, scale=0), "must not be 0"),
        (lambda layer, x: moekit.Routing(4, 2, correction_bias=[0.0]), "correction_bias"),
        (lambda layer, x: ops.sort([[0]], -5), "number of experts"),
        (lambda layer, x: ops.combine(x, [[12]], [[1.0]]), "position"),
        (lambda layer, x: ops.rms_norm(x, x[0, 1:], 0), "weight must have"),
        (lambda layer, x: ops.rope(x, 1, 1e4, rotary=66), "rotary"),
        (lambda layer, x: ops.dsa_scores(x, x[:, 0], x[:, 1:]), "keys must have"),
        (lambda layer, x: ops.dsa_select(x[0], 65), "keep"),
    ],
)
def test_wrong_stages(layer, x, call, phrase):
    with pytest.raises(ValueError, match=phrase):
        call(layer, x)


def test_rms_norm_and_rope(x):
    x, weight = x.reshape(3, 4, 64), normal(64, seed=1)
    assert_close(
        ops.rms_norm(x, weight, 0.5), x * weight / np.sqrt(np.mean(x**2, -1) + 0.5)[..., None]
    )
    turned = (x[..., 0:8:2] + 1j * x[..., 1:8:2]) * np.exp(7j * 100 ** (-np.arange(4) / 4))
    wanted = np.concatenate([turned.real, turned.imag, x[..., 8:]], axis=-1)
    assert_close(ops.rope(x, 7, 100, rotary=8), wanted)


def test_sparse_attention(x):
    keys, weights = normal(50, 64, seed=1), normal(TOKENS, seed=2)
    scores = ops.dsa_scores(x, weights, keys)
    assert_close(scores, np.maximum(keys @ x.T / 8, 0) @ weights / np.sqrt(TOKENS))
    selected, threshold = ops.dsa_select(scores, 5)
    assert set(selected) == set(np.argsort(-scores)[:5])
    assert threshold == np.sort(scores)[-5]


def own_residual(family, norm, first, second, third):
    shared = {"norm": norm, "epsilon": streams.EPSILON, "precision": "reference"}
    if family == "qwen4_exp":
        parts = {"down": first, "up": second, "inject": third, "norm_less_one": True}
        return moekit.Residual.gated(streams.STREAMS, **parts, **shared)
    parts = {"mix": first, "mix_base": second, "mix_scale": third}
    numbers = {"iterations": streams.ITERATIONS, "sinkhorn_epsilon": streams.SINKHORN_EPSILON}
    return moekit.Residual.sinkhorn(streams.STREAMS, **parts, **numbers, **shared)


@pytest.mark.parametrize("family", ["qwen4_exp", "deepseek_v4"])
def test_residual_streams(tmp_path, family):
    written, (rule, shapes) = streams.make_model(family), streams.CASES[family]
    norm, *others = streams.add_tensors(written, shapes)
    model = moekit.open(written.save(tmp_path))
    layer, residual = model.layer(LAYER), model.residual(LAYER)
    before = normal(TOKENS, streams.STREAMS, streams.HIDDEN)
    full_norm = norm + (family == "qwen4_exp")
    wanted = [rule(lambda x: written.layer.token(x, 0), row, full_norm, *others) for row in before]

    after = residual(before, layer)
    assert_close(after, wanted)
    assert_close(own_residual(family, norm, *others)(before, layer), wanted)
    flat = before.reshape(TOKENS, -1).copy()
    assert np.array_equal(residual(flat, layer, out=flat), after.reshape(TOKENS, -1))

    x, gates = residual.read(before)
    assert np.array_equal(residual.write(before, layer(x), gates), after)
    weight = normal(streams.WIDTH, seed=1)
    factors = layer.shared_weights(x)
    shared = layer.experts(x, part="shared") / factors[:, None]
    extras = {"shared": shared, "shared_weights": factors, "next_weight": weight}
    fused, normed = residual.combine(before, *routed_rows(layer, x), gates, **extras)
    assert_close(fused, wanted)
    assert_close(normed, streams.rms(fused) * weight.reshape(streams.STREAMS, -1))
    assert np.array_equal(normed, residual.norm(fused, weight))

    gated = residual.info.kind == "gated"
    carried = residual.norm(before, full_norm) if gated else gates[:, : streams.STREAMS]
    assert_close(residual.read(before, carried)[0], x)
    with pytest.raises(ValueError, match="carried must have"):
        residual.read(before, carried[1:])
    with pytest.raises(ValueError, match="streams must have"):
        residual(x, layer)
    with pytest.raises(ValueError, match="gates must have"):
        residual.write(before, x, gates[:, 1:])
    with pytest.raises(TypeError, match="Layer"):
        residual(before, model)
