"""What `moekit inspect` reports of a checkpoint agrees with what was written."""

import gguf_models
import hf_models
import pytest


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "nemotron_h", "qwen3_5_moe"])
def test_safetensors_rule(moekit, tmp_path, name):
    recipe = hf_models.FAMILIES[name].but({"num_hidden_layers": 1, "first_k_dense_replace": 0})
    model = hf_models.Model(recipe.but({"hybrid_override_pattern": "E"}))
    model.tensors = {key.replace("layers.1.", "layers.0."): t for key, t in model.tensors.items()}
    report = moekit.inspect(model.save(tmp_path))
    assert (report["family"], report["container"]) == (name, "safetensors")
    matrices = [tensor for key, tensor in model.tensors.items() if "correction_bias" not in key]
    assert report["bytes"] == sum(tensor.data.nbytes for tensor in matrices)
    (layer,) = report["moe_layers"]
    assert (layer["hidden"], layer["routed"]["intermediate_size"]) == (
        recipe.hidden,
        recipe.intermediate_size,
    )
    assert layer["routed"]["width"] == layer["routed"]["intermediate_size"]
    group_score = (
        {1: "best", 2: "best-two"}[recipe.rule.group_best] if recipe.rule.groups > 1 else None
    )
    assert layer["routing"]["group_score"] == layer["routing"]["group_rank"] == group_score
    assert (layer["experts"], layer["experts_per_token"]) == (8, recipe.rule.top_k)
    assert layer["routing"]["scale"] == recipe.rule.scale


def test_gguf_formats_and_bytes(moekit, tmp_path):
    model = gguf_models.Model(gguf_models.WEIGHT_TYPES["mixed"])
    del model.tensors["blk.1.ffn_norm.weight"]
    report = moekit.inspect(model.save(tmp_path))
    assert (report["family"], report["container"]) == ("qwen3next", "gguf")
    assert report["bytes"] == sum(data.nbytes for data, _ in model.tensors.values())
    (layer,) = report["moe_layers"]
    assert (report["layer_count"], layer["layer"]) == (2, 1)
    assert tuple(layer["routed"][part] for part in ("gate", "up", "down")) == model.recipe.types
    assert layer["shared"]["gated"]
