"""Routing that favours the experts that are in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _fork, _structs
from ._call import Call
from ._options import Options, to_rule


@dataclass(frozen=True)
class RoutingStats:
    """How much `resident_bonus` and `skip_below` changed routing. `+` sums over layers."""

    tokens: int = 0
    changed_tokens: int = 0
    picks: int = 0  # the experts that unmodified routing would have chosen
    replaced: int = 0
    skipped: int = 0
    lost_weight: float = 0.0  # the replaced and skipped picks' fraction of the weight, summed

    def __add__(self, other: "RoutingStats") -> "RoutingStats":
        return RoutingStats(
            **{name: value + vars(other)[name] for name, value in vars(self).items()}
        )


Departure = RoutingStats  # its old name, which existing pickles use too


class Rule:
    """A layer's settings for this routing, and its statistics so far."""

    def __init__(self, options: Options, experts: int) -> None:
        self.struct = to_rule(options)
        self.is_on: bool = self.struct.bonus > 0 or self.struct.skip_below > 0
        self.routing_stats = RoutingStats()
        if options.get("resident") is not None:
            call: Call[Any] = Call(None)
            ids = call.integers("resident", options["resident"], np.int64).ravel()
            if ((ids < -1) | (ids >= experts)).any():
                raise ValueError(f"resident must hold ids below {experts}")
            self._resident = np.isin(np.arange(experts), ids)
            self.struct.resident = self._resident.ctypes.data

    def count(self, struct: _structs.RoutingStats) -> None:
        with _fork.lock:
            self.routing_stats += RoutingStats(**struct.values())
