"""Files at and past the stated limits, and offsets that need 64 bits."""

import json
import os
import struct

import gguf_models
import pytest
from containers import gguf_header, gguf_key, gguf_tensor, safetensors_bytes, safetensors_parts
from hf_models import QWEN3, Model

HOLE = 5 << 30
EMPTY = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}


def write_sparse(path, start, hole, rest):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(len(start) + hole)
        file.seek(0, os.SEEK_END)
        file.write(rest)


def test_safetensors_offsets_past_4_gib(moekit, tmp_path):
    model = Model(QWEN3)
    header, data = safetensors_parts(model.tensors)
    for entry in header.values():
        entry["data_offsets"] = [offset + HOLE for offset in entry["data_offsets"]]
    header["embeddings"] = {"dtype": "U8", "shape": [HOLE], "data_offsets": [0, HOLE]}
    write_sparse(model.save(tmp_path) / "model.safetensors", safetensors_bytes(header), HOLE, data)
    moekit.check(tmp_path, model.layer, ["reference", "f32"])


def test_gguf_offsets_past_4_gib(moekit, tmp_path):
    model = gguf_models.Model(gguf_models.QWEN3.but(types=("F32",) * 3))
    keys = [gguf_key(f"qwen3moe.{key}", value) for key, value in model.keys.items()]
    keys.append(gguf_key("general.architecture", "qwen3moe"))
    tensors, data = [gguf_tensor("token_embd.weight", [1024, HOLE // 4096])], b""
    for name, (array, _) in model.tensors.items():
        tensors.append(gguf_tensor(name, array.shape[::-1], 0, HOLE + len(data)))
        data += array.tobytes()
    write_sparse(tmp_path / "model.gguf", gguf_header(keys, tensors), HOLE, data)
    moekit.check(tmp_path / "model.gguf", model.layer, ["reference", "f32"])


def test_100_000_tensors_and_long_metadata(moekit, tmp_path):
    model = Model(QWEN3)
    header, data = safetensors_parts(model.tensors)
    header |= {f"model.layers.0.filler.{number}": EMPTY for number in range(100_000)}
    header["__metadata__"] = {"notes": "x" * 1_000_000}
    (model.save(tmp_path) / "model.safetensors").write_bytes(safetensors_bytes(header, data))
    moekit.check(tmp_path, model.layer)


SAFETENSORS_HEADERS = {
    "header": struct.pack("<Q", (256 << 20) + 1) + b"{",
    "name": safetensors_bytes({"n" * 256: EMPTY}),
    "dimensions": safetensors_bytes({"t": EMPTY | {"shape": [0] * 17}}),
    "nesting": safetensors_bytes(b'{"t":' + b"[" * 100_000),
    "entry": safetensors_bytes({"t": EMPTY | {"extra": [0] * 100_000}}),
}


@pytest.mark.parametrize("what", SAFETENSORS_HEADERS)
def test_safetensors_limit(moekit, tmp_path, what):
    (Model(QWEN3).save(tmp_path) / "model.safetensors").write_bytes(SAFETENSORS_HEADERS[what])
    moekit.refuses(tmp_path, what, "limit")


GGUF_HEADERS = {
    "tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**21 + 1, 0),
    "keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**63),
    "header": gguf_header([gguf_key("a", struct.pack("<IIQ", 9, 0, 256 << 20))]),
    "name": gguf_header([], [gguf_tensor("n" * 256, [1])]),
    "dimensions": gguf_header([], [gguf_tensor("t", [1] * 5)]),
    "shards": gguf_header([gguf_key("split.count", 4097)]),
    "values": gguf_header(
        [gguf_key(str(i), struct.pack("<IIQ", 9, 0, 4096) + bytes(4096)) for i in range(257)]
    ),
}


@pytest.mark.parametrize("what", GGUF_HEADERS)
def test_gguf_limit(moekit, tmp_path, what):
    write_sparse(tmp_path / "model.gguf", GGUF_HEADERS[what], HOLE, b"")
    moekit.refuses(tmp_path / "model.gguf", what, "limit")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_hidden_layers", 4097),
        ("hidden_size", 2**20 + 1),
        ("moe_intermediate_size", 2**70),
        ("num_experts", 65537),
        ("num_experts_per_tok", 1025),
    ],
)
def test_size_limit(moekit, tmp_path, key, value):
    moekit.refuses(Model(QWEN3.but({key: value})).save(tmp_path), key, "limit")


@pytest.mark.parametrize(
    ("text", "hole", "what"),
    [
        (b'{"a":' * 33, 0, "nesting"),
        (b'{"a":[' + b"{}," * 2**17 + b"{}]}", 0, "objects"),
        (b"{}", 32 << 20, "bytes"),
    ],
    ids=["nesting", "objects", "bytes"],
)
def test_config_limit(moekit, tmp_path, text, hole, what):
    write_sparse(Model(QWEN3).save(tmp_path) / "config.json", text, hole, b"")
    moekit.refuses(tmp_path, "config.json", what, "limit")


def test_shard_limit(moekit, tmp_path):
    index = {"weight_map": {str(number): f"{number}.safetensors" for number in range(4097)}}
    (Model(QWEN3).save(tmp_path) / "model.safetensors.index.json").write_text(json.dumps(index))
    moekit.refuses(tmp_path, "shards", "limit")
