"""The command on saved MLP models, and the example that trains one."""

import re

import numpy as np
import pytest
from containers import Tensor
from installation import BUILD, output_of
from mlp_models import Model
from oracle import worst_error


def result(moekit, path, *options):
    done = moekit.run(path, *options, layer=0)
    assert done.returncode == 0, done.stderr
    return np.load(moekit.output)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"hidden_layers": 0, "output_size": 130},
        {"norm_topk_prob": True, "layer_norm_eps": 0.1},
        {"num_experts_per_tok": 4},
        {"num_experts": 1, "num_experts_per_tok": 1},
        {"num_experts": 33, "hidden_layers": 11, "hidden_size": 16},
        {"input_size": 1, "hidden_size": 1, "output_size": 1},
        {"dtype": "F16"},
        {"dtype": "BF16"},
        {"dtype": "F64"},
    ],
    ids=str,
)
def test_equals_the_dense_form(moekit, tmp_path, changes):
    model = Model(**changes)
    path, x = model.save(tmp_path / "model"), moekit.write_input(model.config["input_size"])
    ids, weights = tmp_path / "ids.npy", tmp_path / "weights.npy"
    for precision in ("reference", "f32", "bf16", "fast"):
        options = "--precision", precision, "--experts-out", ids, "--weights-out", weights
        assert worst_error(result(moekit, path, *options), model(x)) <= 2e-5
        gates = np.zeros((len(x), model.config["num_experts"]))
        np.put_along_axis(gates, np.load(ids), np.load(weights), 1)
        assert worst_error(gates, model.gates(x)) <= 2e-5


@pytest.mark.parametrize("leading", [(), (0,), (3, 700)])
def test_keeps_leading_dimensions(moekit, tmp_path, leading):
    model = Model(hidden_layers=0)
    path = model.save(tmp_path / "model") / "model.safetensors"
    x = np.random.default_rng(1).normal(size=(*leading, 64)).astype(np.float32)
    np.save(moekit.input, x)
    y = result(moekit, path, "--device", "cpu", "--quantize", "none")
    assert y.shape == (*leading, 5)
    if x.size:
        assert worst_error(y.reshape(-1, 5), model(x.reshape(-1, 64))) <= 2e-5


def test_optional_keys(moekit, tmp_path):
    model = Model()
    wanted = result(moekit, model.save(tmp_path / "model"))
    del model.config["norm_topk_prob"], model.config["layer_norm_eps"]
    model.config |= {"format_version": 1, "hidden_act": "gelu", "comment": "mine"}
    assert np.array_equal(result(moekit, model.save(tmp_path / "model")), wanted)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"format_version": 2, "input_size": None}, "format_version 2 is newer than version 1"),
        ({"format_version": "1"}, "key 'format_version' is \"1\""),
        ({"hidden_layers": None}, "key 'hidden_layers' is missing"),
        ({"hidden_layers": -1}, "key 'hidden_layers' is -1"),
        ({"hidden_layers": 1}, "'experts.0.linear.2.weight' has the shape [37, 37]"),
        ({"hidden_size": 38}, "[37, 64], but the sizes in config.json give it the shape [38, 64]"),
        ({"hidden_size": 2**20}, "the number of parameters"),
        ({"input_size": 2**40}, "key 'input_size'"),
        ({"num_experts": 3}, "'router.weight' has the shape [4, 64]"),
        ({"num_experts_per_tok": 5}, "key 'num_experts_per_tok' is 5"),
        ({"norm_topk_prob": "yes"}, "key 'norm_topk_prob'"),
        ({"layer_norm_eps": -1}, "key 'layer_norm_eps' is -1"),
        ({"hidden_act": "relu"}, "key 'hidden_act' is \"relu\""),
    ],
)
def test_refuses_a_config(moekit, tmp_path, changes, phrase):
    model = Model()
    model.config |= changes
    moekit.refuses(model.save(tmp_path / "model"), phrase, layer=0)


@pytest.mark.parametrize(
    ("name", "tensor", "phrase"),
    [
        ("experts.3.norm.2.bias", None, "is missing"),
        ("experts.0.norm.3.bias", Tensor("F32", np.zeros(5, np.float32)), "unexpected"),
        ("experts.4.linear.0.bias", Tensor("F32", np.zeros(37, np.float32)), "unexpected"),
        ("router.weight", Tensor("F32", np.zeros((64, 4), np.float32)), "[64, 4]"),
        ("router.bias", Tensor("F32", np.zeros((1, 1, 4), np.float32)), "3 dimensions"),
        ("router.bias", Tensor("I32", np.zeros(4, np.int32)), "dtype I32"),
    ],
)
def test_refuses_a_tensor(moekit, tmp_path, name, tensor, phrase):
    model = Model()
    model.tensors = {key: each for key, each in (model.tensors | {name: tensor}).items() if each}
    moekit.refuses(model.save(tmp_path / "model"), name, phrase, layer=0)


def test_refuses_what_does_not_fit(moekit, tmp_path):
    path = Model().save(tmp_path / "model")
    moekit.refuses(path, "only layer 0", layer=1)
    for options in ("--device opencl", "--memory 1G", "--residual", "--quantize int8"):
        done = moekit.run(path, *options.split(), layer=0)
        assert done.returncode == 2
        assert f"an MLP model, which takes no {options.split()[0]}" in done.stderr
    assert "is an MLP model" in moekit("bench", path).stderr
    moekit.write_input(63)
    moekit.refuses(path, "width of 63, but the model's input_size is 64", layer=0)
    weights = path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    moekit.refuses(path, "model.safetensors", "router.weight", layer=0)


def test_inspect(moekit, tmp_path):
    model = Model("BF16")
    path = model.save(tmp_path / "model")
    sizes = {name: values.size for name, values in model.values.items()}
    unused = sum(size for name, size in sizes.items() if re.match(r"experts\.[01]", name))
    facts = moekit.inspect(path)
    assert facts["parameters"] == facts["bytes"] / 2 == sum(sizes.values())
    assert facts["parameters_per_token"] == facts["parameters"] - unused
    assert (facts["input"], facts["hidden"], facts["output"]) == (64, 37, 5)
    assert "2 of 4 by softmax" in moekit("inspect", path).stdout


def test_digits(moekit, tmp_path):
    """The accuracy is counted here, from the data and the saved model."""
    output_of(BUILD / "examples/digits", BUILD / "digits.csv", tmp_path / "digits")
    held_out = np.loadtxt(BUILD / "digits.csv", delimiter=",")[4::5]
    np.save(moekit.input, held_out[:, :64] / 16)
    y = result(moekit, tmp_path / "digits")
    assert np.mean(y.argmax(1) == held_out[:, 64]) >= 0.95
    assert moekit.output.read_bytes() == (tmp_path / "digits/y.npy").read_bytes()
    assert np.array_equal(np.load(moekit.input), np.load(tmp_path / "digits/x.npy"))
