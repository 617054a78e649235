"""The MLP model against PyTorch's float64 autograd of its dense masked form."""

import copy
import gc
import json

import mlp_models
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_close, normal
from torch.nn import functional

import moekit


def trained(seed=0, **keywords):
    """With gains that are not 1, and shifts that are not 0."""
    mlp = moekit.Mlp(**{"input": 96, "output": 20} | keywords, seed=seed)
    for index, values in enumerate(mlp.parameters.values()):
        values += normal(*values.shape, seed=index) / 10
    return mlp


def leaves(mlp, dtype=torch.float64):
    return {
        name: torch.tensor(values, dtype=dtype, requires_grad=True)
        for name, values in mlp.parameters.items()
    }


def dense(info, parameters, x):
    def pair(stem):
        return parameters[stem + ".weight"], parameters[stem + ".bias"]

    def expert(stem, h):
        for depth in range(info.hidden_layers + 1):
            h = functional.linear(h, *pair(f"{stem}.linear.{depth}"))
            h = functional.layer_norm(h, h.shape[-1:], *pair(f"{stem}.norm.{depth}"), info.epsilon)
            h = functional.gelu(h)
        return functional.linear(h, *pair(f"{stem}.linear.{info.hidden_layers + 1}"))

    logits = functional.linear(x, *pair("router"))
    scores = logits.softmax(-1)
    gates = scores * torch.zeros_like(scores).scatter(-1, scores.topk(info.top_k).indices, 1)
    if info.renormalize:
        gates = gates / gates.sum(-1, keepdim=True)
    y = sum(gates[..., e, None] * expert(f"experts.{e}", x) for e in range(info.experts))
    return y, gates, logits


def assert_gradient(got, wanted, name):
    """An expert with no token must get exact zeros."""
    error = np.linalg.norm(np.asarray(got) - wanted.numpy())
    assert error <= 1e-4 * np.linalg.norm(wanted.numpy()), name


@pytest.mark.parametrize(
    ("leading", "keywords"),
    [
        ((3, 11), {}),
        ((33,), {"precision": "reference", "hidden": 24}),
        ((33,), {"isa": moekit.instruction_sets()[0], "renormalize": True}),
        ((33,), {"hidden_layers": 0, "hidden": 19, "output": 131, "epsilon": 0.3}),
        ((33,), {"top_k": 4, "input": 5}),
        ((33,), {"top_k": 1, "hidden_layers": 5, "hidden": 48}),
        ((3,), {"experts": 17, "top_k": 3}),
        ((), {}),
        ((2500,), {"hidden": 32}),
    ],
    ids=str,
)
def test_values_and_gradients(leading, keywords):
    mlp = trained(**keywords)
    info, parameters = mlp.info, leaves(mlp)
    x = normal(*leading, info.input, seed=100)
    their_x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    wanted = dense(info, parameters, their_x)
    dy, dgates, dlogits = (normal(*each.shape, seed=101 + i) for i, each in enumerate(wanted))
    dlogits /= 100
    torch.autograd.backward(wanted, [torch.tensor(each).double() for each in (dy, dgates, dlogits)])
    for recompute in (False, True):
        tape = moekit.MlpTape(recompute=recompute)
        y, gates = mlp.forward(x, tape=tape)
        logits, ids, weights = tape.routing()
        for got, theirs in zip((y, gates, logits), wanted, strict=True):
            assert_close(got, theirs.detach())
        assert np.array_equal(mlp(x), y)
        assert np.array_equal(np.take_along_axis(gates, ids, -1), weights)
        assert np.array_equal(mlp.route(x), (ids, weights))
        assert_gradient(tape.backward(dy, dgates=dgates, dlogits=dlogits), their_x.grad, "x")
        for name, leaf in parameters.items():
            assert_gradient(mlp.gradients[name], leaf.grad, name)
        mlp.clear_gradients()


@pytest.mark.parametrize(
    "settings", [{}, {"lr": 0.02, "betas": (0.6, 0.8), "eps": 1e-3, "weight_decay": 0.3}], ids=str
)
def test_adamw(settings):
    mlp = trained(hidden=16)
    parameters, start = leaves(mlp, torch.float32), leaves(mlp, torch.float32)
    optimizer = torch.optim.AdamW(parameters.values(), **settings)
    for step in range(12):
        for index, (name, gradient) in enumerate(mlp.gradients.items()):
            if not name.startswith(f"experts.{step % 4}"):  # each has steps with no token
                gradient += normal(*gradient.shape, seed=step + index) * 10.0 ** -(index % 9)
            parameters[name].grad = torch.tensor(gradient)
        optimizer.step()
        mlp.step(**settings)
    for name, leaf in parameters.items():
        assert_close(mlp.parameters[name], leaf.detach(), 1e-6)
        moved = mlp.parameters[name] - start[name].detach().numpy()
        assert_close(moved.ravel(), (leaf - start[name]).detach().ravel(), 2e-5)


