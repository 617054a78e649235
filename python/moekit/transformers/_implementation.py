"""`experts_implementation="moekit"`: torch's weights, packed for inference or trained in place."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import _layer_autograd, _torch
from .._errors import UnsupportedError
from .._in_place import InPlace, matrices, readable
from .._layer import Layer
from .._layer_autograd import Tensors
from . import _changes
from ._families import activation_of

# Kept outside the modules, so that a module can still be copied, pickled and saved.
_packed: WeakKeyDictionary[torch.nn.Module, tuple[object, Layer]] = WeakKeyDictionary()


def _parameters(experts: Any) -> Tensors:
    projections = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    suffixes = ("", "_bias") if experts.has_bias else ("",)
    names = (name + suffix for name in projections for suffix in suffixes)
    parameters = {name: getattr(experts, name) for name in names}
    if experts._is_expert_parallel or not all(each.is_cpu for each in parameters.values()):
        raise UnsupportedError("moekit needs all of a layer's experts on this machine's CPU")
    return parameters


def _split(experts: Any, parameters: Tensors) -> Tensors:
    """Views of the given parameters, as [experts, outputs, inputs] and with moekit's names."""
    views = {}
    for name, tensor in parameters.items():
        projection, _, suffix = name.partition("_proj")
        stack = tensor.mT if experts.is_transposed and not suffix else tensor
        if projection != "gate_up":
            views[projection + suffix] = stack
        elif experts.is_concatenated:
            views["gate" + suffix], views["up" + suffix] = stack.chunk(2, dim=1)
        else:
            views["gate" + suffix], views["up" + suffix] = stack[:, 0::2], stack[:, 1::2]
    return views


def _keywords(experts: Any) -> dict[str, Any]:
    return dict(zip(("activation", "limit"), activation_of(experts), strict=True))


def _pack(experts: Any) -> Layer:
    return Layer(**matrices(_split(experts, _parameters(experts))), **_keywords(experts))


def _current_layer(experts: Any) -> Layer:
    keywords, parameters = _keywords(experts), list(_parameters(experts).values())
    state = keywords, [_changes.stamp(parameter) for parameter in parameters]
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
    inputs = hidden_states, top_k_index, top_k_weights
    keywords, parameters = _keywords(experts), _parameters(experts)
    for name, parameter in parameters.items():
        _torch.check_storage(name, parameter)
    # Training mode counts even under no_grad, or a reentrant checkpoint would pack at every step.
    trains = experts.training or _torch.needs_gradient([*inputs, *parameters.values()])
    # Another process may write to shared memory, and a packed copy could not notice that.
    if not trains and not any(map(torch.Tensor.is_shared, parameters.values())):
        return _current_layer(experts).experts(*inputs)
    _packed.pop(experts, None)
    weights = InPlace(experts, keywords, partial(_split, experts))
    return _layer_autograd.run(weights, readable(parameters), *inputs, part="routed")[0]
