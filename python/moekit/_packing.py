"""Writing packed files, and finding the one that a model uses."""

import os
from dataclasses import dataclass, fields
from pathlib import Path

from . import _structs
from ._library import ModelHandle, checked, encoded_path, library
from ._options import Options, to_struct


@dataclass(frozen=True)
class PackReport:
    bytes: int  # of the file
    matrices: int
    resumed: int  # matrices that an earlier, unfinished run had written
    uncalibrated: int  # quantised matrices for which the importance matrix has no data
    is_beside_model: bool  # its folder and its name let the model find it


def pack(
    model: ModelHandle,
    output: str | os.PathLike[str],
    imatrix: str | os.PathLike[str] | None,
    options: Options,
) -> PackReport:
    given = to_struct(options)
    struct = _structs.PackOptions(
        quantize=given.quantize,
        codebooks=given.codebooks,
        threads=given.threads,
        imatrix=None if imatrix is None else encoded_path(imatrix),
    )
    report = _structs.PackReport()
    checked(library.moekit_model_pack, model, encoded_path(output), struct, report)
    return PackReport(**{field.name: getattr(report, field.name) for field in fields(PackReport)})


def find(model: ModelHandle, options: Options) -> Path | None:
    info = _structs.PackedInfo()
    checked(library.moekit_model_find_packed, model, to_struct(options), info)
    return Path(os.fsdecode(info.path)) if info.path else None
