"""Every gradient agrees with torch's float64 autograd on the dense formula."""

import dense_moe
import gguf
import hf_models
import numpy as np
import pytest
import torch
from dense_moe import assert_gradients, error, leaves
from support import normal
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.models.switch_transformers.modeling_switch_transformers import router_z_loss_func

import moekit
from moekit import Matrix, Routing, Tape, ops
from moekit.torch import FrozenMoE, MoE, balance_loss, z_loss

BIAS = normal(8) / 10
TABLE = np.random.default_rng(0).random((30, 8)).argsort()[:, :3]
RULES = {
    **{
        f"{score}{'-renormalized' * renormalize}": {"score": score, "renormalize": renormalize}
        for score in dense_moe.SCORES
        for renormalize in (False, True)
    },
    "best-group": {"groups": 4, "groups_used": 2, "group_score": "best", "scale": 2.5},
    "biased-groups": {"score": "sigmoid", "groups": 2, "groups_used": 1, "correction_bias": BIAS},
    "temperature": {"score": "sqrt_softplus", "temperature": 0.7, "renormalize": True},
    "by-token": {"score": "sqrt_softplus", "token_experts": TABLE, "renormalize": True},
}
SHARED = {"shared_intermediate_size": 24, "shared_router": True}
KINDS = {
    "swiglu": {},
    "clamped": {"limit": 0.5, "shared_intermediate_size": 24, "shared_limit": 0.3},
    "gpt-oss": {"activation": "gpt_oss_glu", "limit": 0.5, "bias": True, "router_bias": True},
    "relu-squared": {"activation": "relu_squared", "shared_intermediate_size": 40},
    "everything": SHARED | {"limit": 0.6, "bias": True, "router_bias": True},
}


def tensor(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


def check_module(rule, kind, shape=(3, 7, 44), intermediate_size=36, **options):
    torch.manual_seed(0)
    module = MoE(shape[-1], intermediate_size, rule, **kind, **options)
    x, dy = tensor(*shape).requires_grad_(), tensor(*shape, seed=1)
    token_ids = torch.randint(len(TABLE), shape[:-1])
    given = dict(module.named_parameters(), x=x)
    exact = leaves(given)
    settings = {
        name: kind[name] for name in ("activation", "limit", "shared_limit") if name in kind
    }
    wanted = dense_moe.layer(exact, rule, exact["x"], token_ids, **settings)
    got = module(x, token_ids)
    assert error(got, wanted) < 1e-5
    got.backward(dy)
    wanted.backward(dy.double())
    assert_gradients(given, exact)
    return module


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rule", RULES)
def test_rules_and_experts(rule, kind):
    check_module(Routing(8, 3, **RULES[rule]), KINDS[kind])


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": True},
        {"precision": "reference"},
        *({"isa": i} for i in moekit.instruction_sets()),
    ],
    ids=str,
)
def test_options(options):
    check_module(Routing(8, 3), KINDS["everything"], **options)


def test_many_tokens():
    check_module(Routing(4, 2), KINDS["everything"], (700, 150), 290)


def test_experts_with_no_token_get_zeros():
    module = check_module(Routing(8, 2), KINDS["gpt-oss"], (44,))
    for name in ("gate", "up", "down", "down_bias"):
        assert getattr(module, name).grad.flatten(1).any(1).sum() == 2


def test_routes_have_gradients():
    rule = Routing(8, 3, **RULES["temperature"])
    module, x = MoE(44, 36, rule, router_bias=True), tensor(3, 7, 44).requires_grad_()
    given = dict(module.named_parameters(), x=x)
    exact, mix = leaves(given), tensor(3, 7, 3)
    logits = dense_moe.logits_of(exact, exact["x"])
    ids, routing_weights = dense_moe.route(rule, logits)
    wanted = dense_moe.routed(exact, exact["x"], ids, routing_weights)
    y, routes = module(x, return_routes=True)
    assert torch.equal(routes.ids.long(), ids)
    (y.sum() + routes.logits.sin().sum() + (routes.weights * mix).sum()).backward()
    (wanted.sum() + logits.sin().sum() + (routing_weights * mix).sum()).backward()
    assert_gradients(given, exact)


def test_the_logits_alone_leave_the_experts_zeros():
    module, x = MoE(44, 36, Routing(8, 3)), tensor(5, 44)
    module(x, return_routes=True)[1].logits.sum().backward()
    assert error(module.router.grad, x.double().sum(0).expand(8, -1)) < 1e-5
    assert not module.up.grad.any()


