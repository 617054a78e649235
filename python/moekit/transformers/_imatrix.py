"""Gathers llama.cpp's importance matrix: how large each input of each expert's matrices is."""

import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import ops
from .._errors import UnsupportedError
from .._layer import Layer
from ._modules import Experts

_ALIGNMENT = 32  # GGUF's default
_UINT32, _STRING, _ARRAY, _F32_TENSOR = 4, 8, 9, 0  # GGUF's numbers for types


class _Sums:
    """For each expert of a layer, its tokens and the sums of their inputs and of the squares."""

    def __init__(self, layer: Layer) -> None:
        self.layer, info = layer, layer.info
        self.counts = np.zeros((info.experts, 1))
        self.inputs = np.zeros((2, info.experts, info.latent_size or info.hidden))
        self.activated = np.zeros((2, info.experts, info.intermediate_size))

    def add(self, _module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = dict(zip(("hidden_states", "top_k_index"), arguments, strict=False)) | keywords
        x = given["hidden_states"].flatten(0, -2).float().numpy()
        ids = given["top_k_index"].flatten(0, -2).numpy()
        offsets, requests, _ = ops.sort(ids, len(self.counts))
        layer, rows = self.layer, x[requests // ids.shape[-1]]
        gate = layer.grouped_matmul(rows, offsets, "gate") if layer.info.gated else None
        activated = layer.activate(gate, layer.grouped_matmul(rows, offsets, "up"))
        for expert in np.flatnonzero(np.diff(offsets)):
            own = slice(offsets[expert], offsets[expert + 1])
            self.counts[expert] += own.stop - own.start
            for sums, values in ((self.inputs, rows[own]), (self.activated, activated[own])):
                sums[:, expert] += values.sum(0), np.square(values).sum(0)

    def tensors(self, index: int) -> Iterable[tuple[str, NDArray[Any]]]:
        sums = {"gate": self.inputs, "up": self.inputs, "down": self.activated}
        for projection in list(sums)[0 if self.layer.info.gated else 1 :]:
            name = f"blk.{index}.ffn_{projection}_exps.weight"
            yield f"{name}.in_sum", sums[projection][0]
            yield f"{name}.in_sum2", sums[projection][1]
            yield f"{name}.counts", self.counts


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _aligned(data: bytes) -> bytes:
    return data + bytes(-len(data) % _ALIGNMENT)


def _gguf(tensors: Mapping[str, NDArray[Any]], chunks: int, window: int) -> bytes:
    keys = {
        "general.type": struct.pack("<I", _STRING) + _string("imatrix"),
        "imatrix.datasets": struct.pack("<IIQ", _ARRAY, _STRING, 1) + _string("text"),
        "imatrix.chunk_count": struct.pack("<II", _UINT32, chunks),
        "imatrix.chunk_size": struct.pack("<II", _UINT32, window),
    }
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(_string(name) + value for name, value in keys.items())
    data = bytearray()
    for name, tensor in tensors.items():
        header += _string(name) + struct.pack(
            "<IQQIQ", 2, *reversed(tensor.shape), _F32_TENSOR, len(data)
        )
        data += _aligned(tensor.astype("<f4").tobytes())
    return _aligned(header) + data


def _write(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _check_output(path: Path) -> None:
    """Before the long run, and so that a slip of the hand does not replace a model."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path.parent}: No such directory")
    if path.exists() and path.stat().st_size:
        kind = _string("general.type") + struct.pack("<I", _STRING) + _string("imatrix")
        with path.open("rb") as file:
            if kind not in file.read(4096):
                raise FileExistsError(f"{path} exists, and is no importance matrix")


def write_imatrix(
    model: Any,
    tokenizer: Any,
    text: str | Iterable[str],
    path: str | os.PathLike[str],
    *,
    window: int = 512,
) -> None:
    """Runs a model over text, and writes the routed experts' importance matrix for `moekit.pack`.

    The model comes from `from_pretrained`, best without `quantize`. Each text is cut into windows
    of that many tokens. The file has llama.cpp's GGUF format and tensor names.
    """
    if window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    _check_output(Path(path))
    modules = [module for module in model.modules() if isinstance(module, Experts)]
    origins = [module.layer._origin for module in modules]
    if not modules or None in origins or any(module.layer._device for module in modules):
        raise UnsupportedError(
            "an importance matrix needs a model from moekit.transformers.from_pretrained, "
            "on the CPU, of a family whose files moekit reads"
        )
    sums: dict[int, _Sums] = {}
    hooks, chunks = [], 0
    try:
        for module, (_, index) in zip(modules, filter(None, origins), strict=True):
            add = sums.setdefault(index, _Sums(module.layer)).add
            hooks.append(module.register_forward_pre_hook(add, with_kwargs=True))
        for each in [text] if isinstance(text, str) else text:
            ids = tokenizer(each)["input_ids"]
            for start in range(0, len(ids), window):
                with torch.inference_mode():
                    model.base_model(torch.tensor([ids[start : start + window]]), use_cache=False)
                chunks += 1
    finally:
        for hook in hooks:
            hook.remove()
    if not chunks:
        raise ValueError("the text has no tokens")
    tensors = {name: array for index, each in sums.items() for name, array in each.tensors(index)}
    _write(Path(path), _gguf(tensors, chunks, window))
