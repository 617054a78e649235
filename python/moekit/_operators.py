"""The custom operators that stand for matmuls, routing and losses under torch.compile.

Each finds its object by a key, and then does what an eager call does. Eager calls do not pay for
torch's dispatcher. This module imports torch, so it is imported on first use.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._keys import Keyed, make_keys_with, owner_of


def operator(name: str) -> Callable[[Callable[..., Any]], Any]:
    """The work is done on the host, where a CUDA graph would not repeat it."""
    return torch.library.custom_op(
        f"moekit::{name}", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
    )


def _new_key(number: int) -> Tensor:
    with torch.inference_mode(False):  # or autograd could not save it
        return torch.tensor([number], device="cpu")


make_keys_with(_new_key)


def as_tensor(value: Any) -> Tensor | None:
    return None if value is None else torch.as_tensor(value)


def rows_like(x: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns), dtype=dtype)


@operator("matmul")
def _matmul(key: Tensor, x: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    y: Tensor = owner_of(key)._multiply(x.detach())
    return y.to(dtype)


@operator("matmul_backward")
def _matmul_backward(key: Tensor, dy: Tensor, inputs: int) -> Tensor:
    dx: Tensor = owner_of(key)._multiply_backward(dy.detach())
    return dx


def _save_matmul(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.inputs = inputs[1].shape[-1]


def _matmul_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return None, _matmul_backward(*ctx.saved_tensors, dy, ctx.inputs), None, None


_matmul.register_fake(lambda key, x, outputs, dtype: rows_like(x, outputs, dtype))
_matmul_backward.register_fake(lambda key, dy, inputs: rows_like(dy, inputs, torch.float32))
_matmul.register_autograd(_matmul_gradients, setup_context=_save_matmul)


def matmul(owner: Keyed, x: Any, outputs: int, dtype: torch.dtype | None = None) -> Any:
    """The owner's `_multiply`, in float32 by default. `_multiply_backward` is its gradient."""
    return _matmul(owner._key, x, outputs, dtype or torch.float32)


@operator("route")
def _route(
    key: Tensor, values: Tensor, token_ids: Tensor | None, bias: Tensor | None, top_k: int
) -> tuple[Tensor, Tensor]:
    routes: tuple[Tensor, Tensor] = owner_of(key)._choose(values.detach(), token_ids, bias)
    return routes


@operator("route_backward")
def _route_backward(key: Tensor, values: Tensor, ids: Tensor, dweights: Tensor) -> Tensor:
    dvalues: Tensor = owner_of(key)._choose_backward(values.detach(), ids, dweights.detach())
    return dvalues


def _fake_route(key: Tensor, values: Tensor, token_ids: Any, bias: Any, top_k: int) -> Any:
    return rows_like(values, top_k, torch.int32), rows_like(values, top_k, torch.float32)


def _save_route(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:2], output[0])


def _route_gradients(ctx: Any, dids: None, dweights: Tensor) -> tuple[Tensor | None, ...]:
    return None, _route_backward(*ctx.saved_tensors, dweights), None, None, None


_route.register_fake(_fake_route)
_route_backward.register_fake(lambda key, v, *rest: rows_like(v, v.shape[-1], torch.float32))
_route.register_autograd(_route_gradients, setup_context=_save_route)


def route(owner: Keyed, values: Any, token_ids: Any, top_k: int, bias: Tensor | None = None) -> Any:
    """The owner's `_choose`, whose gradient is `_choose_backward`. `bias` replaces the rule's."""
    return _route(owner._key, values, as_tensor(token_ids), bias, top_k)


@operator("residual")
def _residual(key: Tensor, layer: Tensor, streams: Tensor, token_ids: Tensor | None) -> Tensor:
    updated: Tensor = owner_of(key)(streams.detach(), owner_of(layer), token_ids)
    return updated


_residual.register_fake(lambda key, layer, streams, token_ids: streams.new_empty(streams.shape))


def residual(owner: Keyed, layer: Keyed, streams: Any, token_ids: Any) -> Any:
    return _residual(owner._key, layer._key, streams, as_tensor(token_ids))