@pytest.mark.parametrize("mask", [None, torch.tensor([[0, 0, 1, 1, 1], [1] * 5])])
def test_the_balance_loss_is_transformers(mask):
    layers = tuple(tensor(10, 8, seed=seed).requires_grad_() for seed in range(3))
    wanted = load_balancing_loss_func(layers, 8, 2, mask)
    for ids in (2, [each.topk(2).indices for each in layers]):
        got = balance_loss(layers, ids, mask)
        assert error(got, wanted) < 1e-6
        pairs = (torch.autograd.grad(3 * loss, layers, retain_graph=True) for loss in (got, wanted))
        assert max(map(error, *pairs)) < 1e-5


def test_the_z_loss_is_transformers():
    logits = (5 * tensor(2, 5, 8)).requires_grad_()
    for mask, kept in ((None, logits), (torch.arange(5).expand(2, 5) < 3, logits[:, :3])):
        got, wanted = z_loss(logits, mask), router_z_loss_func(kept)
        assert error(got, wanted) < 1e-6
        assert error(*(torch.autograd.grad(3 * loss, logits)[0] for loss in (got, wanted))) < 1e-5


def quantized(name, shape, seed):
    """A matrix in that format, and its weights as something other than moekit decodes them."""
    values = normal(*shape, seed=seed) / 8
    if name == "FP8_E4M3":
        codes, scales = (
            torch.from_numpy(values).to(torch.float8_e4m3fn),
            1 + tensor(shape[0], 1) / 4,
        )
        return Matrix(codes, scales=scales), codes.double() * scales
    kind = gguf.GGMLQuantizationType[name]
    blocks = gguf.quantize(values, kind)
    return Matrix(blocks.view(np.int16) if name == "BF16" else blocks, name), torch.tensor(
        gguf.dequantize(blocks, kind)
    )


def check_frozen(layer, exact, rule, tolerance=1e-4, **settings):
    """The whole layer, its stages, and a trainable router in front of it."""
    hidden = layer.info.hidden
    dy, token_ids = tensor(2, 9, hidden, seed=1), torch.arange(18).reshape(2, 9)
    module = FrozenMoE(layer)
    exact = leaves(exact | {"x": tensor(2, 9, hidden)})
    dense_moe.layer(exact, rule, exact["x"], token_ids, **settings).backward(dy.double())
    for run in (layer, lambda x, ids: layer.experts(x, *layer.route(x, ids)), module):
        x = tensor(2, 9, hidden).requires_grad_()
        run(x, token_ids).backward(dy)
        assert_gradients({"x": x}, exact, tolerance)
    assert_gradients(dict(module.named_parameters()), exact, tolerance)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q8_0", "MXFP4", "BF16", "FP8_E4M3"])
@pytest.mark.parametrize("precision", ["f32", "fast"])
def test_frozen_formats(name, precision):
    """`fast` rounds activations only for integer weights. The worst token measures 1.15%."""
    tolerance = 0.015 if precision == "fast" and name not in ("BF16", "FP8_E4M3") else 1e-4
    rule, router = Routing(4, 2, renormalize=True), tensor(4, 64) / 8
    matrices, exact = {}, {"router": router}
    for seed, (part, shape) in enumerate(
        {"gate": (96, 64), "up": (96, 64), "down": (64, 96)}.items()
    ):
        matrices[part], values = zip(
            *(quantized(name, shape, 4 * seed + e) for e in range(4)), strict=True
        )
        exact[part] = torch.stack(values)
    layer = moekit.Layer(routing=rule, router=router, precision=precision, **matrices)
    check_frozen(layer, exact, rule, tolerance)


