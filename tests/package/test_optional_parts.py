"""Activations, latent projections, norms and routing rules reach C, and gradients come back."""

import dataclasses
import pickle

import dense_moe
import numpy as np
import pytest
import torch
from dense_moe import assert_gradients, error, leaves
from support import assert_close, normal

import moekit
from moekit import Norm, Routing, ops
from moekit.torch import FrozenMoE, MoE

HIDDEN, LATENT, WIDTH = 44, 20, 36
RULE = Routing(6, 2, renormalize=True)


def gain(*shape):
    return 1 + normal(*shape, seed=sum(shape)) / 4


KINDS = {
    "gelu": {"activation": "gelu_tanh"},
    "gelu without a gate": {"activation": "gelu_tanh", "gated": False},
    "relu": {"activation": "relu"},
    "gated square": {"activation": "relu_squared", "gated": True},
    "situ": {"activation": "situ", "gate_cap": 0.7, "up_cap": 1.1},
    "alpha": {"activation": "gpt_oss_glu", "alpha": 0.8},
    "limit after": {"limit": 0.3, "limit_after_activation": True},
    "latent": {"latent_size": LATENT, "bias": True, "sum_norm": Norm(gain(LATENT), epsilon=0.01)},
    "input norms": {"router_norm": Norm(gain(HIDDEN)), "input_norm": Norm(epsilon=0.1)},
    "gain first": {
        "latent_size": LATENT,
        "input_norm": Norm(gain(LATENT), gain_offset=1),
        "output_norm": Norm(gain(LATENT), gain_offset=1, gain_first=True),
    },
    "a gain for each expert": {
        "output_norm": Norm(gain(6, HIDDEN)),
        "shared_output_norm": Norm(gain(HIDDEN)),
        "final_norm": Norm(gain(HIDDEN)),
    },
}


def module_of(kind):
    torch.manual_seed(0)
    return MoE(HIDDEN, WIDTH, RULE, shared_intermediate_size=16, **KINDS[kind])


