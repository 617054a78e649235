"""What the objects with a C handle share."""

import copy
from typing import Any, Generic, Self, TypeVar

from ._library import Handle
from ._options import Options

HandleType = TypeVar("HandleType", bound=Handle)


class Resource(Generic[HandleType]):
    """Immutable, and safe to share between threads. Copies share the C object."""

    _held: HandleType | None

    def _hold(self, handle: HandleType, options: Options, sources: object = None) -> None:
        # Reference precision reads the caller's arrays on every call, so they live with the handle.
        # So do those of experts that may move between a device and the CPU.
        if options.get("precision") == "reference" or options.get("device_memory"):
            vars(handle)["sources"] = sources
        self._held = handle
        self._options = options

    @property
    def _handle(self) -> HandleType:
        handle = self._held
        if handle is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        return handle

    def close(self) -> None:
        """Frees it now, or when the calls in flight end, instead of with its last reference."""
        self._held = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"this {type(self).__name__} cannot be pickled; make it again instead")
