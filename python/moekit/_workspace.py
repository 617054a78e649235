"""One workspace for each Python thread, freed when the thread ends."""

import threading

from ._library import WorkspaceHandle, checked, library


class _Local(threading.local):
    def __init__(self) -> None:
        self.handle = WorkspaceHandle()
        self.threads = 0
        checked(library.moekit_workspace_create, self.handle)


_local = _Local()


def workspace(threads: int) -> WorkspaceHandle:
    """With 0 threads, a call runs on the count in its object's options."""
    if threads != _local.threads:
        checked(library.moekit_workspace_set_threads, _local.handle, threads)
        _local.threads = threads
    return _local.handle
