"""A damaged or unknown GGUF file gets a message that names the cause."""

import struct

import gguf
import numpy as np
import pytest
from containers import gguf_header, gguf_key, gguf_tensor
from gguf_models import ARCHITECTURES, GATED, QWEN3, Model

DATA = bytes(256)
BROKEN_HEADERS = {
    "version 1": gguf_header(version=1),
    "version 4": gguf_header(version=4),
    "big-endian": gguf_header(version=3 << 24),
    "general.architecture": gguf_header(),
    "duplicate key 'a'": gguf_header([gguf_key("a", 1)] * 2),
    "empty": gguf_header([gguf_key("", 1)]),
    "value type 13": gguf_header([gguf_key("a", struct.pack("<I", 13))]),
    "array of arrays": gguf_header([gguf_key("a", struct.pack("<IIQ", 9, 9, 1))]),
    "past the end": gguf_header([gguf_key("a", struct.pack("<IIQ", 9, 8, 2**61))]),
    "truncated": gguf_header([gguf_key("a", struct.pack("<IQ", 8, 2**64 - 1))]),
    "general.alignment is 24": gguf_header([gguf_key("general.alignment", 24)]),
    "general.alignment is 0": gguf_header([gguf_key("general.alignment", 0)]),
    "duplicate tensor 't'": gguf_header([], [gguf_tensor("t", [8]), gguf_tensor("t", [8], 0, 32)]),
    "'t' and 'u' overlap": gguf_header([], [gguf_tensor("t", [9]), gguf_tensor("u", [8], 0, 32)]),
    "breaks the alignment": gguf_header([], [gguf_tensor("t", [8], 0, 4)]),
    "overflows": gguf_header([], [gguf_tensor("t", [2**32, 2**32])]),
    "offset 18446744073709551584": gguf_header([], [gguf_tensor("t", [8], 0, 2**64 - 32)]),
    "whole number of Q4_K blocks": gguf_header([], [gguf_tensor("t", [32], 12)]),
}


@pytest.mark.parametrize("phrase", BROKEN_HEADERS)
def test_header(moekit, tmp_path, phrase):
    path = tmp_path / "model.gguf"
    path.write_bytes(BROKEN_HEADERS[phrase] + DATA)
    moekit.refuses(path, "model.gguf", phrase)


@pytest.mark.parametrize("kept", [0, 3, 10, 100, 400, 5000, -1])
def test_unfinished_download(moekit, tmp_path, kept):
    path = Model(QWEN3).save(tmp_path)
    path.write_bytes(path.read_bytes()[:kept])
    moekit.refuses(path, "model.gguf", "download")


@pytest.mark.parametrize(
    ("name", "keys", "phrases"),
    [
        ("qwen3moe", {"expert_used_count": 9}, ["expert_used_count", "per token"]),
        ("qwen3moe", {"expert_used_count": [2]}, ["expert_used_count", "each layer"]),
        ("qwen3moe", {"expert_count": -1}, ["expert_count", "-1"]),
        ("qwen3moe", {"expert_count": 4}, ["ffn_gate_inp.weight", "[64, 8]", "[64, 4]"]),
        ("qwen3moe", {"embedding_length": "wide"}, ["embedding_length", "wide"]),
        ("qwen3moe", {"block_count": 1}, ["not an MoE model"]),
        ("deepseek2-v3", {"expert_gating_func": 5}, ["expert_gating_func"]),
        ("deepseek2-v3", {"expert_group_count": 3}, ["expert_group_count"]),
        ("deepseek2-v3", {"expert_weights_scale": float("nan")}, ["expert_weights_scale"]),
        ("nemotron_h_moe", {"moe_latent_size": 16}, ["moe_latent_size"]),
    ],
)
def test_keys(moekit, tmp_path, name, keys, phrases):
    moekit.refuses(Model(ARCHITECTURES[name].but(keys)).save(tmp_path), *phrases)


def test_unknown_architecture(moekit, tmp_path):
    moekit.refuses(Model(QWEN3.but(architecture="heron")).save(tmp_path), "heron")


@pytest.mark.parametrize(("layer", "phrase"), [(0, "dense"), (2, "0 to 1")])
def test_layer_without_experts(moekit, tmp_path, layer, phrase):
    moekit.refuses(Model(ARCHITECTURES["glm4moe"]).save(tmp_path), phrase, layer=layer)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3moe", "ffn_gate_inp.weight"),
        ("qwen3moe", "ffn_up_exps.weight"),
        ("qwen3moe", "ffn_down_exps.weight"),
        ("qwen3next", "ffn_gate_inp_shexp.weight"),
        ("glm4moe", "exp_probs_b.bias"),
        ("glm4moe", "ffn_down_shexp.weight"),
        ("gpt-oss", "ffn_up_exps.bias"),
        ("gpt-oss", "ffn_gate_inp.bias"),
        ("deepseek4-hash", "ffn_gate_tid2eid.weight"),
    ],
)
def test_missing_tensor(moekit, tmp_path, name, tensor):
    model = Model(ARCHITECTURES[name])
    del model.tensors[f"blk.1.{tensor}"]
    moekit.refuses(model.save(tmp_path), tensor, "missing")


@pytest.mark.parametrize(
    ("tensor", "data", "kind", "phrase"),
    [
        ("ffn_up_exps.weight", np.zeros((8, 32, 292), np.uint8), "Q8_K", "Q8_K"),
        ("ffn_up_exps.weight", np.zeros((8, 32, 64), np.int32), "I32", "I32"),
        ("ffn_up_exps.weight", np.zeros((7, 32, 64), np.float32), "F32", "shape"),
        ("ffn_up_shexp.weight", np.zeros((32, 64), np.float32), "F32", "unexpected"),
        ("exp_probs_b.bias", np.zeros(8, np.float32), "F32", "unexpected"),
    ],
)
def test_wrong_tensor(moekit, tmp_path, tensor, data, kind, phrase):
    model = Model(QWEN3)
    model.add(tensor, data, gguf.GGMLQuantizationType[kind])
    moekit.refuses(model.save(tmp_path), tensor, phrase)


@pytest.fixture
def parts(tmp_path):
    Model(GATED).save(tmp_path, split_max_tensors=3)
    return sorted(tmp_path.glob("*.gguf"))


def test_missing_part(moekit, parts):
    parts[1].unlink()
    moekit.refuses(parts[2], parts[1].name)


def test_part_under_another_number(moekit, parts):
    parts[1].write_bytes(parts[2].read_bytes())
    moekit.refuses(parts[0], parts[1].name, "split.no")


def test_renamed_part(moekit, parts):
    moekit.refuses(parts[0].rename(parts[0].with_name("model.gguf")), "split", "00001-of-00003")
