"""The custom operator that stands for a layer's pass under torch.compile.

It imports torch, so it is imported on first use.
"""

from typing import Any, cast

import torch
from torch import Tensor

from . import _torch
from ._keys import Keyed, owner_of
from ._layer_autograd import Pass
from ._operators import as_tensor, operator, rows_like
from ._structs import Part


def _pass_of(key: Tensor, settings: str, part: str | None, bias: Any, parameters: Any) -> Pass:
    return cast(Pass, owner_of(key)._pass(settings, part, bias, parameters))


@operator("layer")
def _layer(
    key: Tensor,
    settings: str,
    part: str | None,
    bias: Tensor | None,
    x: Tensor,
    ids: Tensor | None,
    routing_weights: Tensor | None,
    parameters: list[Tensor],
    taped: bool,
    logits: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives y, that many logits for each token, and the tensor that holds the tape."""
    step, inputs = _pass_of(key, settings, part, bias, parameters), (x, ids, routing_weights)
    anchor, routed = torch.zeros(1, device="cpu"), rows_like(x, 0, torch.float32)
    with torch.no_grad():
        if not taped:
            return step.run(None, *inputs, *parameters).to(x.dtype), routed, anchor
        y, tape = step.record(anchor, *inputs, *parameters)
    if logits:
        routed = torch.from_numpy(tape.routing()[0]).to(x.device)
    return y.to(x.dtype), routed, anchor


@operator("layer_backward")
def _layer_backward(
    key: Tensor,
    settings: str,
    part: str | None,
    bias: Tensor | None,
    x: Tensor,
    ids: Tensor | None,
    routing_weights: Tensor | None,
    parameters: list[Tensor],
    anchor: Tensor | None,
    dy: Tensor,
    dlogits: Tensor | None,
    needed: list[bool],
) -> list[Tensor]:
    """Gives the gradients that are `needed`, of the arguments from x to the parameters."""
    if anchor is None:
        raise _torch.no_backward()
    step, inputs = _pass_of(key, settings, part, bias, parameters), (x, ids, routing_weights)
    with torch.no_grad():
        gradients = step.gradients(anchor, [*inputs, *parameters], needed, dy, dlogits)
    return [each for each in gradients if each is not None]


def _fake_layer(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, logits = arguments[4], arguments[-1]
    return x.new_empty(x.shape), rows_like(x, logits, torch.float32), x.new_empty(1, **_ANCHOR)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    pairs = zip([*arguments[4:7], *arguments[7]], arguments[-1], strict=True)
    return [each.new_empty(each.shape, dtype=torch.float32) for each, needed in pairs if needed]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    key, ctx.settings, ctx.part, bias, *tensors, parameters, taped, ctx.logits = inputs
    ctx.needed = [each is not None and each.requires_grad for each in (*tensors, *parameters)]
    ctx.save_for_backward(key, output[2] if taped else None, bias, *tensors, *parameters)
    ctx.mark_non_differentiable(output[2])


def _gradients(ctx: Any, dy: Tensor, dlogits: Tensor, danchor: Tensor) -> tuple[Any, ...]:
    key, anchor, *saved = ctx.saved_tensors
    forward = key, ctx.settings, ctx.part, *saved[:4], saved[4:]
    given = iter(_layer_backward(*forward, anchor, dy, dlogits if ctx.logits else None, ctx.needed))
    gradients = [next(given) if needed else None for needed in ctx.needed]
    return None, None, None, None, *gradients[:3], gradients[3:], None, None


_ANCHOR: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
_layer.register_fake(_fake_layer)
_layer_backward.register_fake(_fake_backward)
_layer.register_autograd(_gradients, setup_context=_save)


def run(
    owner: Keyed,
    x: Any,
    ids: Any = None,
    routing_weights: Any = None,
    *,
    part: Part | None = None,
    differentiable: bool = True,
    parameters: tuple[Tensor, ...] = (),
    bias: Tensor | None = None,
    settings: str = "",
    logits: int = 0,
) -> tuple[Any, Any]:
    """Gives y and the logits of `owner._pass(settings, part, bias, parameters)`."""
    inputs = x, as_tensor(ids), as_tensor(routing_weights)
    trains = any(each is not None and each.requires_grad for each in (*inputs, *parameters))
    taped = logits > 0 or (differentiable and trains and torch.is_grad_enabled())
    call = owner._key, settings, part, bias, *inputs, list(parameters), taped, logits
    y, routed, _ = _layer(*call)
    return y, routed
