"""Under torch.compile every call is one operator, and one graph serves layers that are alike."""

import copy
import pickle

import hf_models
import pytest
import torch
from support import normal
from test_finetuning import adapted, assert_same_gradients, gradients_of
from tiny_models import PROMPT, assert_same_logits, build, config_of, logits_of, plain, save
from torch._dynamo.testing import CompileCounterWithBackend

import moekit
from moekit.torch import FrozenMoE, MoE, balance_loss, z_loss
from moekit.transformers import _implementation, from_pretrained

RULE = moekit.Routing(6, 2, score="sigmoid", renormalize=True, correction_bias=normal(6) / 10)


@pytest.fixture
def compiler():
    """aot_eager uses the fake and autograd rules as Inductor does, and generates no code."""
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.fixture
def x():
    return torch.from_numpy(normal(2, 5, 64)).requires_grad_()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("mixtral"), "mixtral")


def assert_same_with_gradients(got, wanted, *leaves):
    torch.testing.assert_close(got, wanted)
    gradients = (torch.autograd.grad(y.sin().sum(), leaves) for y in (got, wanted))
    torch.testing.assert_close(*gradients)


def stages(layer, linear, x):
    ids, weights = layer.route(x)
    _, again = RULE(layer.logits(x)[..., :6])
    routed = layer.experts(x, ids, weights * again[..., :1], part="routed")
    return linear(layer(x) + routed + layer.experts(x, part="shared"))


def test_layers_and_their_stages(compiler, path, x):
    compiled = torch.compile(stages, fullgraph=True, backend=compiler)
    for seed, quantize in enumerate([None, "int4", "int8"]):
        layer = moekit.open(path, quantize=quantize).layer(hf_models.LAYER)
        given = layer, moekit.Linear(normal(8, 64, seed=seed) / 8), x
        assert_same_with_gradients(compiled(*given), stages(*given), x)
    assert compiler.frame_count == 1


def test_any_number_of_tokens_without_gradients(compiler, layer):
    compiled = torch.compile(lambda x: layer(x) + 1, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (2, 7, 40):
        with torch.inference_mode():
            x = torch.from_numpy(normal(tokens, 64)).bfloat16()
            assert torch.equal(compiled(x), layer(x) + 1)
    assert compiler.frame_count == 1
    layer.close()
    with pytest.raises(ValueError, match="closed"), torch.inference_mode():
        compiled(x)


def test_a_call_without_a_backward_pass_says_so(compiler, path, x):
    layer = moekit.open(path, resident_bonus=1.0, resident=[0]).layer(hf_models.LAYER)
    y = torch.compile(lambda x: layer(x), fullgraph=True, backend=compiler)(x)
    assert torch.equal(y, layer(x))
    with pytest.raises(NotImplementedError, match="resident_bonus"):
        y.sum().backward()


def with_losses(module, x):
    y, routes = module(x, return_routes=True)
    losses = balance_loss(routes.logits, routes.ids) + balance_loss(routes.logits, 2)
    return y + routes.weights[..., :1] + losses + z_loss(routes.logits)


@pytest.mark.parametrize("frozen", [False, True])
def test_modules_and_their_copies(compiler, layer, x, frozen):
    first = FrozenMoE(layer) if frozen else MoE(64, 24, RULE, bias=True, shared_intermediate_size=8)
    compiled = torch.compile(with_losses, fullgraph=True, backend=compiler)
    for module in (first, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        with torch.no_grad():
            module.router.normal_()
            module.correction_bias.normal_()
        leaves = x, *module.parameters()
        assert_same_with_gradients(compiled(module, x), with_losses(module, x), *leaves)
    assert compiler.frame_count == 1


def test_residual_streams(compiler, layer):
    shapes = {"norm": (128,), "down": (8, 128), "up": (128, 8), "inject": (2, 128)}
    matrices = {name: normal(*shape) / 3 for name, shape in shapes.items()}
    residual = moekit.Residual.gated(2, **matrices, epsilon=1e-6)
    streams = torch.from_numpy(normal(3, 2, 64))
    compiled = torch.compile(lambda s: residual(s, layer), fullgraph=True, backend=compiler)
    assert torch.equal(compiled(streams), residual(streams, layer))


def test_a_whole_model_is_one_graph(compiler, folder):
    model = from_pretrained(folder, memory=150_000, prefetch=True)
    assert_same_logits(torch.compile(model, fullgraph=True, backend=compiler), plain(folder))
    assert model.moekit.cache.counters.prefetches


def test_layers_that_train_share_a_graph(compiler, folder):
    model = adapted(from_pretrained(folder))
    model.enable_input_require_grads()
    wanted = gradients_of(model)
    for layer in model.base_model.model.model.layers:
        layer.compile(fullgraph=True, backend=compiler)
    assert_same_gradients(gradients_of(model), wanted)
    assert compiler.frame_count == 1


def test_torchs_own_experts(compiler, folder, monkeypatch):
    model, wanted = plain(folder, experts_implementation="moekit"), plain(folder)
    packs, pack = [], _implementation._pack
    monkeypatch.setattr(_implementation, "_pack", lambda *given: packs.append(1) or pack(*given))
    for layer in model.model.layers:
        layer.mlp.compile(fullgraph=True, backend=compiler)
    for _ in range(2):
        assert_same_logits(model, wanted)
    with torch.compiler.set_stance("force_eager"):
        assert_same_logits(model, wanted)
    assert (compiler.frame_count, len(packs)) == (1, 2)
    assert_same_gradients(gradients_of(model), gradients_of(wanted))
    assert compiler.frame_count == 2


def test_experts_that_differ_do_not_share_a_graph(compiler):
    model = build(config_of("gpt_oss", num_hidden_layers=3))
    model.set_experts_implementation("eager")
    for layer, limit in zip(model.model.layers, (0.5, 1.0, 1.5), strict=True):
        layer.mlp.experts.limit = limit
    wanted = logits_of(model)
    model.set_experts_implementation("moekit")
    for layer in model.model.layers:
        layer.mlp.experts.compile(fullgraph=True, backend=compiler)
    with torch.no_grad():
        torch.testing.assert_close(model(PROMPT).logits, wanted, rtol=0, atol=1e-4)
