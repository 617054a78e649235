"""Copies of a host's module with made-up weights, on which its code can be tried.

The module's own weights would not do. They may not be loaded yet, and a gain that happens to be 1
would hide that it is applied at all.
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._layer_autograd import Tensors
from ._interface import class_of

MODULE_STATE = vars(nn.Module()).keys() - {"training"}
_COMPARABLE = (bool, int, float, str, type(None), list, tuple)
_SHIFT = 67  # elements from one expert's matrix to the next


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module._modules.items():
        if child is not None and name != "parametrizations":
            yield name, child


def settings_of(module: nn.Module) -> list[Any]:
    """Equal results mean that two modules differ only in their weights."""
    attributes = {
        name: value if isinstance(value, _COMPARABLE) else id(value)
        for name, value in vars(module).items()
        if name not in MODULE_STATE
    }
    config = dict(vars(module.config)) if "config" in attributes else None
    children = [(name, settings_of(child)) for name, child in _children(module)]
    return [class_of(module), attributes, config, children]


def twin_of(module: nn.Module, given: Tensors, make: Callable[[torch.Size], Tensor]) -> Any:
    """A copy that runs its class's own forward, on the `given` tensors and on others by `make`."""
    twin = object.__new__(class_of(module))
    vars(twin).update(vars(module), _parameters={}, _buffers={})
    twin._modules = {name: twin_of(child, {}, make) for name, child in _children(module)}
    names = *module._parameters, *module._buffers, *getattr(module, "parametrizations", ())
    for name in names:
        if name not in given:
            own = getattr(module, name)
            is_weight = own is not None and own.is_floating_point()
            twin._buffers[name] = make(own.shape) if is_weight else own
    twin._buffers.update(given)
    if "config" in vars(twin):
        twin.config = copy.copy(twin.config)
        # Not through the property, which would also set that of the shared sub-configs.
        vars(twin.config)["_experts_implementation_internal"] = "eager"
    return twin


def integers(rng: np.random.Generator, *shape: int) -> Tensor:
    """Their products add up without rounding in any order, so that large inputs cause no noise."""
    return torch.from_numpy(rng.integers(-8, 9, shape, np.int8)).float()


def stack(rng: np.random.Generator, shape: torch.Size, inputs: int) -> Tensor:
    """Different values for each expert, in the memory of one: they are windows on one array."""
    one = torch.empty(shape[1:], device="meta")
    values = integers(rng, one.numel() + shape[0] * _SHIFT)
    values *= 2.0 ** -(2 + round(math.log2(inputs) / 2))
    return values.as_strided(shape, (_SHIFT, *one.stride()))
