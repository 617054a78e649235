"""The base class of every object that owns a C handle."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self

from ._borrowed import Borrower, HandleType
from ._call import is_tensor
from ._keys import Keyed
from ._matrix import tensors_in
from ._options import Options


class Resource(Keyed, Generic[HandleType]):
    """Immutable, and safe to share between threads. Copies share the C object."""

    _held: HandleType | Borrower[HandleType] | None

    def _hold(self, handle: HandleType | Borrower[HandleType], options: Options) -> None:
        self._held = handle
        self._options = options

    def _create_from(
        self,
        weights: Iterable[Any],
        create: Callable[[], tuple[HandleType, object]],
        options: Options,
        *,
        cached: bool = False,
        trainable: bool = False,
    ) -> None:
        """Makes the C object over the caller's `weights`, and keeps them if C goes on reading them.

        `create` returns the handle, and the objects that own the memory which C was pointed at.
        """
        packs_on_demand = cached or bool(
            options.get("device_memory") or options.get("device_cache")
        )
        if not (packs_on_demand or trainable or options.get("precision") == "reference"):
            self._hold(create()[0], options)
            return

        def create_and_keep_sources() -> HandleType:
            handle, sources = create()
            vars(handle)["sources"] = sources
            return handle

        if tensors := tensors_in(weights):
            # Packing on demand would otherwise mix experts from before and after a write.
            self._hold(Borrower(create_and_keep_sources, tensors, packs_on_demand), options)
        else:
            self._hold(create_and_keep_sources(), options)

    @property
    def _handle(self) -> HandleType:
        held = self._held
        if held is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        return held.current() if isinstance(held, Borrower) else held

    def _autocast(self, y: Any, out: object = None) -> Any:
        if out is None and is_tensor(y) and self._options.get("autocast"):
            from . import _torch

            return _torch.autocast(y)
        return y

    def close(self) -> None:
        """Frees it without waiting for its last reference to go. Calls in flight finish first."""
        self._held = None
        if (cache := self._options.get("cache")) is not None:
            self._options = self._options | {"cache": cache._closed_copy()}
        self._options = self._options | {"device_cache": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"this {type(self).__name__} cannot be pickled; make it again instead")
