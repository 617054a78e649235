"""Finds which of moekit's activations a function of the host's is.

Limits and other constants are measured, since the attributes that hold them have a different name
and meaning in each family.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._layer import Layer

Floats = NDArray[np.float32]
Function = Callable[[Floats, Floats], Floats]  # of gate and up, element by element
Keywords = dict[str, Any]  # of `Layer`

_TINY, _HUGE = 2.0**-20, 2.0**40  # below and beyond any limit or cap
_EITHER_WAY = ("relu_squared", "gelu_tanh", "relu")  # with a gate or without

# Close steps where activations bend, and wide ones out to where any limit has taken hold.
_FAR = 1.5 * 2.0 ** np.arange(3, 17)
_STEPS = np.concatenate([np.arange(-16, 17) / 4, [-6, 6, -1e-2, 1e-2], _FAR, -_FAR]).astype("f4")
_GATES, _UPS = np.meshgrid(_STEPS, _STEPS)
_NEAR = np.abs(_STEPS) <= 4


def elementwise(activate: Callable[[Tensor, Tensor], Tensor], width: int) -> Function:
    """Lets `activate`, which takes rows of that width, take arrays of any shape."""

    def function(gate: Floats, up: Floats) -> Floats:
        shape = -(-up.size // width), width
        rows = activate(*(torch.from_numpy(np.resize(each, shape)) for each in (gate, up)))
        return rows.float().numpy().ravel()[: up.size].reshape(up.shape)

    return function


def _constant(measured: float) -> float:
    """Without float32's noise; 0, which means none, if nothing held the value back."""
    return float(f"{measured:.6g}") if 0 < measured < _HUGE / 2 else 0.0


def _gated_candidates(function: Function) -> Iterator[Keywords]:
    def at(gate: float, up: float) -> np.float64:
        return np.float64(function(np.array([gate], "f4"), np.array([up], "f4"))[0])

    if at(1, 0) != 0:  # only this activation adds 1 to up
        limit = _constant(at(1, _HUGE) / at(1, 0) - 1)
        gate = min(1, limit or 1)
        sigmoid = at(gate, 0) / gate
        alpha = _constant(np.log(sigmoid / (1 - sigmoid)) / gate)
        yield {"activation": "gpt_oss_glu", "limit": limit, "alpha": alpha}
        return
    limit = _constant(at(1, _HUGE) / at(1, _TINY) * _TINY)
    for activation in ("swiglu", *_EITHER_WAY):
        yield {"activation": activation, "limit": limit}
        if limit:
            yield {"activation": activation, "limit": limit, "limit_after_activation": True}
    yield {"activation": "situ", "gate_cap": _constant(at(_HUGE, _TINY) / _TINY), "up_cap": limit}


def is_that_of(layer: Layer, function: Function) -> bool:
    gates, ups = (_GATES, _UPS) if layer.info.gated else (_GATES, _GATES)
    got, wanted = layer.activate(gates if layer.info.gated else None, ups), function(gates, ups)
    # Where an activation tends to 0, only the error beside its larger values means anything.
    usual = np.abs(wanted[:, _NEAR]).max(axis=1, keepdims=True)
    error, bound = np.abs(got - wanted), 2e-5 * np.abs(wanted) + 2e-6 * usual
    return bool((error <= bound).all()) and math.isfinite(bound.max())


def identify(function: Function, gated: bool) -> Keywords | None:
    one = np.ones((1, 1, 1), np.float32)
    with np.errstate(all="ignore"):
        ungated = ({"activation": activation} for activation in _EITHER_WAY)
        for keywords in _gated_candidates(function) if gated else ungated:
            layer = Layer(gate=one if gated else None, up=one, down=one, threads=1, **keywords)
            if is_that_of(layer, function):
                return keywords
    return None
