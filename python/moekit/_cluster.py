"""A model's experts over the memory of several machines, through mpi4py."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from . import _structs
from ._library import ClusterHandle, checked, int64, library


@dataclass(frozen=True)
class ClusterInfo:
    ranks: int
    machines: int
    unequal_bits: bool  # some server has used another instruction set than the leader
    round_trips: int  # times that the leader asked any servers to compute, and waited
    bytes_sent: int
    bytes_received: int
    seconds_waited: float  # with nothing left to compute
    shares: tuple[float, ...]  # of the experts, by rank; zeros until the first layer is made


def _transport_dir() -> bytes | None:
    """A wheel's data goes to the root of the environment, above lib/python3.N/site-packages."""
    for root in Path(library._name).parents[3:5]:
        if (folder := root / "libexec" / "moekit").joinpath("transport.c").exists():
            return os.fsencode(folder)
    return None


def options_for(comm: Any, **fields: Any) -> _structs.ClusterOptions:
    try:
        from mpi4py import MPI
    except ModuleNotFoundError as error:
        raise ImportError("a cluster needs mpi4py: pip install 'moekit[mpi]'") from error
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm must be an mpi4py.MPI.Intracomm, not {type(comm).__name__}")
    return _structs.ClusterOptions(
        transport_dir=_transport_dir(), communicator=comm.py2f(), has_communicator=True, **fields
    )


@contextmanager
def ending_all_on_failure() -> Iterator[None]:
    """At exit mpi4py waits for all ranks, which would be forever. This makes it end them."""
    try:
        yield
    except BaseException:
        from mpi4py.run import set_abort_status

        set_abort_status(1)
        raise


class Cluster:
    """Rank 0's hold on the other ranks, which run `moekit serve MODEL` or `moekit.serve`.

    Give it to `moekit.open` or `from_pretrained` as `cluster`. Every rank then holds a share of
    each layer's experts, in proportion to its memory, and results have the bits of one process. A
    rank that is silent for `timeout` seconds is lost, and calls then raise OSError. The servers end
    when it is closed or freed, or at exit.

    MPI has no authentication or encryption: use it only on a network that you trust.
    """

    def __init__(self, comm: Any = None, *, timeout: float | None = None) -> None:
        options = options_for(comm, timeout=timeout or 0)
        self._handle, self._comm = ClusterHandle(), comm
        with ending_all_on_failure():
            checked(library.moekit_cluster_create, options, self._handle)
        self._finish = weakref.finalize(self, _close, self._handle, os.getpid())

    @property
    def info(self) -> ClusterInfo:
        struct = _structs.ClusterInfo()
        library.moekit_cluster_describe(self._handle, struct)
        shares = (library.moekit_cluster_share(self._handle, rank) for rank in range(struct.ranks))
        return ClusterInfo(**struct.values(), shares=tuple(shares))

    def _budget(self, reserve: int) -> int:
        return int(library.moekit_cluster_budget(self._handle, int64(reserve)))

    def close(self) -> None:
        """Lets the servers end, after which its layers fail. Raises OSError if a rank is lost."""
        self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Cluster cannot be pickled, nor can a model that has one")

    def __repr__(self) -> str:
        return f"<moekit.Cluster of {self.info.ranks} ranks>"


def _close(handle: ClusterHandle, process: int) -> None:
    if process == os.getpid():
        with ending_all_on_failure():
            checked(library.moekit_cluster_close, handle)
