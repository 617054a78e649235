"""One budget of memory for the experts of many layers."""

import itertools
import os
import weakref
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from . import _structs
from ._library import CacheHandle, checked, encoded_path, int64, library

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Counters:
    """A hit or a miss is one expert in one call, however many tokens use it."""

    budget: int
    expert_bytes: int  # the memory that all its layers' experts would take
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
    """Parses a budget. The result 0 stands for the automatic one."""
    if memory is None:
        return 0
    parsed = np.zeros(1, np.int64)
    text = memory if isinstance(memory, str) else str(int64(memory))
    checked(library.moekit_parse_memory, text.encode().replace(b"\0", b"?"), parsed)
    return int(parsed[0])


class _Progress:
    """How much of a C cache has been saved, and its last counters once it is freed."""

    def __init__(self) -> None:
        self.saved_uses = 0  # hits and misses when its files were last written
        self.final: Counters | None = None

    def mark_saved(self, counters: Counters) -> None:
        self.saved_uses = counters.hits + counters.misses

    def save(self, handle: CacheHandle) -> None:
        counters = counters_of(handle)
        checked(library.moekit_cache_save, handle)
        self.mark_saved(counters)

    def save_if_used(self, handle: CacheHandle) -> None:
        """An idle cache, such as that of a model that failed to open, must not replace a trace.

        In a forked child the counters read 0, so it saves nothing.
        """
        counters = counters_of(handle)
        if counters.hits + counters.misses > self.saved_uses:
            self.save(handle)

    def finish(self, handle: CacheHandle) -> None:
        self.final = counters_of(handle)
        self.save_if_used(handle)


class SharedCache:
    """The C cache, held by its `Cache` and by its layers. It saves when the last of them goes."""

    def __init__(self, options: _structs.CacheOptions, progress: _Progress) -> None:
        self.handle = CacheHandle()
        self.indices = itertools.count()
        checked(library.moekit_cache_create, options, self.handle)
        weakref.finalize(self, progress.finish, self.handle)


class Cache:
    """Holds as many experts as `memory` allows, and reads the others when they are needed.

    `memory` is bytes, text such as "8G" or "unlimited", or None for most of what is free, less
    `reserve` bytes. An existing `profile` warms the cache. The profile and the `trace` are written
    by `save` and `close`, at the end of a `with` block, when the cache is freed, and at exit.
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
        self._progress = _Progress()
        self._held: SharedCache | None = SharedCache(options, self._progress)
        self._while_in_use = weakref.ref(self._held)  # after `close`, its layers may keep it

    @property
    def _shared(self) -> SharedCache:
        if self._held is None:
            raise ValueError("this Cache is closed")
        return self._held

    def _next_index(self) -> int:
        """The number in profiles and traces for a layer that comes from no checkpoint."""
        return next(self._shared.indices)

    @property
    def counters(self) -> Counters:
        """The current counters, or the final ones if the cache has been freed."""
        shared = self._while_in_use()
        return counters_of(shared.handle) if shared else cast(Counters, self._progress.final)

    def save(self) -> None:
        if shared := self._while_in_use():  # or else it saved when it was freed
            self._progress.save(shared.handle)

    def _save_if_used(self) -> None:
        if shared := self._while_in_use():
            self._progress.save_if_used(shared.handle)

    def close(self) -> None:
        """Saves its files, and frees it as soon as it has no layers. No new layer can join it."""
        try:
            self._save_if_used()
        finally:
            self._held = None

    def _closed_copy(self) -> Self:
        """For a closed owner, which should still give counters but not keep the cache alive."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _held=None)
        return twin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is None:
            self.save()
        elif issubclass(failure, Exception):  # a failed run leaves no files
            self._progress.mark_saved(self.counters)
        else:  # an interruption, such as Ctrl-C or sys.exit(), keeps the calls that finished
            self._save_if_used()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Cache cannot be pickled; open the model with `memory=` instead")

    def __repr__(self) -> str:
        counters = self.counters
        return f"<moekit.Cache {counters.resident_bytes} of {counters.budget} bytes>"
