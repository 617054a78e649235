"""MoE layers as torch modules that can be trained, and the router's losses."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from . import _autograd, _layer_autograd, _layer_operator, _torch, ops
from ._call import is_traced
from ._errors import UnsupportedError
from ._in_place import InPlace, check_readable, readable
from ._keys import Keyed
from ._layer import Layer
from ._norm import Norm, named_norms
from ._operators import operator as custom_operator
from ._options import Options, to_struct
from ._renamed import old_attributes
from ._routing import Routing
from ._structs import NORMS, Activation, Part, Precision, value_of

__all__ = ["FrozenMoE", "MoE", "Routes", "balance_loss", "z_loss"]

# MoE's attributes that are keywords of `Layer`.
_SETTINGS = (
    *("routing", "activation", "limit", "shared_limit", "limit_after_activation"),
    *("alpha", "gate_cap", "up_cap"),
)


class Routes(NamedTuple):
    """How a call routed. The logits and the weights are float32, and have gradients."""

    logits: Tensor  # [..., experts], before the temperature
    ids: Tensor  # [..., top_k] in int32, best first
    weights: Tensor  # [..., top_k]


class _Routed(nn.Module):
    """Holds a routing rule. Its correction bias is a buffer, which load balancing may change."""

    correction_bias: Tensor | None

    def __init__(self, routing: Routing, device: Any = None) -> None:
        super().__init__()
        if not isinstance(routing, Routing):
            raise TypeError(f"routing must be a moekit.Routing, not {type(routing).__name__}")
        self.routing, bias = replace(routing, correction_bias=None), routing.correction_bias
        self.register_buffer(
            "correction_bias", None if bias is None else torch.tensor(bias, device=device)
        )


def _require_tensor(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch tensor, not {type(x).__name__}")


@old_attributes(width="intermediate_size", shared_width="shared_intermediate_size")
class MoE(_Routed, Keyed):
    """An MoE layer whose weights are ordinary parameters, which every call reads in place.

    With E experts and an intermediate size of I, the parameters are `router` [E, hidden], `gate`
    and `up` [E, I, hidden] and `down` [E, hidden, I]. The shared expert's have the prefix `shared_`
    and no first dimension, and `shared_router` is [1, hidden]. A bias has the suffix `_bias`. A
    parameter that the layer lacks is None. Sums are in float32, whatever the parameters' dtype.

    With a `latent_size` L, the routed experts have L in place of hidden, between `latent_in`
    [L, hidden] and `latent_out` [hidden, L]. The gain of a `Norm` is the first value of a parameter
    with that keyword's name.

    The parameters must be on the CPU, and those that need no gradient cost no work in backward.
    The rule's `correction_bias` becomes a buffer, which you may change between calls. `gated` is
    true by default, except for "relu_squared". The other keywords are those of `moekit.Layer` and
    `moekit.Options`, except that the precision cannot be "bf16".
    """

    # The defaults are also those of modules that were pickled without these attributes.
    latent_size = 0
    limit_after_activation = autocast = False
    alpha = gate_cap = up_cap = 0.0
    norms: Mapping[str, Norm] = MappingProxyType({})  # without their gains

    def __init__(
        self,
        hidden: int,
        intermediate_size: int,
        routing: Routing,
        *,
        activation: Activation = "swiglu",
        gated: bool | None = None,
        limit: float = 0.0,
        limit_after_activation: bool = False,
        alpha: float = 0.0,
        gate_cap: float = 0.0,
        up_cap: float = 0.0,
        latent_size: int = 0,
        router_norm: Norm | None = None,
        input_norm: Norm | None = None,
        output_norm: Norm | None = None,
        shared_output_norm: Norm | None = None,
        sum_norm: Norm | None = None,
        final_norm: Norm | None = None,
        bias: bool = False,
        router_bias: bool = False,
        shared_intermediate_size: int = 0,
        shared_limit: float = 0.0,
        shared_router: bool = False,
        recompute: bool = False,
        autocast: bool = False,
        precision: Precision = "f32",
        threads: int | None = None,
        isa: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(routing, device)
        value_of(Activation, activation, "activation")
        if min(map(operator.index, (hidden, intermediate_size, shared_intermediate_size + 1))) < 1:
            raise ValueError(
                "hidden and intermediate_size must be above 0, "
                "and shared_intermediate_size 0 or more"
            )
        if operator.index(latent_size) < 0:
            raise ValueError("latent_size must be 0 or more")
        if not (limit >= 0 and shared_limit >= 0):
            raise ValueError("an activation's limit must be 0 or more")
        if (shared_router or shared_limit) and not shared_intermediate_size:
            raise ValueError("shared_router and shared_limit need a shared_intermediate_size")
        self.hidden, self.intermediate_size = hidden, intermediate_size
        self.shared_intermediate_size = shared_intermediate_size
        self.activation, self.limit, self.shared_limit = activation, limit, shared_limit
        self.limit_after_activation, self.latent_size = limit_after_activation, latent_size
        self.alpha, self.gate_cap, self.up_cap = alpha, gate_cap, up_cap
        given = router_norm, input_norm, output_norm, shared_output_norm, sum_norm, final_norm
        norms = named_norms(given)
        self.norms = {name: replace(norm, gain=None) for name, norm in norms.items()}
        self.recompute, self.autocast = recompute, autocast
        self.options = Options(precision=precision, threads=threads, isa=isa)
        to_struct(self.options)
        self._names: list[str] = []

        def add(name: str, exists: object, has_bias: bool, *shape: int) -> None:
            for suffix, size, wanted in (("", shape, True), ("_bias", shape[:-1], has_bias)):
                self._names.append(name + suffix)
                self.register_parameter(name + suffix, None)
                if exists and wanted:
                    values = torch.empty(size, device=device, dtype=dtype)
                    setattr(self, name + suffix, nn.Parameter(values))

        add("router", True, router_bias, routing.experts, hidden)
        gated = activation != "relu_squared" if gated is None else gated
        for prefix, stack, size, width in (
            ("", [routing.experts], intermediate_size, latent_size or hidden),
            ("shared_", [], shared_intermediate_size, hidden),
        ):
            add(prefix + "gate", size and gated, bias, *stack, size, width)
            add(prefix + "up", size, bias, *stack, size, width)
            add(prefix + "down", size, bias, *stack, width, size)
        add("shared_router", shared_router, False, 1, hidden)
        add("latent_in", latent_size, bias, latent_size, hidden)
        add("latent_out", latent_size, bias, hidden, latent_size)
        self.reset_parameters()
        for name in NORMS:
            self._add_gain(name, norms[name].gain if name in norms else None)

    def _add_gain(self, name: str, gain: Any) -> None:
        self._names.append(name)
        self.register_parameter(name, None)
        if gain is not None:
            values = torch.as_tensor(gain).detach().to(self._tensors()["up"], copy=True)
            setattr(self, name, nn.Parameter(values))

    def _tensors(self) -> dict[str, Tensor]:
        # Read as attributes, since parametrisations and `functional_call` override those.
        tensors = {name: getattr(self, name) for name in self._names}
        return {name: each for name, each in tensors.items() if each is not None}

    def reset_parameters(self) -> None:
        """Each matrix starts as an nn.Linear would, and each norm with a gain of 1."""
        tensors = self._tensors()
        for name, tensor in tensors.items():
            if name in NORMS:
                nn.init.constant_(tensor, 1 - self.norms[name].gain_offset)
                continue
            bound = tensors[name.removesuffix("_bias")].shape[-1] ** -0.5
            nn.init.uniform_(tensor, -bound, bound)

    def _in_place(self, bias: Tensor | None) -> InPlace:
        keywords = {name: getattr(self, name) for name in _SETTINGS} | dict(self.norms)
        bias_values = None if bias is None else _torch.values("correction_bias", bias).copy()
        return InPlace(self, keywords | self.options, correction_bias=bias_values)

    def _pass(self, names: str, part: Part | None, bias: Any, parameters: Any) -> Any:
        for name, parameter in zip(names.split(), parameters, strict=True):
            check_readable(name, parameter)
        return _layer_autograd.Pass(self._in_place(bias), (*names.split(),), part, self.recompute)

    def forward(self, x: Tensor, token_ids: Any = None, *, return_routes: bool = False) -> Any:
        """y in the shape and dtype of x [..., hidden]; with `return_routes`, y and its `Routes`."""
        _require_tensor(x)
        run = self._run_operators if is_traced(x) else self._run
        y, routes = run(x, token_ids, readable(self._tensors()), return_routes)
        y = _torch.autocast(y) if self.autocast else y
        return (y, routes) if return_routes else y

    def _run(self, x: Tensor, token_ids: Any, parameters: Any, with_routes: bool) -> Any:
        y, *routes = _layer_autograd.run(
            self._in_place(self.correction_bias),
            parameters,
            x,
            token_ids,
            recompute=self.recompute,
            with_routing=with_routes,
        )
        if not with_routes:
            return y, None
        logits, ids, weights = routes
        return y, Routes(logits, ids, self.routing._with_backward(logits, ids, weights))

    def _run_operators(self, x: Tensor, token_ids: Any, parameters: Any, with_routes: bool) -> Any:
        y, logits = _layer_operator.run(
            self,
            x,
            token_ids,
            parameters=tuple(parameters.values()),
            bias=self.correction_bias,
            settings=" ".join(parameters),
            logits=self.routing.experts if with_routes else 0,
        )
        if not with_routes:
            return y, None
        return y, Routes(logits, *self.routing._choose(logits, token_ids, self.correction_bias))

    def extra_repr(self) -> str:
        shared = (
            f", shared {self.shared_intermediate_size}" if self.shared_intermediate_size else ""
        )
        return (
            f"{self.routing.top_k} of {self.routing.experts} experts, "
            f"{self.hidden} x {self.intermediate_size}{shared}, {self.activation}"
        )


class FrozenMoE(_Routed):
    """A layer's experts, frozen in any format, behind a trainable copy of its router.

    A layer with a `router_norm` is refused.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer.routing)
        if layer._rule.is_on:
            raise UnsupportedError("a router cannot be trained with resident_bonus or skip_below")
        if layer.info.has_router_norm:
            raise UnsupportedError("FrozenMoE cannot copy a router that has a router_norm")
        self.layer = layer
        weights, bias = map(torch.tensor, layer.router)
        self.router = nn.Parameter(weights)
        self.router_bias = nn.Parameter(bias) if bias.any() else None

    def forward(self, x: Tensor, token_ids: Any = None, *, return_routes: bool = False) -> Any:
        """As `MoE.forward`."""
        _require_tensor(x)
        bias = None if self.router_bias is None else self.router_bias.float()
        with torch.autocast(x.device.type, enabled=False):
            logits = nn.functional.linear(x.float(), self.router.float(), bias)
        ids, weights = self.routing._choose(logits, token_ids, self.correction_bias)
        y = self.layer.experts(x, ids, weights)
        return (y, Routes(logits, ids, weights)) if return_routes else y

    def extra_repr(self) -> str:
        return repr(self.layer)


