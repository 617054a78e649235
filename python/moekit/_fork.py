"""Locks that a forked child never finds held by a thread that it does not have."""

import os
import sys
import threading
import weakref

# For short critical sections. A fork waits for it, so the child never sees one half done.
lock = threading.RLock()


class RenewedLock:
    """A reentrant lock for calls too long for a fork to wait for. A child gets a new one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _renewed.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_renewed: weakref.WeakSet[RenewedLock] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    lock.release()
    for each in _renewed:
        each._lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=_after_fork_in_child
    )
