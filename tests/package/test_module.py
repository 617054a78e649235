"""moekit.torch.MoE behaves as any torch module does."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import dense_moe
import hf_models
import pytest
import torch
from dense_moe import assert_gradients, error, leaves
from support import normal, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint

import moekit
from moekit import Routing
from moekit.torch import FrozenMoE, MoE, balance_loss

RULE = Routing(6, 2, score="sigmoid", renormalize=True, correction_bias=normal(6) / 10)


def make(seed=0, **keywords):
    torch.manual_seed(seed)
    return MoE(32, 24, RULE, bias=True, shared_intermediate_size=16, shared_router=True, **keywords)


@pytest.fixture
def module():
    return make()


@pytest.fixture
def x():
    return torch.from_numpy(normal(2, 9, 32)).requires_grad_()


@pytest.fixture
def tapes(monkeypatch):
    """Those that are alive."""
    alive = weakref.WeakSet()
    make_tape = moekit.Tape.__init__
    monkeypatch.setattr(
        moekit.Tape, "__init__", lambda tape, **k: alive.add(tape) or make_tape(tape, **k)
    )
    return alive


def gradients(y, module, x):
    return torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])


def assert_equal(got, wanted):
    assert all(torch.equal(*pair) for pair in zip(got, wanted, strict=True))


def assert_current(module, x, tolerance=1e-4):
    """That values and gradients are those of the parameters as they are now."""
    given = dict(module.named_parameters(), x=x.detach().to(module.up.dtype).requires_grad_())
    exact = leaves(given)
    rule = moekit.Routing(**vars(module.routing) | {"correction_bias": module.correction_bias})
    wanted = dense_moe.layer(exact, rule, exact["x"], limit=module.limit)
    module.zero_grad()
    got = module(given["x"])
    assert got.dtype == module.up.dtype
    assert error(got, wanted) < tolerance
    got.sum().backward()
    wanted.sum().backward()
    assert_gradients(given, exact, tolerance)


def strided(module):
    module.up = nn.Parameter(module.up.mT.contiguous().mT)
    module.down = nn.Parameter(module.down[:1].expand_as(module.down))


CHANGES = {
    "step": lambda m: torch.optim.AdamW(m.parameters(), 0.1, fused=True).step(),
    "state": lambda m: m.load_state_dict(make(1).state_dict()),
    "assigned state": lambda m: m.load_state_dict(make(1).state_dict(), assign=True),
    "data": lambda m: setattr(m.gate, "data", -m.gate.data),
    "correction bias": lambda m: m.correction_bias[:2].fill_(5),
    "limit": lambda m: setattr(m, "limit", 0.2),
    "rule": lambda m: setattr(m, "routing", Routing(6, 3)),
    "strides": strided,
    "double": lambda m: m.double(),
    "shared memory": lambda m: m.share_memory(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_take_effect(module, x, name):
    assert_current(module, x)
    CHANGES[name](module)
    assert_current(module, x)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float16, 5e-4)])
def test_narrow_parameters(module, x, dtype, tolerance):
    module(x)
    storage = weakref.ref(module.up.untyped_storage())
    module.to(dtype)
    assert storage() is None
    assert_current(module, x, tolerance)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_have_their_own_weights(module, x, duplicate):
    y, twin = module(x), duplicate(module)
    module.reset_parameters()
    assert torch.equal(twin(x), y)
    assert not torch.equal(module(x), y)


def test_the_meta_device(module, x):
    with torch.device("meta"):
        empty = make()
    with pytest.raises(moekit.UnsupportedError, match="on meta"):
        empty(x)
    empty.to_empty(device="cpu").load_state_dict(module.state_dict())
    assert torch.equal(empty(x), module(x))


def test_a_write_between_forward_and_backward_raises(module, x):
    y = module(x)
    with torch.no_grad():
        module.down.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_frozen_parameters(module, x):
    wanted = gradients(module(x), module, x)
    for parameter, gradient in zip(module.parameters(), wanted[1:], strict=True):
        module.requires_grad_(False).zero_grad()
        parameter.requires_grad_()
        module(x.detach()).sin().sum().backward()
        assert torch.equal(parameter.grad, gradient)
        assert sum(each.grad is not None for each in module.parameters()) == 1


def test_threads_and_recomputing_change_no_bit(module, x):
    wanted = gradients(module(x), module, x)
    for other in (make(threads=1), make(threads=5), make(recompute=True)):
        assert_equal(gradients(other(x), other, x), wanted)
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(lambda _: gradients(module(x), module, x), range(6)):
            assert_equal(got, wanted)


def test_several_passes_at_once(module, x):
    given = dict(module.named_parameters(), x=x)
    exact = leaves(given)

    def twice(run, x):
        return run(run(x) + x).sum() + run(x[0]).sin().sum()

    (2 * twice(lambda x: dense_moe.layer(exact, RULE, x), exact["x"])).backward()
    loss = twice(module, x)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_gradients(given, exact)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_tape_lives_as_long_as_activations_do(module, x, tapes):
    gc.disable()
    try:
        y = module(x)
        assert len(tapes) == 1
        y.sum().backward()
        assert not tapes
        module(x)
        assert not tapes
    finally:
        gc.enable()


def test_recomputing_keeps_less(x, tapes):
    kept = [make(recompute=recompute)(x) for recompute in (False, True)]
    small, large = sorted(tape.bytes for tape in tapes)
    assert large - small >= len(kept) * 18 * 2 * 24 * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(module, x, tapes, reentrant):
    wanted = gradients(module(x), module, x)
    y = checkpoint(module, x, use_reentrant=reentrant)
    assert not tapes
    y.sin().sum().backward()
    assert_equal([each.grad for each in (x, *module.parameters())], wanted)


def test_hooks_that_copy_what_is_saved(module, x):
    wanted = gradients(module(x), module, x)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        y = module(x)
    module.correction_bias[0] = 5
    assert_equal(gradients(y, module, x), wanted)


def test_parameters_that_are_computed(module, x):
    wanted = gradients(module(x), module, x)
    negated = {name: -each.detach().requires_grad_() for name, each in module.named_parameters()}
    outputs = [
        torch.func.functional_call(module, {name: -each for name, each in negated.items()}, x)
        for _ in range(2)
    ]
    for y in outputs:
        got = torch.autograd.grad(y.sin().sum(), list(negated.values()))
        assert_equal([-each for each in got], wanted[1:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(module, x, tapes, mode):
    with mode():
        y = module(x)
        assert not y.requires_grad
        routed, routes = make()(x, return_routes=True)
    assert not tapes
    wanted, wanted_routes = module(x, return_routes=True)
    assert_equal((y, routed, *routes), (wanted, wanted, *wanted_routes))


def test_autocast_and_compile_change_nothing(module, x):
    wanted = gradients(module(x), module, x)
    with torch.autocast("cpu"):
        assert_equal(gradients(module(x), module, x), wanted)
    assert_equal(gradients(torch.compile(module, backend="eager")(x), module, x), wanted)


def test_no_tokens(module):
    y, routes = module(torch.empty(0, 32), return_routes=True)
    (y.sum() + balance_loss(routes.logits, routes.ids)).backward()
    assert not any(parameter.grad.any() for parameter in module.parameters())


def test_double_backward_is_refused(module, x):
    with pytest.raises(NotImplementedError, match="no double backward"):
        torch.autograd.grad(module(x).sum(), x, create_graph=True)


def test_the_balance_loss_spreads_the_tokens():
    torch.manual_seed(0)
    module, x = MoE(16, 8, Routing(4, 1)), torch.randn(200, 16) + 2
    optimizer, largest = torch.optim.Adam(module.parameters(), 0.01), []
    for _ in range(60):
        routes = module(x, return_routes=True)[1]
        largest.append(routes.ids.flatten().bincount().max())
        optimizer.zero_grad()
        balance_loss(routes.logits, routes.ids).backward()
        optimizer.step()
    assert largest[0] > 100 > 70 > largest[-1]


def test_a_trainable_router_over_quantised_experts(path):
    layer = moekit.open(path, quantize="int4").layer(hf_models.LAYER)
    module, x = FrozenMoE(layer), torch.from_numpy(normal(20, 64))
    assert list(module.state_dict()) == ["router", "correction_bias"]
    assert error(module(x), layer(x).double()) < 1e-5
    optimizer, losses = torch.optim.Adam(module.parameters(), 0.01), []
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            losses.append(module(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert torch.equal(pickle.loads(pickle.dumps(module))(x), module(x))


@pytest.mark.parametrize(
    ("call", "exception", "phrase"),
    [
        (lambda: MoE(0, 8, RULE), ValueError, "above 0"),
        (lambda: MoE(8, 8, 4), TypeError, "moekit.Routing"),
        (lambda: MoE(8, 8, RULE, activation="gelu"), ValueError, "activation must be"),
        (lambda: MoE(8, 8, RULE, limit=-1), ValueError, "limit"),
        (
            lambda: MoE(8, 8, RULE, shared_router=True),
            ValueError,
            "need a shared_intermediate_size",
        ),
        (lambda: make()(torch.ones(3, 31)), ValueError, r"x must have the shape \[3, 32\]"),
        (lambda: make()(torch.ones(3, 32).long()), TypeError, "x must hold floats"),
        (lambda: make()(torch.ones(3, 32).numpy()), TypeError, "x must be a torch tensor"),
        (lambda: balance_loss(torch.ones(3, 4), 5), ValueError, "per token is 5"),
        (lambda: balance_loss(torch.ones(3, 4), 2, torch.ones(2)), ValueError, "mask must have"),
    ],
)
def test_wrong_arguments(call, exception, phrase):
    with pytest.raises(exception, match=phrase):
        call()


def test_a_parameter_of_the_wrong_shape(module, x):
    module.down = nn.Parameter(module.down[:, :, 1:])
    with pytest.raises(ValueError, match="down matrix of expert 0"):
        module(x)


def test_torch_is_imported_on_first_use():
    run_python("import sys, moekit; assert 'torch' not in sys.modules; moekit.torch.MoE")
