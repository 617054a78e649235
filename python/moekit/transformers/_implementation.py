"""`experts_implementation="moekit"`: torch's weights, packed for inference or trained in place."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import _layer_autograd, _torch
from .._errors import UnsupportedError
from .._in_place import InPlace, matrices, readable
from .._layer import Layer
from . import _changes, _interface
from ._comparison import examine

# Kept outside the modules, so that a module can still be copied, pickled and saved.
_packed: WeakKeyDictionary[torch.nn.Module, tuple[object, Layer]] = WeakKeyDictionary()


def _pack(experts: Any) -> Layer:
    parameters = _interface.parameters_of(experts)
    keywords = examine(experts, parameters).keywords
    return Layer(**matrices(_interface.split(experts, parameters)), **keywords)


def _current_layer(experts: Any, keywords: dict[str, Any], parameters: list[torch.Tensor]) -> Layer:
    state = keywords, [_changes.stamp(parameter) for parameter in parameters]
    if experts not in _packed or _packed[experts][0] != state:
        _packed.pop(experts, None)  # first, so that two copies are never held
        _packed[experts] = state, _changes.reading(parameters, lambda: _pack(experts))
    return _packed[experts][1]


def _run(experts: Any, *inputs: torch.Tensor) -> torch.Tensor:
    parameters = _interface.parameters_of(experts)
    is_spread = getattr(experts, "_is_expert_parallel", False)
    if is_spread or not all(each.is_cpu for each in parameters.values()):
        raise UnsupportedError("moekit needs all of a layer's experts on this machine's CPU")
    for name, parameter in parameters.items():
        _torch.check_storage(name, parameter)
    keywords = examine(experts, parameters).keywords
    # Training mode counts even under no_grad, or a reentrant checkpoint would pack at every step.
    trains = experts.training or _torch.needs_gradient([*inputs, *parameters.values()])
    # Another process may write to shared memory, and a packed copy could not notice that.
    if not trains and not any(map(torch.Tensor.is_shared, parameters.values())):
        return _current_layer(experts, keywords, list(parameters.values())).experts(*inputs)
    _packed.pop(experts, None)
    weights = InPlace(experts, keywords, partial(_interface.split, experts))
    return _layer_autograd.run(weights, readable(parameters), *inputs, part="routed")[0]


@torch.compiler.disable
def run_experts(
    experts: torch.nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    inputs = hidden_states, top_k_index, top_k_weights
    return _interface.with_output_norm(experts, partial(_run, experts), *inputs)