def tensor(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


@pytest.mark.parametrize("kind", KINDS)
def test_a_module_trains(kind):
    module, x = pickle.loads(pickle.dumps(module_of(kind))), tensor(9, HIDDEN).requires_grad_()
    given = dict(module.named_parameters(), x=x)
    for _ in range(2):  # the second pass must see the changed weights and gains
        exact = leaves(given)
        got, wanted = module(x), dense_moe.layer(exact, RULE, exact["x"], **KINDS[kind])
        assert error(got, wanted) < 1e-5
        for y in got, wanted:
            y.sin().sum().backward()
        assert_gradients(given, exact)
        for each in given.values():
            each.data.mul_(1.25).add_(0.01)
            each.grad = None


def layer_of(kind):
    weights = {name: each.detach() for name, each in module_of(kind).named_parameters()}
    weights = {name: each for name, each in weights.items() if not name.endswith("_bias")}
    settings = {k: v for k, v in KINDS[kind].items() if k not in ("gated", "latent_size", "bias")}
    return moekit.Layer(routing=RULE, **weights | settings, precision="f32"), leaves(weights)


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_layer_passes_gradients_and_describes_itself(kind):
    (layer, exact), x = layer_of(kind), tensor(9, HIDDEN).requires_grad_()
    exact |= leaves({"x": x})
    got, wanted = layer(x), dense_moe.layer(exact, RULE, exact["x"], **KINDS[kind])
    assert error(got, wanted) < 1e-5
    for y in got, wanted:
        y.sin().sum().backward()
    assert_gradients({"x": x}, exact)
    for name, value in KINDS[kind].items():
        if isinstance(value, Norm):
            assert getattr(layer.info, f"has_{name}")
        elif name != "bias":
            assert getattr(layer.info, name) == pytest.approx(value)


def test_a_tape_gives_the_gradients_of_projections_and_gains():
    (layer, exact), x, tape = layer_of("gain first"), tensor(9, HIDDEN), moekit.Tape()
    dy = layer(x, tape=tape).cos()
    dense_moe.layer(exact, RULE, x.double(), **KINDS["gain first"]).backward(dy.double())
    for name, gradient in tape.backward(dy, exact).items():
        assert error(gradient, exact[name].grad) < 1e-4, name


def test_the_stages_work_in_the_latent_width():
    (layer, exact), z = layer_of("latent"), normal(6, LATENT)
    offsets = ops.sort(np.arange(6)[:, None], 6)[0]
    gate, up = (layer.grouped_matmul(z, offsets, name) for name in ("gate", "up"))
    got = layer.grouped_matmul(layer.activate(gate, up), offsets, "down")
    wanted = [
        dense_moe.mlp(exact, "", e, torch.tensor(z[e]).double(), "swiglu", 0) for e in range(6)
    ]
    assert error(got, torch.stack(wanted)) < 1e-5


def test_a_router_behind_a_norm_is_not_mistaken_for_a_plain_one():
    layer, x = layer_of("input norms")[0], tensor(3, HIDDEN).requires_grad_()
    with pytest.raises(NotImplementedError):
        layer.logits(x).sum().backward()
    with pytest.raises(moekit.UnsupportedError, match="router_norm"):
        FrozenMoE(layer)


@pytest.mark.parametrize("settings", [{"identity_experts": 2}, {"weight_on_input": True}], ids=str)
def test_what_has_no_backward_pass(settings):
    experts, x = 6 - settings.get("identity_experts", 0), tensor(9, HIDDEN)
    weights = {name: tensor(experts, HIDDEN, HIDDEN, seed=len(name)) / 8 for name in ("gate", "up")}
    weights |= {"down": weights["up"].mT, "router": tensor(6, HIDDEN) / 8}
    layer = moekit.Layer(routing=RULE, **weights, **settings)
    assert error(layer(x), dense_moe.layer(leaves(weights), RULE, x.double(), **settings)) < 1e-5
    with pytest.raises(moekit.UnsupportedError):
        layer(x.requires_grad_()).sum().backward()


def sigmoid(v):
    return 1 / (1 + np.exp(-np.array(v)))


def share(values, more=0):
    return values / (np.sum(values) + more)


LOGITS = np.float32([3, 2.9, -1, 0.5])
SIGMOID = {"score": "sigmoid"}


@pytest.mark.parametrize(
    ("keywords", "ids", "weights"),
    [
        (SIGMOID | {"logit_cap": 2}, [0, 1], sigmoid(2 * np.tanh(LOGITS[:2] / 2))),
        (
            SIGMOID | {"renormalize": True, "renormalize_epsilon": 0.5},
            [0, 1],
            share(sigmoid([3, 2.9]), 0.5),
        ),
        (
            SIGMOID | {"bias_on_logits": True, "correction_bias": np.float32([0, 0, 3.95, 1])},
            [0, 2],
            sigmoid([3, -1]),
        ),
        (
            SIGMOID | {"fixed_experts": 1, "correction_bias": np.float32([0, 1, 0])},
            [1, 3],
            sigmoid([2.9, 0.5]),
        ),
        ({"score": "sparsemixer", "jitter": 0.125}, [0, 1], [share(np.exp([3, 2.9]))[0], 1]),
    ],
)
def test_routing_rules(keywords, ids, weights):
    square = normal(4, 8, 8)
    layer = moekit.Layer(routing=Routing(4, 2, **keywords), gate=square, up=square, down=square)
    for name, value in keywords.items():
        np.testing.assert_equal(dataclasses.asdict(layer.routing)[name], value)
    got = layer.routing(LOGITS)
    assert got[0].tolist() == ids
    assert_close(got[1], weights)


def test_wrong_parts():
    square = normal(2, 8, 8)
    stacks = {"gate": square, "up": square, "down": square}
    with pytest.raises(TypeError, match=r"input_norm must be a moekit\.Norm"):
        moekit.Layer(**stacks, input_norm=np.ones(8))
    with pytest.raises(ValueError, match="norm"):
        moekit.Layer(**stacks, input_norm=Norm(np.ones(7)))
    with pytest.raises(ValueError, match="gate has 2 matrices for 1 experts"):
        moekit.Layer(**stacks, routing=Routing(2, 1), identity_experts=1)
