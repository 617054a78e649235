"""An adapter beside the weights stops the layers that it changes, and only those."""

import json

import numpy as np
import pytest
from containers import Tensor, write_safetensors
from hf_models import FAMILIES, QWEN3, Model


def add_adapter(folder, *modules, **config):
    """Without modules, its weights are a pickle."""
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    names = [f"base_model.model.{module}.weight" for module in modules]
    if names:
        tensors = dict.fromkeys(names, Tensor("F32", np.ones((2, 2), np.float32)))
        write_safetensors(folder / "adapter_model.safetensors", tensors)
    else:
        (folder / "adapter_model.bin").write_bytes(b"PK\3\4")
    return folder


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("qwen3_moe", "model.layers.1.mlp.experts.base_layer.lora_A"),
        ("qwen3_moe", "model.layers.1.mlp.gate"),
        ("mixtral", "model.layers.1.mlp.experts.lora_B"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w1.lora_A"),
        ("granitemoeshared", "model.layers.1.shared_mlp.input_linear.lora_A"),
        ("kimi_k2", "model.language_model.layers.1.mlp.shared_experts.up_proj.lora_A"),
        ("nemotron_h", "model.layers.1.mixer.experts.lora_A"),
    ],
)
def test_on_the_layer(moekit, tmp_path, name, module):
    folder = add_adapter(Model(FAMILIES[name]).save(tmp_path), module)
    for path in (folder, folder / "model.safetensors"):
        moekit.refuses(path, "adapter", module)


@pytest.mark.parametrize("shards", [1, 2])
def test_elsewhere(moekit, tmp_path, shards):
    model = Model(QWEN3)
    places = ["layers.1.self_attn.q_proj", "layers.0.mlp.gate", "layers.11.mlp.gate"]
    modules = [f"model.{place}.lora_A" for place in [*places, "visual.layers.1.mlp.fc1"]]
    moekit.check(add_adapter(model.save(tmp_path, shards, index=False), *modules), model.layer)


def test_weights_without_their_config_are_no_adapter(moekit, tmp_path):
    model = Model(QWEN3)
    folder = add_adapter(model.save(tmp_path), "model.layers.1.mlp.gate")
    (folder / "adapter_config.json").unlink()
    moekit.check(folder, model.layer)


def test_a_pickle_on_attention(moekit, tmp_path):
    model = Model(QWEN3)
    config = {"target_modules": ["q_proj", "self_attn.v_proj"], "modules_to_save": ["lm_head"]}
    moekit.check(add_adapter(model.save(tmp_path), target_parameters=None, **config), model.layer)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("target_modules", ["q_proj", "up_proj"]),
        ("target_modules", "all-linear"),
        ("target_modules", None),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("modules_to_save", ["gate"]),
        ("layer_replication", [[0, 1], [0, 2]]),
    ],
)
def test_a_pickle_that_may_reach_the_layer(moekit, tmp_path, key, value):
    config = {"target_modules": ["q_proj"]} | {key: value}
    moekit.refuses(add_adapter(Model(QWEN3).save(tmp_path), **config), "adapter", key)


def test_an_adapter_alone(moekit, tmp_path):
    moekit.refuses(add_adapter(tmp_path, "model.layers.1.mlp.gate"), "adapter", "merged")
