"""The matrices outside the routed experts, as the checkpoint stores them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open

from .. import ops
from .._errors import UnsupportedError
from .._matrix import Matrix

SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
_METHODS = ("fp8", "mxfp4", "compressed-tensors")
_DEFAULT_BLOCK = (128, 128)


@dataclass(frozen=True)
class Place:
    file: str
    key: str

    def read(self) -> torch.Tensor:
        """Maps the tensor separately, so that its pages are released when it is freed."""
        with safe_open(self.file, framework="pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.key)
            return tensor


@dataclass(frozen=True)
class StoredMatrix:
    weights: Place
    scales: Place | None = None  # for FP8
    block: tuple[int, int] = _DEFAULT_BLOCK

    def matrix_and_bytes(self) -> tuple[Matrix, int]:
        weights = self.weights.read()
        if self.scales is None:
            return Matrix(weights), weights.nbytes
        scales, (rows, columns) = self.scales.read(), weights.shape
        if scales.numel() == 1:
            group, scales = (rows, columns), scales.reshape(1, 1)
        elif scales.shape in ((rows,), (rows, 1)):
            group, scales = (1, columns), scales.reshape(rows, 1)
        else:
            group = self.block
        try:
            exponents = "E8M0" if scales.dtype == torch.uint8 else None
            matrix = Matrix(weights, scales=scales, scale_format=exponents, group=group)
        except ValueError as error:
            raise ValueError(f"{self.scales.file}: {self.scales.key}: {error}") from error
        return matrix, weights.nbytes + scales.nbytes

    def dequantize(self) -> torch.Tensor:
        return torch.from_numpy(ops.dequantize(self.matrix_and_bytes()[0]))

    def has_one_scale(self) -> bool:
        return self.scales is None or self.scales.read().numel() == 1


def check_method(quantization: Mapping[str, Any] | None) -> None:
    if quantization and (method := quantization.get("quant_method")) not in _METHODS:
        raise UnsupportedError(
            f"the checkpoint's quant_method is {method!r}, and moekit's plug-in for transformers "
            f"reads floats, {', '.join(_METHODS)}"
        )


def _block_of(quantization: Mapping[str, Any]) -> tuple[int, int]:
    groups = (quantization.get("config_groups") or {}).values()
    stated = [(group.get("weights") or {}).get("block_structure") for group in groups]
    rows, columns = next(
        filter(None, [quantization.get("weight_block_size"), *stated, _DEFAULT_BLOCK])
    )
    return int(rows), int(columns)


class Catalog:
    """Which file holds which tensor."""

    def __init__(self, files: Iterable[str], quantization: Mapping[str, Any] | None) -> None:
        self._block = _block_of(quantization or {})
        self._places: dict[str, Place] = {}
        self.kinds: dict[str, str] = {}  # each tensor's dtype, as safetensors names it
        for path in map(os.path.abspath, files):
            with safe_open(path, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118
                    self._places[key] = Place(path, key)
                    self.kinds[key] = file.get_slice(key).get_dtype()
        for key in self._places:
            if key.endswith(".weight_packed") and ".experts." not in key:
                raise not_floats(key, "packed integers")

    def under(self, path: str) -> dict[str, Place]:
        """The tensors whose key contains `path`, indexed by the rest of the key."""
        return {key.partition(path)[2]: place for key, place in self._places.items() if path in key}

    def find(self, key: str, is_fp8: bool) -> StoredMatrix:
        if not is_fp8:
            return StoredMatrix(self._places[key])
        for name in SCALE_NAMES:
            if scales := self._places.get(key.removesuffix("weight") + name):
                return StoredMatrix(self._places[key], scales, self._block)
        raise ValueError(f"tensor {key!r} is FP8, but has none of {', '.join(SCALE_NAMES)}")


def not_floats(key: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"tensor {key!r} holds {what}; outside the routed experts, moekit's plug-in for "
        "transformers reads floats, and matrices in FP8"
    )
