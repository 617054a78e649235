"""The library's table of model families."""

import functools

from . import _structs
from ._library import checked, library


@functools.cache
def _model_types() -> frozenset[str]:
    types: set[str] = set()
    for index in range(library.moekit_family_count()):
        info = _structs.FamilyInfo()
        checked(library.moekit_family_describe, index, info)
        if info.refusal is None:
            types.update(info.model_types.decode().split())
    return frozenset(types)


def can_open(model_type: str) -> bool:
    """Whether the library reads the safetensors checkpoints of this model type."""
    return model_type.removesuffix("_text") in _model_types()