Layers = Tensor | Sequence[Tensor]


def _rows(layers: Layers) -> Tensor:
    """Concatenates the tokens of all the layers."""
    listed = [layers] if isinstance(layers, Tensor) else layers
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in listed])


def _loss_and_gradient(
    rows: Tensor, ids: Tensor | None, top_k: int | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Of the balance loss, or of the z-loss if neither `ids` nor `top_k` is given."""
    chosen = top_k if ids is None else ids
    if chosen is None:
        loss, gradient = ops.z_loss(rows.detach(), mask)
    else:
        loss, gradient = ops.balance_loss(rows.detach(), chosen, mask)
    return rows.new_tensor(loss, dtype=torch.float32), gradient


def _fake_loss(rows: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return rows.new_empty((), dtype=torch.float32), rows.new_empty(rows.shape, dtype=torch.float32)


_loss_operator = custom_operator("router_loss")(_loss_and_gradient)
_loss_operator.register_fake(_fake_loss)
_loss_operator.register_autograd(
    lambda ctx, dloss, _: (dloss * ctx.saved_tensors[0], None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1].detach()),
)


def _loss(logits: Layers, ids: Tensor | None, top_k: int | None, mask: Tensor | None) -> Tensor:
    rows = _rows(logits)
    if mask is not None:
        mask = mask.flatten().repeat(1 if isinstance(logits, Tensor) else len(logits))
    if is_traced(rows):
        return cast(Tensor, _loss_operator(rows, ids, top_k, mask)[0])
    loss, gradient = _loss_and_gradient(rows, ids, top_k, mask)
    return _autograd.with_backward(loss, rows, torch.mul, gradient)


def balance_loss(logits: Layers, ids: Layers | int, mask: Tensor | None = None) -> Tensor:
    """Switch Transformer's load-balancing loss, of one layer's logits or of a sequence of them.

    `ids` are the chosen experts, or just top_k, which selects each token's highest logits as
    transformers does. `mask` has a value for each token of one layer, and 0 marks padding.
    """
    if isinstance(ids, int):
        return _loss(logits, None, ids, mask)
    return _loss(logits, _rows(ids), None, mask)


def z_loss(logits: Layers, mask: Tensor | None = None) -> Tensor:
    """ST-MoE's router z-loss: the mean of each token's squared logsumexp."""
    return _loss(logits, None, None, mask)
