"""A damaged or unknown safetensors checkpoint gets a message that names the cause."""

import json

import numpy as np
import pytest
from containers import Tensor, safetensors_bytes, safetensors_parts, write_safetensors
from hf_layouts import method, scheme
from hf_models import FAMILIES, QUANTIZED, QWEN3, Model

RECIPES = FAMILIES | QUANTIZED
UP = "experts.2.up_proj"


@pytest.mark.parametrize(
    ("name", "changes", "phrases"),
    [
        ("qwen3_moe", {"model_type": "heron_moe"}, ["heron_moe"]),
        ("qwen3_moe", {"model_type": None}, ["model_type", "missing"]),
        ("qwen3_moe", {"hidden_size": None}, ["hidden_size", "missing"]),
        ("qwen3_moe", {"hidden_size": "64"}, ["hidden_size", "whole number"]),
        ("qwen3_moe", {"hidden_size": 64.5}, ["hidden_size", "64.5"]),
        ("qwen3_moe", {"hidden_size": float("nan")}, ["hidden_size"]),
        ("qwen3_moe", {"hidden_size": 32}, ["gate.weight", "[8, 64]", "[8, 32]"]),
        ("qwen3_moe", {"moe_intermediate_size": 48}, ["gate_proj.weight", "shape"]),
        ("qwen3_moe", {"num_experts": 7}, ["gate.weight", "shape"]),
        ("qwen3_moe", {"num_experts_per_tok": 9}, ["num_experts_per_tok", "only 8"]),
        ("qwen3_moe", {"num_experts_per_tok": 0}, ["num_experts_per_tok"]),
        ("qwen3_moe", {"norm_topk_prob": "false"}, ["norm_topk_prob", "true or false"]),
        ("qwen3_moe", {"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ("qwen3_moe", {"scoring_func": "sigmoid"}, ["scoring_func", "sigmoid"]),
        ("qwen3_moe", {"decoder_sparse_step": 0}, ["decoder_sparse_step"]),
        ("qwen3_moe", {"mlp_only_layers": [1]}, ["layer 1", "dense"]),
        ("qwen3_moe", {"mlp_only_layers": [0, 1]}, ["not an MoE model"]),
        ("qwen3_moe", {"num_hidden_layers": 1}, ["out of range", "0 to 0"]),
        ("deepseek_v2", {"topk_method": "sampled"}, ["topk_method", "sampled"]),
        ("deepseek_v3", {"n_group": 3}, ["n_group", "divide"]),
        ("deepseek_v3", {"topk_group": 1}, ["topk_group", "3 experts per token"]),
        ("deepseek_v3", {"topk_group": 5}, ["topk_group"]),
        ("deepseek_v3", {"routed_scaling_factor": float("inf")}, ["routed_scaling_factor"]),
        ("deepseek_v3", {"n_shared_experts": 0}, ["unexpected", "shared_experts"]),
        ("deepseek_v4", {"scoring_func": "tanh"}, ["scoring_func", "tanh"]),
        ("deepseek_v41", {"gate_temp": 0}, ["gate_temp"]),
        ("glm_moe_dsa", {"mlp_layer_types": ["sparse"]}, ["mlp_layer_types", "layer 1"]),
        ("gpt_oss", {"swiglu_alpha": -1.0}, ["swiglu_alpha"]),
        ("granitemoeshared", {"shared_intermediate_size": None}, ["unexpected", "shared_mlp"]),
        ("nemotron_h", {"moe_latent_size": 16}, ["moe_latent_size"]),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, ["mlp_hidden_act"]),
        ("qwen3_moe", method("lattice3"), ["quant_method", "lattice3"]),
        ("qwen3_moe", method("modelopt", quant_algo="W4A8_AWQ"), ["W4A8_AWQ"]),
        ("qwen3_moe", scheme("marlin-24"), ["marlin-24"]),
        ("qwen3_moe", {"quantization": {"mode": "mxfp6"}}, ["mxfp6"]),
        ("qwen3_moe", {"quantization": {"lm_head": {"mode": "mxfp6"}}}, ["mxfp6"]),
        ("int4", method("compressed-tensors", transform_config={"a": 1}), ["transform_config"]),
        ("int4", scheme("pack-quantized", group_size=16), ["weight_scale", "shape"]),
        ("int4", scheme("pack-quantized", num_bits=2), ["num_bits"]),
        ("gptq", method("gptq", bits=8), ["bits", "8"]),
        ("gptq", method("gptq", checkpoint_format="marlin"), ["marlin"]),
        ("gptq", {"quantization_config": None}, ["qweight", "quant_method"]),
        ("gptq", method("awq"), ["qweight", "shape"]),
        ("awq", method("awq", version="gemv"), ["gemv"]),
        ("fp8-block", method("fp8", weight_block_size=[16, 16]), ["weight_scale_inv", "shape"]),
        ("fp8-block", method("fp8", weight_block_size=[128]), ["weight_block_size"]),
        ("colibri-int8", {"model_type": "glm4_moe"}, ["Colibri", "glm_moe_dsa"]),
        ("colibri-int8", {"moe_intermediate_size": 95}, ["Colibri", "gate_proj.weight"]),
    ],
)
def test_config(moekit, tmp_path, name, changes, phrases):
    moekit.refuses(Model(RECIPES[name].but(changes)).save(tmp_path), *phrases)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3_moe", f"{UP}.weight"),
        ("qwen3_moe", "gate.weight"),
        ("qwen3_next", "shared_expert_gate.weight"),
        ("deepseek_v3", "gate.e_score_correction_bias"),
        ("deepseek_v3", "shared_experts.down_proj.weight"),
        ("deepseek_v4-hash", "gate.tid2eid"),
        ("gpt_oss", "router.bias"),
        ("gpt_oss", "experts.down_proj_bias"),
        ("fp8-block", f"{UP}.weight_scale_inv"),
        ("nvfp4-modelopt", f"{UP}.weight_scale_2"),
        ("nvfp4-compressed", f"{UP}.weight_global_scale"),
        ("int4-zero-point", f"{UP}.weight_zero_point"),
        ("int4-act-order", f"{UP}.weight_g_idx"),
        ("gptq-act-order", f"{UP}.g_idx"),
        ("fp8-fused", "experts.down_proj_scale_inv"),
        ("awq", f"{UP}.qzeros"),
        ("mlx-4", "switch_mlp.up_proj.biases"),
    ],
)
def test_missing_tensor(moekit, tmp_path, name, tensor):
    model = Model(RECIPES[name])
    del model.tensors[model.block + tensor]
    moekit.refuses(model.save(tmp_path), tensor, "missing")


