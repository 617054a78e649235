"""Follows the torch tensors whose memory C keeps reading.

A reference to a tensor does not keep its memory in place. `share_memory_()`, which sending a tensor
to another process also calls, frees it. `set_()` and assigning to `.data` point the tensor at other
memory, and `t_()` changes its strides. So the tensors are looked at again before each use.
"""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from ._call import is_tensor
from ._library import Handle

HandleType = TypeVar("HandleType", bound=Handle)


def tensor_behind(value: Any) -> Any:
    """The value if it is a tensor, the tensor that a NumPy array views, or else None."""
    while isinstance(value, np.ndarray):
        value = value.base
    return value if is_tensor(value) else None


def check_still_valid(name: str, array: Any) -> None:
    """Refuses an array from `tensor.numpy()` whose memory torch has freed since."""
    tensor = tensor_behind(array)
    if tensor is None or not array.size:
        return
    storage = tensor.untyped_storage()
    if not 0 <= array.ctypes.data - storage.data_ptr() < storage.nbytes():
        raise ValueError(
            f"{name} is a NumPy view of a tensor whose memory has moved, for example by "
            "share_memory_(); give the tensor itself, or call numpy() again"
        )


class Snapshot:
    """Where some tensors are now. With `counts_writes`, an in-place write is a change too."""

    def __init__(self, tensors: Iterable[Any], counts_writes: bool = False) -> None:
        self.tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._counts_writes = counts_writes
        self._types, self._places = self._read_types(), self._read_places()

    def _read_types(self) -> list[Any]:
        return [(tensor.shape, tensor.dtype) for tensor in self.tensors]

    def _read_places(self) -> list[Any]:
        # A tensor made in inference mode has no version counter.
        return [
            (t.data_ptr(), t.stride(), self._counts_writes and not t.is_inference() and t._version)
            for t in self.tensors
        ]

    def is_current(self) -> bool:
        return self._read_places() == self._places and self._read_types() == self._types

    def check_same_types(self) -> None:
        for before, now in zip(self._types, self._read_types(), strict=True):
            if before != now:
                raise ValueError(
                    f"a weight tensor has changed from {before[1]} {list(before[0])} to {now[1]} "
                    f"{list(now[0])} since moekit was given it; make this object again"
                )


class Borrower(Generic[HandleType]):
    """A C object that reads the caller's tensors. It is created again when they have changed."""

    def __init__(
        self, create: Callable[[], HandleType], tensors: list[Any], counts_writes: bool
    ) -> None:
        self._create, self._tensors, self._counts_writes = create, tensors, counts_writes
        self._renew()

    def _renew(self) -> None:
        # One assignment, so that other threads see a handle only with its own snapshot.
        self._state = self._create(), Snapshot(self._tensors, self._counts_writes)

    def current(self) -> HandleType:
        _, snapshot = self._state
        if not snapshot.is_current():
            snapshot.check_same_types()
            self._renew()
        return self._state[0]
