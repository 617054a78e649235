"""One workspace for each Python thread, freed when the thread ends."""

import atexit
import threading

from . import _interrupts
from ._library import WorkspaceHandle, checked, library


def _new_workspace(threads: int) -> WorkspaceHandle:
    handle = WorkspaceHandle()
    checked(library.moekit_workspace_create, handle)
    checked(library.moekit_workspace_set_threads, handle, threads)
    return handle


class _Local(threading.local):
    def __init__(self) -> None:
        self.handle = _new_workspace(0)
        self.threads = 0
        if threading.current_thread() is threading.main_thread():  # the one that handles signals
            library.moekit_set_interrupt_check(_interrupts.check, None)


_local = _Local()
atexit.register(library.moekit_set_interrupt_check, _interrupts.Check(), None)


def workspace(threads: int) -> WorkspaceHandle:
    """With 0 threads, a call runs on the count in its object's options."""
    if _interrupts.in_handler():  # the interrupted call is still using the thread's workspace
        return _new_workspace(threads)
    if threads != _local.threads:
        checked(library.moekit_workspace_set_threads, _local.handle, threads)
        _local.threads = threads
    return _local.handle
