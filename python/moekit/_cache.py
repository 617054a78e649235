"""One budget of memory for the experts of many layers."""

import itertools
import os
import weakref
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from . import _structs
from ._library import CacheHandle, checked, encoded_path, int64, library

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Counters:
    """A hit or a miss is one expert in one call, however many tokens use it."""

    budget: int
    expert_bytes: int  # what holding every expert would take
    resident_bytes: int
    pinned_bytes: int
    hits: int
    misses: int
    prefetches: int
    evictions: int
    bytes_read: int
    seconds_waited: float

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


def counters_of(handle: CacheHandle) -> Counters:
    struct = _structs.CacheCounters()
    library.moekit_cache_count(handle, struct)
    return Counters(**struct.values())


def to_bytes(memory: int | str | None) -> int:
    """0 stands for the automatic budget."""
    if memory is None:
        return 0
    parsed = np.zeros(1, np.int64)
    text = memory if isinstance(memory, str) else str(int64(memory))
    checked(library.moekit_parse_memory, text.encode().replace(b"\0", b"?"), parsed)
    return int(parsed[0])


def _save_if_used(handle: CacheHandle) -> None:
    """A model that failed to open must not replace an earlier trace. A forked child counts 0."""
    counters = counters_of(handle)
    if counters.hits or counters.misses:
        checked(library.moekit_cache_save, handle)


class Cache:
    """Holds as many experts as `memory` allows, and reads the others when they are needed.

    `memory` is bytes, text such as "8G" or "unlimited", or None for most of what is free, less
    `reserve` bytes. A `profile` warms the cache if it exists. It and the `trace` are written by
    `save`, at the end of a `with` block, and when the cache is collected or Python exits.
    """

    def __init__(
        self,
        memory: int | str | None = None,
        *,
        profile: Path | None = None,
        trace: Path | None = None,
        reserve: int = 0,
        readers: int | None = None,
    ) -> None:
        options = _structs.CacheOptions(
            memory=to_bytes(memory),
            reserve=reserve,
            readers=readers or 0,
            profile=None if profile is None else encoded_path(profile),
            trace=None if trace is None else encoded_path(trace),
        )
        self._layer_numbers = itertools.count()  # in profiles and traces, for own weights
        self._handle = CacheHandle()
        checked(library.moekit_cache_create, options, self._handle)
        self._last_save = weakref.finalize(self, _save_if_used, self._handle)

    @property
    def counters(self) -> Counters:
        return counters_of(self._handle)

    def save(self) -> None:
        checked(library.moekit_cache_save, self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is None:
            self.save()
        else:
            self._last_save.detach()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Cache cannot be pickled; open the model with `memory=` instead")

    def __repr__(self) -> str:
        counters = self.counters
        return f"<moekit.Cache {counters.resident_bytes} of {counters.budget} bytes>"
