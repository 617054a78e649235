"""`--residual` in both containers."""

import numpy as np
import pytest
from conftest import PRECISIONS, TOKENS
from oracle import worst_error
from residual_models import CASES, HIDDEN, STREAMS, WIDTH, add_tensors, make_model, sinkhorn_shapes


def in_transformers_5(name):
    return name.replace("hc_ffn_", "ffn_hc.").replace("ffn_norm", "post_attention_layernorm")


@pytest.mark.parametrize(
    ("family", "rename"), [*((name, str) for name in CASES), ("deepseek_v4", in_transformers_5)]
)
def test_streams_are_read_and_written(moekit, tmp_path, family, rename):
    model, (rule, shapes) = make_model(family), CASES[family]
    shapes = {rename(name): shape for name, shape in shapes.items()}
    norm, *others = add_tensors(model, shapes)
    norm = norm + (family == "qwen4_exp")
    path = model.save(tmp_path / "model")
    x = moekit.write_input(WIDTH).astype(np.float64).reshape(TOKENS, STREAMS, HIDDEN)
    wanted = [
        rule(lambda row, t=t: model.layer.token(row, t), x[t], norm, *others).ravel()
        for t in range(TOKENS)
    ]
    for precision in PRECISIONS:
        done = moekit.run(path, "--residual", "--precision", precision)
        assert done.returncode == 0, done.stderr
        assert worst_error(np.load(moekit.output), wanted) <= 2e-5


@pytest.mark.parametrize(
    ("family", "shapes", "width", "phrase"),
    [
        ("mixtral", {}, WIDTH, "no residual streams"),
        ("qwen4_exp", {}, WIDTH, "input_mix_weight_down"),
        ("deepseek_v4", sinkhorn_shapes(""), HIDDEN, "streams times hidden size is 192"),
        ("deepseek_v4", sinkhorn_shapes("") | {"hc_ffn_base": (5,)}, WIDTH, "hc_ffn_base"),
        ("deepseek_v41", sinkhorn_shapes(""), WIDTH, "sublayer before"),
    ],
)
def test_refusals(moekit, tmp_path, family, shapes, width, phrase):
    model = make_model(family)
    add_tensors(model, shapes)
    moekit.write_input(width)
    moekit.refuses(model.save(tmp_path / "model"), phrase, options=["--residual"])
