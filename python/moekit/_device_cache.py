"""One budget of device memory for the experts of many layers."""

from dataclasses import dataclass
from typing import Any, Self

from . import _device, _structs
from ._cache import to_bytes
from ._library import DeviceCacheHandle, checked, int64, library


@dataclass(frozen=True)
class DeviceCounters:
    """A hit or a miss is one expert in one call, however many tokens use it."""

    budget: int  # 0 while an automatic one has yet to be chosen
    expert_bytes: int  # the memory that all its layers' routed experts would take
    reserved_bytes: int  # the room that it has now, which is less if the device ran short
    resident_bytes: int
    hits: int
    misses: int
    streamed: int  # the misses that a prompt uploaded; the CPU computed the others
    uploads: int
    failed_uploads: int
    evictions: int
    bytes_uploaded: int
    shrinks: int

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class DeviceCache:
    """The device computes the experts that this holds, while the CPU computes the others.

    `memory` is bytes, text such as "8G", or None for most of what is free at the first call, less
    `reserve` bytes. include/moekit/device_cache.h describes `upload_tokens` and `fixed`. It is
    freed with its last reference and its last layer.
    """

    def __init__(
        self,
        device: Any = "cuda",
        memory: int | str | None = None,
        *,
        reserve: int = 0,
        upload_tokens: int = 0,
        fixed: bool = False,
    ) -> None:
        options = _structs.DeviceCacheOptions(
            memory=to_bytes(memory),
            reserve=int64(reserve),
            upload_tokens=int64(upload_tokens),
            fixed=fixed,
        )
        if (parsed := _device.parse(device)) is None:
            raise ValueError("the CPU is no device: a Cache holds experts in the host's memory")
        self.device: str = "{}:{}".format(*parsed)
        self._handle, opened = DeviceCacheHandle(), _device.handle_of(self.device)
        checked(library.moekit_device_cache_create, opened, options, self._handle)

    @property
    def counters(self) -> DeviceCounters:
        struct = _structs.DeviceCacheCounters()
        library.moekit_device_cache_count(self._handle, struct)
        return DeviceCounters(**struct.values())

    def resize(self, memory: int | str | None) -> None:
        """Gives its memory back to the device. The next call starts it empty, with this size."""
        checked(library.moekit_device_cache_resize, self._handle, to_bytes(memory))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a DeviceCache cannot be pickled; give `device_cache=` a size instead")

    def __repr__(self) -> str:
        counters = self.counters
        held = f"{counters.resident_bytes} of {counters.budget} bytes"
        return f"<moekit.DeviceCache {held} on {self.device}>"
