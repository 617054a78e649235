"""`experts_implementation="moekit"`: a packed copy of weights that torch holds."""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import _torch
from .._errors import UnsupportedError
from .._layer import Layer
from .._matrix import Matrix
from . import _changes
from ._families import activation_of, stack_of

# Beside the modules and not in them, so that they copy, pickle and save as before.
_packed: WeakKeyDictionary[torch.nn.Module, tuple[object, Layer]] = WeakKeyDictionary()


def _projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _parameters(experts: Any) -> list[torch.Tensor]:
    suffixes = ("", "_bias") if experts.has_bias else ("",)
    return [
        getattr(experts, name + suffix) for name in _projections(experts) for suffix in suffixes
    ]


def _pack(experts: Any) -> Layer:
    def matrices(name: str, rows: slice = slice(None)) -> list[Matrix]:
        biases = getattr(experts, name + "_bias") if experts.has_bias else None
        return [
            Matrix(weights[rows], bias=None if biases is None else biases[expert, rows])
            for expert, weights in enumerate(stack_of(experts, name))
        ]

    first, last = _projections(experts)
    activation, limit = activation_of(experts)
    if not experts.has_gate:
        return Layer(up=matrices(first), down=matrices(last), activation=activation)
    width = stack_of(experts, last).shape[2]
    halves = (slice(width), slice(width, None))
    gate, up = halves if experts.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
    return Layer(
        gate=matrices(first, gate),
        up=matrices(first, up),
        down=matrices(last),
        activation=activation,
        limit=limit,
    )


def _current_layer(experts: Any) -> Layer:
    activation, parameters = activation_of(experts), _parameters(experts)
    if experts._is_expert_parallel or not all(parameter.is_cpu for parameter in parameters):
        raise UnsupportedError("moekit needs all of a layer's experts on this machine's CPU")
    state = activation, [_changes.stamp(parameter) for parameter in parameters]
    if experts not in _packed or _packed[experts][0] != state:
        _packed.pop(experts, None)  # first, so that two copies are never held
        _packed[experts] = state, _changes.reading(parameters, lambda: _pack(experts))
    return _packed[experts][1]


@torch.compiler.disable
def run_experts(
    experts: torch.nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    y = _current_layer(experts).experts(hidden_states, top_k_index, top_k_weights)
    if y.requires_grad or not _torch.needs_gradient(_parameters(experts)):
        return y
    return _torch.result(_torch.values("y", y), _parameters(experts)).to(y.dtype)
