"""A key that changes a layer's result is applied or refused, never passed over."""

import gguf_models
import pytest
from hf_layouts import method
from hf_models import FAMILIES, QWEN3, V3, Model


def overridden(recipe, entry="1", **keys):
    """A model that computes `recipe`, with `keys` as the global values that its layer overrides."""
    model = Model(recipe)
    own = {key: model.config.get(key) for key in keys}
    model.config |= keys | {"per_layer_config": {"0": {"num_experts_per_tok": 7}, entry: own}}
    return model


@pytest.mark.parametrize("entry", ["1", "01"])
@pytest.mark.parametrize("name", ["qwen3_moe", "kimi_k2"])
def test_top_k_of_one_layer(moekit, tmp_path, name, entry):
    model = overridden(FAMILIES[name], entry, num_experts_per_tok=1)
    moekit.check(model.save(tmp_path), model.layer)


@pytest.mark.parametrize(
    "keys",
    [
        {"n_group": 2, "topk_group": 1},
        {"routed_scaling_factor": 9.0},
        {"norm_topk_prob": False},
        {"moe_intermediate_size": 32, "n_routed_experts": 16},
        {"first_k_dense_replace": 2},
    ],
    ids=str,
)
def test_any_key_of_one_layer(moekit, tmp_path, keys):
    model = overridden(V3.but({"routed_scaling_factor": 2.5, "norm_topk_prob": True}), **keys)
    moekit.check(model.save(tmp_path), model.layer)


@pytest.mark.parametrize(
    "changes",
    [
        {"per_layer_config": {"0": {"num_experts_per_tok": 7, "skip": ["mlp"]}}},
        {"per_layer_config": {"1": {"skip": ["attention"], "sliding_window": 4}}},
        {"per_layer_config": {"1": {"num_experts": 8}}, "num_local_experts": 4},
        {"per_layer_config": {}},
        method("fp8", rotation=None, transform_config={}, adapter=None),
    ],
    ids=str,
)
def test_keys_that_leave_the_layer_as_it_is(moekit, tmp_path, changes):
    model = Model(QWEN3.but(changes))
    moekit.check(model.save(tmp_path), model.layer)


@pytest.mark.parametrize(
    ("entries", "phrase"),
    [
        ({"1": {"skip": ["mlp"]}}, "skips 'mlp'"),
        ({"1": method("fp8")}, "quantization_config"),
        ({"1": {}, "01": {}}, "two entries"),
        ({"1": 4}, "not an object"),
        ({"2": {}}, "0 to 1"),
        ({"-1": {}}, "'-1'"),
        ({"0-1": {}}, "'0-1'"),
        ([{}, {}], "an object"),
    ],
)
def test_overrides_that_cannot_be_applied(moekit, tmp_path, entries, phrase):
    model = Model(QWEN3.but({"per_layer_config": entries}))
    moekit.refuses(model.save(tmp_path), "per_layer_config", phrase)


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next", "nemotron_h", "deepseek_v41"])
@pytest.mark.parametrize(
    "changes",
    [{"norm_topk_prob": None}, {"per_layer_config": {"1": {"norm_topk_prob": None}}}],
    ids=["global", "by layer"],
)
def test_null_does_not_renormalise(moekit, tmp_path, name, changes):
    model = Model(FAMILIES[name].but(changes, {"renormalize": False}))
    moekit.check(model.save(tmp_path), model.layer)


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("rotation", "hadamard", "rotated"),
        ("rotation_config", {"block_size": 32}, "rotated"),
        ("adapter", {"name": "lora", "rank": 32}, "corrects"),
    ],
)
def test_transformed_weights(moekit, tmp_path, key, value, phrase):
    moekit.refuses(Model(QWEN3.but(method("gptq", **{key: value}))).save(tmp_path), key, phrase)


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [("prism.hadamard.transform", "sylvester", "rotated"), ("general.type", "adapter", "merge")],
)
def test_gguf_whose_tensors_mean_something_else(moekit, tmp_path, key, value, phrase):
    model = gguf_models.Model(gguf_models.QWEN3)
    moekit.refuses(model.save(tmp_path, lambda writer: writer.add_string(key, value)), key, phrase)
