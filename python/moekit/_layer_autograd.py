"""A layer's forward and backward pass as one node of torch's autograd graph.

It imports torch, so it is imported on first use.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from . import _torch
from ._autograd import refuse_second_order
from ._gradients import new_gradient
from ._structs import Part
from ._tape import Tape

Tensors = dict[str, Tensor]


class Differentiable(Protocol):
    """The methods of `Layer` that record on a tape."""

    def __call__(self, x: Tensor, token_ids: Any, *, tape: Tape | None) -> Tensor: ...

    def experts(
        self, x: Tensor, ids: Any, weights: Any, *, part: Part, tape: Tape | None
    ) -> Tensor: ...


class Weights(Protocol):
    """Supplies the layer for a forward or backward pass."""

    def layer(self, parameters: Tensors) -> Differentiable: ...

    def split(self, parameters: Tensors) -> Tensors:
        """Views of the given parameters, named as in `Tape.backward`."""


@dataclass(frozen=True)
class Frozen:
    packed: Differentiable

    def layer(self, parameters: Tensors) -> Differentiable:
        return self.packed

    def split(self, parameters: Tensors) -> Tensors:
        return parameters


def places(parameters: Tensors) -> list[tuple[Any, ...]]:
    """Equal results mean that a layer over the parameters' memory is still valid."""
    return [
        (name, t.data_ptr(), t.untyped_storage().nbytes(), t.shape, t.stride(), t.dtype)
        for name, t in parameters.items()
    ]


@dataclass(frozen=True)
class Pass:
    weights: Weights
    names: tuple[str, ...]  # of the parameters
    part: Part | None  # None runs the router too, and `ids` are then token ids
    recompute: bool

    def run(
        self, tape: Tape | None, x: Tensor, ids: Any, routing_weights: Any, *rest: Tensor
    ) -> Tensor:
        layer = self.weights.layer(self.named(*rest))
        if self.part is None:
            return layer(x, ids, tape=tape)
        return layer.experts(x, ids, routing_weights, part=self.part, tape=tape)

    def named(self, *parameters: Any) -> dict[str, Any]:
        return dict(zip(self.names, parameters, strict=True))

    def record(self, anchor: Tensor, *inputs: Any) -> tuple[Tensor, Tape]:
        """Runs with a tape, and attaches that to the storage of `anchor`, which autograd saves.

        torch then frees the tape like any activation: after backward, or at once under activation
        checkpointing.
        """
        tape = Tape(recompute=self.recompute)
        y = self.run(tape, *inputs)
        vars(anchor.untyped_storage())["_moekit_tape"] = tape, places(self.named(*inputs[3:]))
        return y, tape

    def gradients(
        self, anchor: Tensor, inputs: Sequence[Any], needed: Sequence[bool], dy: Any, dlogits: Any
    ) -> list[Tensor | None]:
        """The float32 gradients of those `inputs` of `record` that are `needed`."""
        tape, taped_places = vars(anchor.untyped_storage()).get("_moekit_tape", (None, None))
        if taped_places != places(self.named(*inputs[3:])):  # saved-tensor hooks made copies
            tape = Tape(recompute=self.recompute)
            self.run(tape, *inputs)
        gradients = [
            torch.from_numpy(new_gradient(each.shape)) if is_needed else None
            for each, is_needed in zip(inputs, needed, strict=True)
        ]
        dx, _, drouting_weights, *rest = gradients
        trained = {name: each for name, each in self.named(*rest).items() if each is not None}
        views = {"x": dx, "routing_weights": drouting_weights, **self.weights.split(trained)}
        targets = {name: view.numpy() for name, view in views.items() if view is not None}
        tape._backward(torch.zeros_like(inputs[0]) if dy is None else dy, dlogits, targets)
        pairs = zip(gradients, inputs, strict=True)
        return [None if gradient is None else gradient.to(of.device) for gradient, of in pairs]


class _Taped(torch.autograd.Function):
    """Returns y, and if it ran the router also the logits, ids and routing weights."""

    @staticmethod
    def forward(context: Any, step: Pass, *inputs: Any) -> tuple[Tensor, ...]:
        anchor = torch.zeros(1, device="cpu")
        y, tape = step.record(anchor, *inputs)
        context.step = step
        context.save_for_backward(anchor, *inputs)
        context.set_materialize_grads(False)
        if step.part is not None:
            return (y,)
        logits, ids, weights = (torch.from_numpy(each).to(y.device) for each in tape.routing())
        context.mark_non_differentiable(ids, weights)
        return y, logits, ids, weights

    @staticmethod
    def backward(
        context: Any, dy: Tensor | None, dlogits: Tensor | None = None, *unused: None
    ) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        (anchor, *inputs), needed = context.saved_tensors, context.needs_input_grad[1:]
        return None, *context.step.gradients(anchor, inputs, needed, dy, dlogits)


def _as_tensor(value: Any) -> Tensor | None:
    return value if isinstance(value, Tensor | None) else torch.from_numpy(np.array(value))


def run(
    weights: Weights,
    parameters: Tensors,
    x: Tensor,
    ids: Any = None,
    routing_weights: Any = None,
    *,
    part: Part | None = None,
    recompute: bool = False,
    with_routing: bool = False,
) -> tuple[Tensor, ...]:
    """Returns the outputs of `_Taped`, or only y if nothing needs a tape."""
    inputs: tuple[Any, ...] = x, _as_tensor(ids), _as_tensor(routing_weights), *parameters.values()
    trains = _torch.needs_gradient(inputs)
    step = Pass(weights, tuple(parameters), part, recompute or not trains)
    return _Taped.apply(step, *inputs) if trains or with_routing else (step.run(None, *inputs),)