@pytest.mark.parametrize(
    ("name", "tensor", "dtype", "data", "phrase"),
    [
        ("qwen3_moe", f"{UP}.weight", "F64", np.zeros((96, 64)), "F64"),
        ("qwen3_moe", f"{UP}.weight", "F6_E2M3", np.zeros((96, 64), np.uint8), "F6_E2M3"),
        ("qwen3_moe", f"{UP}.weight", "F16", np.zeros((64, 96), np.float16), "shape"),
        ("qwen3_moe", f"{UP}.weight", "F16", np.zeros((0, 64), np.float16), "shape"),
        ("qwen3_moe", f"{UP}.weight_scale", "F32", np.ones(1, np.float32), "unexpected"),
        ("qwen3_moe", "experts.8.up_proj.weight", "F32", np.ones(1, np.float32), "unexpected"),
        ("nvfp4-modelopt", f"{UP}.pre_quant_scale", "F32", np.ones(64, np.float32), "unexpected"),
        ("fp8-block", f"{UP}.weight_scale_inv", "I32", np.ones((2, 2), np.int32), "I32"),
        ("deepseek_v4-hash", "gate.tid2eid", "I64", np.zeros((16, 3), np.int64), "shape"),
        ("mlx-4", "switch_mlp.up_proj.weight", "U32", np.zeros((8, 96, 14), np.uint32), "bits"),
    ],
)
def test_wrong_tensor(moekit, tmp_path, name, tensor, dtype, data, phrase):
    model = Model(RECIPES[name])
    model.tensors[model.block + tensor] = Tensor(dtype, data)
    moekit.refuses(model.save(tmp_path), tensor, phrase)


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("gptq", f"{UP}.g_idx", 2),
        ("gptq", f"{UP}.g_idx", -1),
        ("deepseek_v4-hash", "gate.tid2eid", 8),
    ],
)
def test_index_outside_its_range(moekit, tmp_path, name, tensor, value):
    model = Model(RECIPES[name])
    model.tensors[model.block + tensor].data[5] = value
    moekit.refuses(model.save(tmp_path), f" {value}")


@pytest.mark.parametrize(
    ("weight_bytes", "scales", "stamp", "phrase"),
    [
        (96 * 64, 1, None, "FP8"),
        (96 * 24, 96, None, "int3"),
        (96 * 98, 1, None, "lattice"),
        (96 * 32, 96, "int4-rans256-g0", "int4-rans256-g0"),
        (96 * 64, 96, "fp8-e4m3-b128", "fp8-e4m3-b128"),
    ],
)
def test_other_colibri_formats(moekit, tmp_path, weight_bytes, scales, stamp, phrase):
    model = Model(QUANTIZED["colibri-int8"])
    name = f"{model.block}{UP}.weight"
    model.tensors[name] = Tensor("U8", np.zeros(weight_bytes, np.uint8))
    model.tensors[name + ".qs"] = Tensor("F32", np.ones(scales, np.float32))
    metadata = {"colibri.fmt": json.dumps({name: stamp})} if stamp else None
    moekit.refuses(model.save(tmp_path, metadata=metadata), name, phrase)