def weights_of(oracle):
    parts = {"router": [oracle.router], "shared_router": [oracle.shared_router]}
    for name in ("gate", "up", "down"):
        parts[name] = [getattr(expert, name) for expert in oracle.experts]
        parts["shared_" + name] = [getattr(oracle.shared, name, None)]
    weights = {}
    for name, stack in parts.items():
        for suffix, field in (("", "weight"), ("_bias", "bias")):
            if isinstance(getattr(stack[0], field, None), np.ndarray):
                values = np.stack([getattr(each, field) for each in stack])
                weights[name + suffix] = values if len(stack) > 1 else values[0]
    return weights


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_h"])
@pytest.mark.parametrize("streams", [False, True])
def test_layers_of_checkpoints(tmp_path, family, streams):
    written = hf_models.Model(hf_models.FAMILIES[family])
    model = moekit.open(written.save(tmp_path), precision="f32", recompute=streams)
    layer = model.layer(hf_models.LAYER)
    if streams:
        layer = model.layer(hf_models.LAYER, memory=layer.info.packed_bytes // 2)
    settings = {name: getattr(layer.info, name) for name in ("activation", "limit", "shared_limit")}
    exact = weights_of(written.layer)
    assert np.array_equal(layer.router[0], exact["router"])
    check_frozen(layer, exact, layer.routing, **settings)
    assert not streams or layer.counters.evictions


@pytest.mark.parametrize("part", ["all", "routed", "shared"])
def test_routing_of_ones_own(part):
    weights = dict(MoE(44, 36, Routing(4, 1), **SHARED).named_parameters())
    layer = moekit.Layer(**weights, routing=Routing(4, 1))
    ids = torch.tensor([[0, 0, -1], [3, 1, 0], [-1, -1, -1]])
    given = {"x": tensor(3, 44).requires_grad_(), "routing_weights": tensor(3, 3).requires_grad_()}
    exact = leaves(weights | given)
    routed = dense_moe.routed(exact, exact["x"], ids, exact["routing_weights"])
    shared = dense_moe.shared(exact, exact["x"])
    {"all": routed + shared, "routed": routed, "shared": shared}[part].sin().sum().backward()
    layer.experts(
        given["x"], ids.tolist(), given["routing_weights"], part=part
    ).sin().sum().backward()
    assert_gradients(given, exact)


@pytest.mark.parametrize("name", ["Q4_0", "BF16", "FP8_E4M3"])
def test_linear(name):
    matrix, weights = quantized(name, (50, 96), 0)
    x, dy = tensor(2, 3, 96).requires_grad_(), tensor(2, 3, 50, seed=1)
    with moekit.Linear(matrix) as linear:
        y = linear(x)
    y.backward(dy)
    assert error(x.grad, dy.double() @ weights.double()) < 1e-5


def test_numpy():
    rule = Routing(8, 3, **RULES["biased-groups"])
    module = MoE(44, 36, rule, **KINDS["everything"] | {"bias": False})
    arrays = {name: each.detach().numpy() for name, each in module.named_parameters()}
    matrices = arrays | {"router": Matrix(arrays["router"], bias=arrays["router_bias"])}
    del matrices["router_bias"]
    layer, tape = moekit.Layer(**matrices, routing=rule, limit=0.6, trainable=True), Tape()
    x, dy = normal(3, 7, 44), normal(3, 7, 44, seed=1)
    for _ in range(2):  # the second time with weights that a step has changed
        exact = leaves(arrays | {"x": x})
        wanted = dense_moe.layer(exact, rule, exact["x"], limit=0.6)
        z = router_z_loss_func(dense_moe.logits_of(exact, exact["x"]))
        ((wanted * torch.from_numpy(dy)).sum() + z).backward()
        assert error(layer(x, tape=tape), wanted) < 1e-5
        gradients = tape.backward(dy, exact, dlogits=ops.z_loss(tape.routing()[0])[1])
        for name, gradient in gradients.items():
            assert error(gradient, exact[name].grad) < 1e-4, name
        for name, array in arrays.items():
            array -= 0.01 * gradients[name]


def test_misuse_of_a_tape(layer, x, path):
    tape = Tape()
    with pytest.raises(ValueError, match="holds no forward pass"):
        tape.backward(x)
    layer(x, tape=tape)
    with pytest.raises(ValueError, match=r"dy must have the shape \[12, 64\]"):
        tape.backward(x[1:])
    with pytest.raises(ValueError, match="dlogits must have the shape"):
        tape.backward(x, dlogits=x)
    with pytest.raises(ValueError, match="no 'shared_router'"):
        tape.backward(x, ["shared_router"])
    with pytest.raises(ValueError, match="99"):
        layer.experts(x, np.full((12, 1), 99), x[:, :1], tape=tape)
    with pytest.raises(ValueError, match="holds no forward pass"):
        tape.backward(x)
    lossy = moekit.open(path).layer(hf_models.LAYER, skip_below=0.1, resident=[0])
    with pytest.raises(moekit.UnsupportedError, match="skip_below"):
        lossy(x, tape=tape)
    with pytest.raises(NotImplementedError, match="skip_below"):
        lossy(torch.from_numpy(x).requires_grad_()).sum().backward()
    with pytest.raises(ValueError, match="up cannot be read in place"):
        moekit.Layer(up=np.ones((1, 2, 2)), down=normal(1, 2, 2), trainable=True)
