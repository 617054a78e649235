"""Attaches a backward function to a result. It imports torch, so it is imported on first use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def refuse_second_order() -> None:
    # With once_differentiable, a gradient penalty would silently count as a constant.
    if torch.is_grad_enabled():
        raise NotImplementedError("moekit has no double backward: create_graph must be False")


class _GivenBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, results: list[Tensor], backward: Any, x: Tensor, *saved: Tensor
    ) -> Tensor:
        context.gradient_of = backward
        context.save_for_backward(*saved)
        return results[0]  # passed in a list, so that autograd does not treat it as an input

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        saved = context.saved_tensors
        return None, None, context.gradient_of(dy, *saved), *[None] * len(saved)


def with_backward(y: Tensor, x: Tensor, backward: Callable[..., Any], *saved: Tensor) -> Tensor:
    """Records y as a function of x. The gradient of x is `backward(dy, *saved)`."""
    result: Tensor = _GivenBackward.apply(
        [y.detach()], backward, x, *(each.detach() for each in saved)
    )
    return result
