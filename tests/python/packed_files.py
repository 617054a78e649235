"""Reads packed files as store/packed_file.h describes them, and writes importance matrices."""

import json
import struct

import gguf
import numpy as np

RECORD_WORDS = 13


def with_every_layer(model):
    """The tests' safetensors models leave out layer 0, and packing needs it."""
    first = {k.replace("layers.1.", "layers.0."): v for k, v in model.tensors.items()}
    if getattr(model, "config", {}).get("num_hash_layers") == 1:
        model.config["num_hash_layers"] = 0
    model.tensors = first | model.tensors
    return model


def header_of(data):
    """The JSON, and the offset of the first tensor."""
    (length,) = struct.unpack_from("<Q", data)
    return json.loads(data[8 : 8 + length]), 8 + length


def runs_of(data, layer):
    """Each matrix's offset in the file and its size, [experts + 1, 3, 2]."""
    header, start = header_of(data)
    index = header[f"layers.{layer}.index"]
    words = np.frombuffer(data, "<i8", np.prod(index["shape"]), start + index["data_offsets"][0])
    runs = words.reshape(-1, 3, RECORD_WORDS)[..., :2].copy()
    runs[..., 0] += start + header[f"layers.{layer}.experts"]["data_offsets"][0]
    return runs


def write_gguf_imatrix(path, means, count=256.0, inputs=None):
    """`means` has the mean squares, [experts, columns], by name. `inputs` has the plain means."""
    writer = gguf.GGUFWriter(path, "")
    writer.add_string("general.type", "imatrix")
    for name, values in means.items():
        writer.add_tensor(f"{name}.in_sum2", np.float32(values * count))
        if inputs is not None:
            writer.add_tensor(f"{name}.in_sum", np.float32(np.resize(inputs, values.shape) * count))
        writer.add_tensor(f"{name}.counts", np.full((len(values), 1), count, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_legacy_imatrix(path, means, calls=2):
    data = struct.pack("<i", len(means))
    for name, values in means.items():
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, values.size)
        data += np.float32(values * calls).tobytes()
    path.write_bytes(data + struct.pack("<ii4s", calls, 4, b"text"))
    return path
