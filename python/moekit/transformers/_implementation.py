"""`experts_implementation="moekit"`: torch's weights, packed for inference or trained in place."""

import json
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import _layer_autograd, _layer_operator, _torch
from .._call import is_traced
from .._errors import UnsupportedError
from .._in_place import InPlace, matrices, readable
from .._keys import Keyed
from .._layer import Layer
from .._layer_autograd import Frozen, Pass, Tensors, Weights
from .._structs import Part
from . import _changes, _interface, _outline
from ._comparison import examine


class _Kept:
    """What is kept for one module's weights.

    It lies on their storage, where an operator finds it without the module. The module can
    therefore still be copied, pickled and saved.
    """

    packed: tuple[object, Layer] | None = None


def _kept_for(parameters: Tensors) -> _Kept:
    first = next(iter(parameters.values()))
    by_offset: dict[Any, _Kept] = vars(first.untyped_storage()).setdefault("_moekit_kept", {})
    return by_offset.setdefault(first.storage_offset(), _Kept())


def _pack(settings: Any, parameters: Tensors) -> Layer:
    return Layer(**matrices(_interface.split(settings, parameters)), **settings.keywords)


def _packed(settings: Any, parameters: Tensors) -> Layer:
    tensors = list(parameters.values())
    state, kept = (settings, [*map(_changes.stamp, tensors)]), _kept_for(parameters)
    if kept.packed is None or kept.packed[0] != state:
        kept.packed = None  # first, so that two copies are never held
        kept.packed = state, _changes.reading(tensors, lambda: _pack(settings, parameters))
    return kept.packed[1]


def _weights(settings: Any, parameters: Tensors) -> Weights:
    for name, parameter in parameters.items():
        _torch.check_storage(name, parameter)
    # Another process may write to shared memory, and a packed copy could not notice that.
    if not settings.trains and not any(map(Tensor.is_shared, parameters.values())):
        return Frozen(_packed(settings, parameters))
    kept = _kept_for(parameters)
    kept.packed = None
    return InPlace(kept, settings.keywords, partial(_interface.split, settings))


def _settings_of(experts: Any, trains: bool) -> dict[str, Any]:
    """All that a pass needs to know besides the parameters' values."""
    parameters = _interface.parameters_of(experts)
    return {
        "keywords": examine(experts, parameters).keywords,
        "names": list(parameters),
        "is_transposed": experts.is_transposed,
        "is_concatenated": experts.is_concatenated,
        "trains": trains,
    }


@torch.compiler.assume_constant_result
def _settings_as_text(outline: _outline.Outline, config: Any, experts: Any, trains: bool) -> str:
    """Runs once, as torch.compile traces. `experts` is None if the outline says everything."""
    if experts is None:
        experts = _outline.module_of(outline)
        experts.config = config
    return json.dumps(_settings_of(experts, trains))


class _AnyModule(Keyed):
    """The operator's object for all modules, since transformers makes them without a key."""

    def _pass(self, text: str, part: Part, bias: None, tensors: list[Tensor]) -> Pass:
        settings = SimpleNamespace(**json.loads(text))
        parameters = dict(zip(settings.names, tensors, strict=True))
        return Pass(_weights(settings, parameters), tuple(parameters), part, recompute=False)


_any_module = _AnyModule()


def _run_operator(experts: Any, parameters: Tensors, trains: bool, *inputs: Tensor) -> Tensor:
    omitted: list[Any] = []
    outline = _outline.outline_of(experts, omitted)
    text = _settings_as_text(outline, experts.config, experts if omitted else None, trains)
    tensors = tuple(readable(parameters).values())
    y: Tensor = _layer_operator.run(
        _any_module, *inputs, part="routed", parameters=tensors, settings=text
    )[0]
    return y


def _run(experts: Any, *inputs: Tensor) -> Tensor:
    parameters = _interface.parameters_of(experts)
    is_spread = getattr(experts, "_is_expert_parallel", False)
    if is_spread or not all(each.is_cpu for each in parameters.values()):
        raise UnsupportedError("moekit needs all of a layer's experts on this machine's CPU")
    # Training mode counts even under no_grad, or a reentrant checkpoint would pack at every step.
    trains = experts.training or _torch.needs_gradient([*inputs, *parameters.values()])
    if is_traced(inputs[0]):
        return _run_operator(experts, parameters, trains, *inputs)
    weights = _weights(SimpleNamespace(**_settings_of(experts, trains)), parameters)
    read = {} if isinstance(weights, Frozen) else readable(parameters)
    return _layer_autograd.run(weights, read, *inputs, part="routed")[0]


def run_experts(
    experts: torch.nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    inputs = hidden_states, top_k_index, top_k_weights
    return _interface.with_output_norm(experts, partial(_run, experts), *inputs)
