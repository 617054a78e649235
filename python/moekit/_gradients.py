"""Memory for gradients. Clearing fresh pages takes a third as long as computing their contents.

So large ones get huge pages, and those of a gradient that was dropped serve the next step's. In
between the system may take them back.
"""

import contextlib
import math
import mmap
import weakref

import numpy as np
from numpy.typing import NDArray

_LARGE = 32 << 20  # bytes; malloc reuses less by itself
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_spares: dict[int, list[mmap.mmap]] = {}  # by size; no lock, which a finalizer could find held


def _advise(memory: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only a hint
        memory.madvise(getattr(mmap, advice))


def _marks(memory: mmap.mmap) -> NDArray[np.uint8]:
    """A byte of each huge page, which reads 0 once the system has taken the page."""
    return np.frombuffer(memory, np.uint8)[::_HUGE_PAGE]


def _keep(memory: mmap.mmap) -> None:
    _marks(memory)[:] = 1
    _advise(memory, "MADV_FREE")
    _spares.setdefault(len(memory), []).append(memory)


def _pages(size: int) -> mmap.mmap:
    try:
        memory = _spares[size].pop()
        if _marks(memory).all():  # or else it would come back in small pages
            return memory
    except LookupError:
        _spares.clear()  # the sizes have changed, and spares must not pile up
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"out of memory for a gradient of {size} bytes") from error
    _advise(memory, "MADV_HUGEPAGE")
    return memory


def new_gradient(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Not cleared, and aligned to a cache line."""
    size = 4 * math.prod(shape)
    if size < _LARGE:
        room = np.empty(size + _CACHE_LINE, np.uint8)
        start = -room.ctypes.data % _CACHE_LINE
        return room[start : start + size].view(np.float32).reshape(shape)
    memory = _pages(size)
    array = np.frombuffer(memory, np.float32)  # the base of every view
    weakref.finalize(array, _keep, memory).atexit = False
    return array.reshape(shape)
