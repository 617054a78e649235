"""The RMS norms that a layer can have."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ._structs import NORMS


@dataclass(frozen=True, eq=False)
class Norm:
    """v / sqrt(mean(v ** 2) + epsilon) * (gain_offset + gain).

    `gain` is a vector, a `Matrix`, or None for a gain of 1. That of the routed experts' outputs may
    have a row for each expert. With `gain_first`, it multiplies v before the norm instead.
    """

    gain: Any = field(default=None, repr=False)
    _: KW_ONLY
    epsilon: float = 1e-6
    gain_offset: float = 0.0
    gain_first: bool = False


def named_norms(given: Iterable[Norm | None]) -> dict[str, Norm]:
    """Those that exist, from a value for each of `NORMS`."""
    norms = {name: norm for name, norm in zip(NORMS, given, strict=True) if norm is not None}
    for name, norm in norms.items():
        if not isinstance(norm, Norm):
            raise TypeError(f"{name} must be a moekit.Norm, not {type(norm).__name__}")
    return norms