def test_training_with_the_losses_follows_torch():
    mlp, tape = trained(hidden=32), moekit.MlpTape()
    parameters = leaves(mlp)
    optimizer = torch.optim.AdamW(parameters.values(), lr=3e-3)
    x, target = normal(64, 96, seed=100), normal(64, 20, seed=101)
    for _ in range(10):
        y, gates, logits = dense(mlp.info, parameters, torch.tensor(x).double())
        balance = 4 * (gates > 0).double().mean(0) @ logits.softmax(-1).mean(0)
        z = logits.logsumexp(-1).square().mean()
        optimizer.zero_grad()
        (functional.mse_loss(y, torch.tensor(target).double()) + balance / 10 + z / 100).backward()
        optimizer.step()

        ours = mlp(x, tape=tape)
        our_logits, ids, _ = tape.routing()
        our_balance, dbalance = moekit.ops.balance_loss(our_logits, ids)
        our_z, dz = moekit.ops.z_loss(our_logits)
        tape.backward(2 * (ours - target) / target.size, dlogits=dbalance / 10 + dz / 100)
        mlp.step(3e-3)
        assert_close(ours, y.detach(), 1e-4)
        assert (our_balance, our_z) == pytest.approx((balance.item(), z.item()), 1e-5)


def test_a_seed_fixes_every_bit():
    """The documented rule, in NumPy."""
    mlp, drawn = moekit.Mlp(7, 3, hidden=5, seed=-3), 0
    for name, values in mlp.parameters.items():
        if ".norm." in name:
            assert (values == name.endswith("weight")).all()
            continue
        z = np.arange(drawn + 1, drawn + 1 + values.size, dtype=np.uint64) * 0x9E3779B97F4A7C15 - 3
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
        z = (z ^ z >> 27) * 0x94D049BB133111EB
        inputs = mlp.parameters[name.replace("bias", "weight")].shape[1]
        even = ((z ^ z >> 31) >> 40).astype(np.float32) / 2**23 - 1
        assert np.array_equal(values.ravel(), even * (1 / np.sqrt(np.float32(inputs))))
        drawn += values.size


def test_safetensors_reads_a_save_and_writes_one(tmp_path):
    mlp, x = trained(input=64, hidden=37, output=5), normal(9, 64)
    mlp.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config == mlp_models.CONFIG | {"format_version": 1}
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors.keys() == mlp_models.Model().tensors.keys()
    for name, values in mlp.parameters.items():
        assert np.array_equal(tensors[name], values)
    save_file(
        {name: each.double() for name, each in tensors.items()}, tmp_path / "wide.safetensors"
    )
    for path in (tmp_path, tmp_path / "wide.safetensors"):
        with moekit.Mlp.open(path) as again:
            assert again.info == mlp.info
            assert torch.equal(again(torch.tensor(x)), torch.tensor(mlp(x)))
    with pytest.raises(moekit.UnsupportedError, match=r"moekit\.Mlp\.open"):
        moekit.open(tmp_path)


def test_arrays_outlive_the_model():
    mlp = trained()
    weight = mlp.parameters["router.weight"]
    kept = weight.copy()
    mlp.close()
    gc.collect()
    assert np.array_equal(weight, kept)
    with pytest.raises(ValueError, match="closed"):
        mlp.parameters["router.weight"]


def test_refusals(path):
    mlp, tape = trained(), moekit.MlpTape()
    with pytest.raises(ValueError, match="no forward pass"):
        tape.backward(normal(2, 20))
    with pytest.raises(ValueError, match=r"x must have the shape \[2, 96\]"):
        mlp(normal(2, 20))
    mlp(normal(2, 96), tape=tape)
    with pytest.raises(ValueError, match=r"dy must have the shape \[2, 20\]"):
        tape.backward(normal(3, 20))
    with pytest.raises(ValueError, match="dgates must have the shape"):
        tape.backward(normal(2, 20), dgates=normal(2, 2))
    mlp.step()
    with pytest.raises(ValueError, match="a step has changed"):
        tape.backward(normal(2, 20))
    with pytest.raises(ValueError, match="learning_rate is -1"):
        mlp.step(-1)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(mlp)
    with pytest.raises(TypeError, match="no memory"):
        moekit.Mlp(4, 4, memory="1G")
    with pytest.raises(moekit.UnsupportedError, match="its model_type is 'deepseek_v3'"):
        moekit.Mlp.open(path)
