"""The names that tensors get when a model is converted or saved again."""

import pytest
from hf_models import FAMILIES, FUSED, MIXTRAL, MLX, NEMOTRON, PROJ, QWEN3, V4, V41, Model

NEW_V4 = {
    "prefix": "model.layers.",
    "block": "mlp.",
    "correction_bias": "gate.e_score_correction_bias",
    "shared": "mlp.shared_experts.",
    "shared_names": PROJ,
}
RENAMED = {
    "mixtral": MIXTRAL.but(block="mlp.", **FUSED),
    "mixtral-one-by-one": MIXTRAL.but(block="mlp.", names=PROJ),
    "minimax_m2": FAMILIES["minimax_m2"].but(block="mlp.", **FUSED),
    "granite": FAMILIES["granitemoeshared"].but(router="router", experts="experts.", **FUSED),
    "deepseek_v4": V4.but(**NEW_V4, **FUSED),
    "deepseek_v4-hash": FAMILIES["deepseek_v4-hash"].but(**NEW_V4, **FUSED),
    "deepseek_v4-old-block": V4.but(
        correction_bias=NEW_V4["correction_bias"], shared_names=PROJ, **MLX
    ),
    "deepseek_v41-mlx": V41.but(**NEW_V4, **MLX).but(experts="experts.switch_mlp."),
    "nemotron_h": NEMOTRON.but(prefix="model.layers.", stacked=True, bare=True),
    "nemotron_h-mlx": NEMOTRON.but(**MLX).but(names=(None, "fc1", "fc2")),
}


@pytest.mark.parametrize("name", RENAMED)
def test_renamed_block(moekit, tmp_path, name):
    model = Model(RENAMED[name])
    moekit.check(model.save(tmp_path), model.layer)


@pytest.mark.parametrize(
    "prefix",
    [
        "_orig_mod.model.",
        "module.model.",
        "base_model.model.model.",
        "language_model.",
        "model.language_model.language_model.language_model.",
    ],
)
def test_wrapped_model(moekit, tmp_path, prefix):
    model = Model(QWEN3.but(prefix=f"{prefix}layers."))
    for other in ("a.layers.", "model.mtp.layers.", "model.visual.layers."):
        model.tensors = Model(QWEN3.but(prefix=other, hidden=8)).tensors | model.tensors
    moekit.check(model.save(tmp_path), model.layer)


def test_a_block_under_both_names(moekit, tmp_path):
    model = Model(MIXTRAL)
    model.tensors |= Model(RENAMED["mixtral"]).tensors
    moekit.refuses(model.save(tmp_path), "unexpected", "layers.1.mlp.")


def test_a_correction_bias_under_both_names(moekit, tmp_path):
    model = Model(V4)
    model.tensors[model.block + NEW_V4["correction_bias"]] = model.tensors[
        model.block + "gate.bias"
    ]
    moekit.refuses(model.save(tmp_path), "unexpected", "e_score_correction_bias")
