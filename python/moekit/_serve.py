"""A server of a cluster."""

import os
from typing import Any, Literal

from . import _model
from ._cache import to_bytes
from ._cluster import ending_all_on_failure, options_for
from ._library import checked, library
from ._options import Options, to_struct
from ._structs import Codebooks


def serve(
    path: str | os.PathLike[str],
    comm: Any = None,
    *,
    memory: int | str | None = None,
    threads: int | None = None,
    isa: str | None = None,
    codebooks: Codebooks = "auto",
    packed: str | os.PathLike[str] | Literal[False] | None = None,
    unequal_bits: bool = False,
) -> None:
    """`moekit serve` for a script that all ranks run. Returns when rank 0 closes its `Cluster`.

    `path` is as for `moekit.open`. With `unequal_bits`, this rank uses its own instruction set even
    if the leader has another.
    """
    options = options_for(comm, unequal_bits=unequal_bits)
    with ending_all_on_failure():
        options.memory = to_bytes(memory)
        for_layers = to_struct(
            Options(threads=threads, isa=isa, codebooks=codebooks, packed=packed)
        )
        with _model.open(path) as model:
            checked(library.moekit_cluster_serve, model._handle, options, for_layers)
