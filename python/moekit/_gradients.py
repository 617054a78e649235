"""Allocates gradients.

The system takes a third as long to clear fresh pages as moekit takes to compute their contents. So
a large gradient gets huge pages, and its memory is reused for the next step once it is dropped.
While that memory is idle, the system may reclaim it.
"""

import contextlib
import math
import mmap
import weakref

import numpy as np
from numpy.typing import NDArray

_LARGE = 32 << 20  # bytes; malloc already reuses smaller blocks
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_spares: dict[int, list[mmap.mmap]] = {}  # by size; a lock could deadlock in a finalizer


def _advise(memory: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only a hint
        memory.madvise(getattr(mmap, advice))


def _marks(memory: mmap.mmap) -> NDArray[np.uint8]:
    """One byte of each huge page. It reads 0 once the system has reclaimed that page."""
    return np.frombuffer(memory, np.uint8)[::_HUGE_PAGE]


def _keep(memory: mmap.mmap) -> None:
    _marks(memory)[:] = 1
    _advise(memory, "MADV_FREE")
    _spares.setdefault(len(memory), []).append(memory)


def _pages(size: int) -> mmap.mmap:
    try:
        memory = _spares[size].pop()
        if _marks(memory).all():  # a reclaimed page would come back as small pages
            return memory
    except LookupError:
        _spares.clear()  # the sizes have changed, and spares must not pile up
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"out of memory for a gradient of {size} bytes") from error
    _advise(memory, "MADV_HUGEPAGE")
    return memory


def new_gradient(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """An uninitialised array that is aligned to a cache line."""
    size = 4 * math.prod(shape)
    if size < _LARGE:
        room = np.empty(size + _CACHE_LINE, np.uint8)
        start = -room.ctypes.data % _CACHE_LINE
        return room[start : start + size].view(np.float32).reshape(shape)
    memory = _pages(size)
    array = np.frombuffer(memory, np.float32)  # the base of every view
    weakref.finalize(array, _keep, memory).atexit = False
    return array.reshape(shape)
