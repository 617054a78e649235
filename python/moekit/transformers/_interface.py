"""transformers' experts interface: the flags by which a module says how its weights are laid out,
and the two hooks by which it says what it computes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._layer_autograd import Tensors

Run = Callable[[Tensor, Tensor, Tensor], Tensor]  # from x, ids and routing weights to y


def class_of(module: nn.Module) -> Any:
    """peft adapts a parameter through a parametrisation, which replaces its module's class."""
    return type_before_parametrizations(module)


def is_used_by(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in ("has_gate", "is_transposed", "is_concatenated"))


def has_output_norm(experts: nn.Module) -> bool:
    return getattr(experts, "has_post_expert_norm", False)  # older releases lack the flag


def parameters_of(experts: Any) -> Tensors:
    """The projections' weights and biases."""
    projections = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    suffixes = ("", "_bias") if experts.has_bias else ("",)
    names = (name + suffix for name in projections for suffix in suffixes)
    return {name: getattr(experts, name) for name in names}


def split(experts: Any, parameters: Tensors) -> Tensors:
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


def activate(experts: Any, gate: Tensor, up: Tensor) -> Any:
    """The module's own activation, for inputs of [rows, intermediate size]."""
    if not experts.has_gate:
        return experts.act_fn(up)
    joined = torch.stack([gate, up], dim=1 if experts.is_concatenated else 2)
    return experts._apply_gate(joined.flatten(1))


def each_request(run: Run, rows: Tensor, ids: Tensor) -> Tensor:
    """Each expert's own output, [tokens, top_k, hidden], from its own input of that shape."""
    ones = rows.new_ones(ids.numel(), 1)
    return run(rows.flatten(0, 1), ids.reshape(-1, 1), ones).view(rows.shape)


def with_output_norm(experts: Any, run: Run, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """If the module norms each expert's output, its own code does that, and so can be trained."""
    if not has_output_norm(experts):
        return run(x, ids, weights)
    outputs = each_request(run, x[:, None].expand(-1, ids.shape[1], -1), ids)
    normed: Tensor = experts._apply_post_expert_norm(outputs.flatten(0, 1), ids.flatten())
    return (normed.view(outputs.shape) * weights[..., None]).sum(dim=1).to(x.dtype)
