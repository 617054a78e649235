"""Layers that read a torch module's parameters in place, without packing them."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from . import _torch
from ._call import is_traced
from ._layer import Layer
from ._layer_autograd import Tensors, places
from ._matrix import Matrix
from ._structs import NORMS

_READ_IN_PLACE = (torch.float32, torch.float16, torch.bfloat16)

# Kept outside the modules, so that a module can still be copied, pickled and saved.
_layers: WeakKeyDictionary[object, tuple[object, Layer, Any]] = WeakKeyDictionary()


def check_readable(name: str, tensor: torch.Tensor) -> None:
    _torch.check_on_cpu(name, tensor)
    _torch.check_storage(name, tensor)


def readable(parameters: Tensors) -> Tensors:
    """The tensors in a form that C can read. Any conversion is recorded by autograd."""

    def convert(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not is_traced(tensor):  # or else the operator checks, when the tensor has memory
            check_readable(name, tensor)
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must hold floats, not {tensor.dtype}")
        tensor = tensor.resolve_neg() if tensor.dtype in _READ_IN_PLACE else tensor.float()
        return (
            tensor if all(tensor.stride()) else tensor.clone(memory_format=torch.contiguous_format)
        )

    return {name: convert(name, tensor) for name, tensor in parameters.items()}


def _borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A view that does not own the memory, so that casting or deleting the weight frees it."""
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=len(memory) // tensor.itemsize)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def matrices(tensors: Tensors) -> dict[str, Any]:
    """Turns tensors that are named as in `Tape.backward` into keywords for `Layer`."""
    keywords: dict[str, Any] = {}
    for name, weights in tensors.items():
        bias = tensors.get(name + "_bias")
        if name in ("gate", "up", "down"):
            pairs = zip(weights, [None] * len(weights) if bias is None else bias, strict=True)
            keywords[name] = [Matrix(matrix, bias=row) for matrix, row in pairs]
        elif not name.endswith("_bias"):
            keywords[name] = Matrix(weights, bias=bias)
    return keywords


@dataclass(frozen=True)
class InPlace:
    """A module's layer, which is made again whenever a parameter has moved."""

    owner: object  # the layer is kept as long as this lives
    keywords: dict[str, Any]  # of `Layer`
    split: Callable[[Tensors], Tensors] = dict
    correction_bias: Any = None  # replaces that of the routing rule

    def layer(self, parameters: Tensors) -> Layer:
        """A layer over the parameters' memory. It is valid only until they move."""
        state = self.keywords, self.correction_bias is None, places(parameters)
        known = _layers.get(self.owner)
        if known is None or known[0] != state:
            views = self.split({name: _borrowed(each) for name, each in parameters.items()})
            gains = {name: views.pop(name) for name in NORMS if name in views}
            keywords = self.keywords | matrices(views)
            keywords |= {name: replace(keywords[name], gain=gain) for name, gain in gains.items()}
            if "routing" in keywords:
                keywords["routing"] = replace(
                    keywords["routing"], correction_bias=self.correction_bias
                )
            layer = Layer(**keywords, trainable=True)
            layer._hold(layer._handle, layer._options)  # `state` is the cheaper check for a move
            known = state, layer, keywords.get("routing")
            _layers[self.owner] = known
        _, layer, routing = known
        if self.correction_bias is not None:
            routing.correction_bias[:] = self.correction_bias
        return layer
