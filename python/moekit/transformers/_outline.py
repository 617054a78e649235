"""Describes a module by constants alone, from which a module without weights can be made again.

torch.compile ties a graph to any module that is examined while it traces. If only an outline is
examined, the graph serves every layer that has the same one.
"""

from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ._twin import MODULE_STATE

Outline = tuple[type, dict[str, Any], dict[str, Any], dict[str, Any]]


def _constant(value: Any, omitted: list[Any]) -> Any:
    if isinstance(value, bool | int | float):
        return guard_scalar(value)  # a number that has changed once would be traced as a variable
    if type(value) in (list, tuple):
        return type(value)(_constant(each, omitted) for each in value)
    if value is None or isinstance(value, str):
        return value
    omitted.append(value)
    return None


def outline_of(module: Any, omitted: list[Any]) -> Outline:
    """Adds to `omitted` whatever the outline cannot hold. The module's config is left out too."""
    names = [name for name in vars(module) if name not in MODULE_STATE and name != "config"]
    attributes = {name: _constant(getattr(module, name), omitted) for name in names}
    shapes = {}
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        shapes[name] = None if tensor is None else _constant(tuple(tensor.shape), omitted)
        if tensor is not None and not tensor.is_floating_point():
            omitted.append(tensor)
    children = {
        name: outline_of(child, omitted)
        for name, child in module._modules.items()
        if child is not None
    }
    omitted += [child for child in module._modules.values() if hasattr(child, "config")]
    omitted += [name for name in children if name == "parametrizations"]
    return type(module), attributes, shapes, children


def module_of(outline: Outline) -> Any:
    kind, attributes, shapes, children = outline
    module: Any = object.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    for name, shape in shapes.items():
        module._buffers[name] = None if shape is None else torch.empty(shape, device="meta")
    module._modules.update({name: module_of(child) for name, child in children.items()})
    return module
