"""Tells whether a tensor has changed.

A tensor's version counter misses writes through `.data`, which is how adapters are merged, and
inference tensors have none. So the storage is marked copy-on-write instead: any write removes
that mark. Nothing is copied, because nothing else shares it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def _mark(tensor: torch.Tensor) -> None:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # it lies in a mapped file, or in other memory that torch does not own
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.clone()
        torch._lazy_clone(tensor.detach())


def stamp(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal stamps mean equal values."""
    if not torch._C._is_cow_tensor(tensor):
        _mark(tensor)
        vars(tensor.untyped_storage()).pop("_moekit_state", None)
    # On the storage, since several modules may share one.
    state = vars(tensor.untyped_storage()).setdefault("_moekit_state", object())
    return state, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def reading(tensors: Sequence[torch.Tensor], read: Callable[[], Result]) -> Result:
    """Runs `read` and marks the tensors again, since torch counts `numpy()` as a write."""
    result = read()
    for tensor in tensors:
        _mark(tensor)
    return result
