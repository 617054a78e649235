"""Checks a call's arrays, makes them contiguous for C, and returns results in the caller's type.

C trusts every length, so all of them are checked here.
"""

import functools
import math
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from . import _fork
from ._library import WorkspaceHandle
from ._options import Options
from ._workspace import workspace

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array", NDArray[Any], "torch.Tensor")
Shape = tuple[int | None, ...]  # None is any length


def is_tensor(value: object) -> bool:
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.Tensor)


def is_traced(value: object) -> bool:
    """Whether torch.compile is reading this code, so that a call must become an operator."""
    return is_tensor(value) and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def as_array(value: Any) -> NDArray[Any]:
    """Shares the memory of another library's array, by NumPy's own protocols or else by DLPack."""
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


@functools.cache
def torch_side() -> ModuleType:
    """Imports on first use. A child forked during an import would wait for it forever."""
    with _fork.lock:
        from . import _torch
    return _torch


def needs_gradient(first: object, *others: object) -> bool:
    return is_tensor(first) and bool(torch_side().needs_gradient((first, *others)))


@functools.cache
def autograd_side() -> Any:
    with _fork.lock:
        from . import _autograd
    return _autograd


def is_on_cuda(value: Any) -> bool:
    return is_tensor(value) and bool(value.is_cuda)


def check_shape(name: str, shape: tuple[int, ...], wanted: Shape) -> None:
    if shape == wanted:
        return
    if len(shape) != len(wanted) or any(
        length not in (None, got) for got, length in zip(shape, wanted, strict=True)
    ):
        lengths = ", ".join("any" if length is None else str(length) for length in wanted)
        raise ValueError(f"{name} must have the shape [{lengths}], not {list(shape)}")


def _contiguous(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    array = np.asarray(array, dtype, order="C")
    return array if array.flags.aligned else array.copy()


class Call(Generic[Array]):
    """Results are tensors if `first`, the call's main argument, is one, and otherwise arrays."""

    def __init__(self, first: Array) -> None:
        self.on_torch = is_tensor(first)
        is_foreign = not self.on_torch and hasattr(first, "__dlpack__")
        self.first: Any = as_array(first) if is_foreign else first
        self.leading: tuple[int, ...] = ()
        self.tokens = 1
        self._arrays: list[NDArray[Any]] = []
        self._tensors: list[Any] = []

    def _read(self, name: str, value: Any) -> NDArray[Any]:
        if not is_tensor(value):
            return as_array(value)
        self._tensors.append(value)
        array: NDArray[Any] = torch_side().values(name, value)
        return array

    def floats(self, name: str, value: Any, shape: Shape | None = None) -> NDArray[np.float32]:
        array = self._read(name, value)
        if array.dtype.kind != "f":
            raise TypeError(f"{name} must hold floats, not {array.dtype}")
        if shape is not None:
            check_shape(name, array.shape, shape)
        self._arrays.append(_contiguous(array, np.float32))
        return self._arrays[-1]

    def integers(
        self, name: str, value: Any, dtype: type, shape: Shape | None = None
    ) -> NDArray[Any]:
        array = self._read(name, value)
        if array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"{name} must hold integers, not {array.dtype}")
        if shape is not None:
            check_shape(name, array.shape, shape)
        dense = _contiguous(array, dtype)
        if dense is not array and (dense != array).any():
            raise ValueError(f"{name} holds {array[dense != array][0]}, which is out of range")
        self._arrays.append(dense)
        return dense

    def lead(self, name: str, array: NDArray[Any], *trailing: int | None) -> NDArray[Any]:
        """Takes whatever comes before the `trailing` dimensions as the call's tokens."""
        self.leading = array.shape[: -len(trailing)]
        check_shape(name, array.shape, self.shape(*trailing))
        self.tokens = math.prod(self.leading)
        return array

    def rows(self, name: str, *trailing: int | None) -> NDArray[np.float32]:
        return self.lead(name, self.floats(name, self.first), *trailing)

    def token_ids(self, value: Any) -> NDArray[np.int32] | None:
        return None if value is None else self.integers("token_ids", value, np.int32, self.leading)

    def workspace(self, options: Options) -> WorkspaceHandle:
        follows_torch = self.on_torch and not options.get("threads")
        return workspace(torch_side().threads() if follows_torch else 0)

    def shape(self, *trailing: Any) -> tuple[Any, ...]:
        """The shape of an array that has the dimensions `trailing` for each token."""
        return (*self.leading, *trailing)

    def empty(self, *trailing: int, dtype: type = np.float32) -> NDArray[Any]:
        return np.empty(self.shape(*trailing), dtype)

    def output(
        self, out: Any, shape: tuple[int, ...], may_be: NDArray[Any] | None = None
    ) -> NDArray[np.float32]:
        """The array that C writes: `out` if possible. It may alias only the input `may_be`."""
        if out is None:
            return np.empty(shape, np.float32)
        array = self._writable(out)
        check_shape("out", array.shape, shape)
        direct = array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned
        for other in self._arrays:
            same = other is may_be and other.ctypes.data == array.ctypes.data
            direct = direct and (same or not np.may_share_memory(array, other))
        return array if direct else np.empty(shape, np.float32)

    def _writable(self, out: Any) -> NDArray[Any]:
        if is_tensor(out):
            torch_side().check_out(out, self._tensors)
            array, dtype = torch_side().stored("out", out)
        elif hasattr(out, "__dlpack__"):
            array = as_array(out)
            dtype = array.dtype.name
        else:
            raise TypeError(f"out must be a NumPy array or a tensor, not {type(out).__name__}")
        if "float" not in dtype:
            raise TypeError(f"out must hold floats, not {dtype}")
        if not array.flags.writeable:
            raise ValueError("out is read-only")
        return np.asarray(array)

    def result(self, array: NDArray[Any]) -> Array:
        """Returns an array to the caller, and keeps its dtype."""
        if self.on_torch:
            return cast(Array, torch_side().result(array, self._tensors, self.first.device))
        untyped: Any = array  # mypy checks this for each kind of Array, and a cast fits only one
        return cast(Array, untyped)

    def activations(self, array: NDArray[np.float32], out: Any = None) -> Array:
        """Returns activations in `out`, or without one in the dtype of the main argument."""
        if is_tensor(out):
            torch_side().fill(out, array)
        elif out is not None:
            if array.ctypes.data != (target := as_array(out)).ctypes.data:
                target[...] = array
        elif self.on_torch:
            out = torch_side().result(array, self._tensors, self.first.device, self.first.dtype)
        else:
            out = array.astype(getattr(self.first, "dtype", np.float32), copy=False)
        return cast(Array, out)
