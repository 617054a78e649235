"""The keyword options, for everything that takes them."""

import operator
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, cast

from . import _structs
from ._errors import UnsupportedError
from ._library import instruction_sets
from ._structs import MAX_THREADS, Precision, Quantize, value_of


class Options(TypedDict, total=False):
    precision: Precision
    quantize: Quantize
    threads: int | None
    isa: str | None
    device: Literal["cpu"]


NAMES = tuple(Options.__annotations__)


def to_struct(options: Options) -> _structs.Options:
    """Refuses a wrong name or value."""
    for name in options:
        if name not in NAMES:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(NAMES)}")
    threads, isa = options.get("threads"), options.get("isa")
    if threads is not None and not 1 <= operator.index(threads) <= MAX_THREADS:
        raise ValueError(f"threads must be None or from 1 to {MAX_THREADS}, not {threads}")
    if isa is not None and isa not in instruction_sets():
        known = ", ".join(map(repr, instruction_sets()))
        raise UnsupportedError(f"isa must be one of {known} on this machine, not {isa!r}")
    if str(device := options.get("device", "cpu")) != "cpu":
        raise UnsupportedError(f"device must be 'cpu', not {device!r}: moekit has no GPU code")
    return _structs.Options(
        precision=value_of(Precision, options.get("precision", "fast"), "precision"),
        quantize=value_of(Quantize, options.get("quantize"), "quantize"),
        threads=threads or 0,
        isa=isa and isa.encode(),
    )


def split(keywords: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Parts moekit's options, checked, from the keywords that are a host's."""
    options = cast(Options, {name: keywords[name] for name in NAMES if name in keywords})
    to_struct(options)
    return options, {name: value for name, value in keywords.items() if name not in NAMES}
