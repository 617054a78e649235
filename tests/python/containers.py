"""Byte-level writers, which can also write what no well-behaved library would."""

import json
import struct
from dataclasses import dataclass

import numpy as np


@dataclass
class Tensor:
    """`data` has the tensor's shape, and elements as wide as those of `dtype`."""

    dtype: str
    data: np.ndarray


def floats(values, dtype="BF16"):
    """The stored tensor, and the exact values that it holds."""
    single = np.asarray(values, np.float32)
    if dtype == "BF16":
        bits = single.view(np.uint32) >> 16
        exact = np.asarray(bits << 16, np.uint32).view(np.float32)
        return Tensor(dtype, bits.astype(np.uint16)), exact.astype(np.float64)
    stored = single.astype({"F16": np.float16, "F32": np.float32}[dtype])
    return Tensor(dtype, stored), stored.astype(np.float64)


def safetensors_parts(tensors):
    header, data = {}, bytearray()
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].dtype, item[0])):
        header[name] = {
            "dtype": tensor.dtype,
            "shape": list(tensor.data.shape),
            "data_offsets": [len(data), len(data) + tensor.data.nbytes],
        }
        data += tensor.data.tobytes()
    return header, bytes(data)


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def write_safetensors(path, tensors, metadata=None):
    header, data = safetensors_parts(tensors)
    header["__metadata__"] = metadata or {"format": "pt"}
    path.write_bytes(safetensors_bytes(header, data))


def gguf_string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def gguf_key(name, value):
    """`value` is a string, a u32, or the bytes of a type and a value."""
    if isinstance(value, str):
        value = struct.pack("<I", 8) + gguf_string(value)
    elif isinstance(value, int):
        value = struct.pack("<II", 4, value)
    return gguf_string(name) + value


def gguf_tensor(name, dimensions, type_id=0, offset=0):
    rank = len(dimensions)
    return gguf_string(name) + struct.pack(f"<I{rank}QIQ", rank, *dimensions, type_id, offset)


def gguf_header(keys=(), tensors=(), version=3):
    start = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header = start + b"".join(keys) + b"".join(tensors)
    return header + bytes(-len(header) % 32)