@pytest.mark.parametrize(
    ("entry", "phrases"),
    [
        ({"dtype": "U8", "shape": [4], "data_offsets": [2, 6]}, ["overlap"]),
        ({"dtype": "U8", "shape": [4], "data_offsets": [2**40, 2**40 + 4]}, ["truncated"]),
        ({"dtype": "U8", "shape": [4], "data_offsets": [2**63 - 5, 2**63 - 1]}, ["truncated"]),
        ({"dtype": "U8", "shape": [4], "data_offsets": [6, 2]}, ["data_offsets"]),
        ({"dtype": "U8", "shape": [4], "data_offsets": [-4, 0]}, ["data_offsets"]),
        ({"dtype": "U8", "shape": [0], "data_offsets": [0]}, ["data_offsets"]),
        ({"dtype": "F32", "shape": [4], "data_offsets": [0, 4]}, ["need 16 bytes"]),
        ({"dtype": "U8", "shape": [2**32, 2**32], "data_offsets": [0, 0]}, ["overflows"]),
        ({"dtype": "U8", "shape": [-1], "data_offsets": [0, 0]}, ["shape"]),
        ({"shape": [0], "data_offsets": [0, 0]}, ["dtype"]),
        (None, ["shape"]),
    ],
)
def test_header_entry(moekit, tmp_path, entry, phrases):
    model = Model(QWEN3)
    header, data = safetensors_parts(model.tensors)
    file = model.save(tmp_path) / "model.safetensors"
    file.write_bytes(safetensors_bytes(header | {"intruder": entry}, data))
    moekit.refuses(tmp_path, "intruder", *phrases)


@pytest.mark.parametrize("kept", [0, 5, 8, 100, 50_000, -1])
def test_unfinished_download(moekit, tmp_path, kept):
    file = Model(QWEN3).save(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    moekit.refuses(tmp_path, "model.safetensors", "download")


def test_download_that_resumed_too_early(moekit, tmp_path):
    file = Model(QWEN3).save(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:50_000] + file.read_bytes()[49_000:])
    moekit.refuses(tmp_path, "model.safetensors", "1000 bytes follow")


@pytest.mark.parametrize(
    "file", ["model.safetensors", "config.json", "model.safetensors.index.json"]
)
@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "LFS"),
        (b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML"),
        (b"PK\3\4" + bytes(range(60)), "zip"),
        (bytes(4096), "download"),
    ],
    ids=["pointer", "page", "archive", "zeros"],
)
def test_something_else_under_the_name(moekit, tmp_path, file, content, phrase):
    (Model(QWEN3).save(tmp_path) / file).write_bytes(content)
    moekit.refuses(tmp_path, file, phrase)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (b'{\n  "a": 1\n  "b": 2\n}', "line 3"),
        (b'{"model_type": "qwen3_moe"', "truncated"),
        (b"{} {}", "more text"),
        (b"[]", "not a JSON object"),
        ("{}".encode("utf-16"), "UTF-16"),
    ],
)
def test_config_that_is_not_json(moekit, tmp_path, text, phrase):
    (Model(QWEN3).save(tmp_path) / "config.json").write_bytes(text)
    moekit.refuses(tmp_path, "config.json", phrase)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("number", [1, 2, 3])
def test_missing_shard(moekit, tmp_path, index, number):
    name = f"model-0000{number}-of-00003.safetensors"
    (Model(QWEN3).save(tmp_path, shards=3, index=index) / name).unlink()
    moekit.refuses(tmp_path, name)


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", "a/../../b", ""])
def test_index_that_leaves_its_folder(moekit, tmp_path, name):
    folder = Model(QWEN3).save(Model(QWEN3).save(tmp_path) / "inner")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    moekit.refuses(folder, "weight_map", "inside")


def test_tensor_in_two_shards(moekit, tmp_path):
    model = Model(QWEN3)
    write_safetensors(model.save(tmp_path, 2, index=False) / "other.safetensors", model.tensors)
    moekit.refuses(tmp_path, "duplicate", "other.safetensors", "-of-00002")


@pytest.mark.parametrize(
    ("name", "phrase"),
    [("pytorch_model.bin", "pickle"), ("a.gguf", "a.gguf"), ("README", "no safetensors")],
)
def test_folder_without_safetensors(moekit, tmp_path, name, phrase):
    (Model(QWEN3).save(tmp_path) / "model.safetensors").rename(tmp_path / name)
    moekit.refuses(tmp_path, phrase)


def test_missing_config(moekit, tmp_path):
    (Model(QWEN3).save(tmp_path) / "config.json").unlink()
    moekit.refuses(tmp_path, "config.json", "No such file")


def test_missing_path(moekit, tmp_path):
    moekit.refuses(tmp_path / "nowhere", "nowhere", "No such file")
