"""An MoE layer, and its stages."""

import functools
from collections.abc import Iterable
from typing import Any, Protocol, Self, Unpack, cast
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from . import _device, _fork, _info, _routing, _structs
from ._borrowed import Borrower
from ._cache import Cache, Counters, counters_of
from ._call import Array, Call, autograd_side, is_on_cuda, is_traced, needs_gradient, torch_side
from ._device_cache import DeviceCache
from ._errors import UnsupportedError
from ._layer_base import LayerBase
from ._library import LayerHandle, ModelHandle, checked, library
from ._linear import Linear
from ._matrix import tensors_in
from ._norm import Norm, named_norms
from ._options import (
    Options,
    cache_key,
    device_cache_key,
    device_of,
    new_cache,
    to_struct,
    without_trace,
)
from ._own_weights import OwnWeights, as_stack
from ._resident import RoutingStats, Rule
from ._routing import Routing
from ._structs import Activation, Part, Projection, value_of
from ._tape import Tape


class Checkpoint(Protocol):
    """What a layer needs from the `Model` that it comes from."""

    @property
    def _handle(self) -> ModelHandle: ...

    @property
    def _layers(self) -> "WeakSet[Layer]": ...

    def _cache_for(self, options: Options) -> Cache | None: ...

    def _device_cache_for(self, options: Options) -> DeviceCache | None: ...


@functools.cache
def cuda_side() -> Any:
    with _fork.lock:
        from . import _cuda
    return _cuda


@functools.cache
def _layer_autograd_side() -> Any:
    with _fork.lock:
        from . import _layer_autograd
    return _layer_autograd


class Layer(LayerBase):
    """An MoE layer, from `Model.layer` or over weights of your own.

    `gate`, `up` and `down` have one matrix an expert: an array [experts, outputs, inputs], or a
    sequence of arrays or of `Matrix`. The weights are packed now, and only a layer with a cache,
    `device_cache`, `device_memory` or reference precision reads the arrays again. Without a
    `router`, only the stages after routing work. include/moekit/layer.h gives the formula with
    every optional part.

    A `trainable` layer packs no matrix of floats: every call reads the current values of the
    arrays, and of `routing.correction_bias`.

    A layer that goes on reading torch tensors looks at them before each call. It is made again if
    one has moved, as after `share_memory_()`, or has been written in place under a cache or
    `device_memory`, and it then loses its pins and earlier tapes. It cannot see a write through
    `.data` or NumPy. A tensor with a new shape or dtype, or whose memory is gone, raises
    ValueError. No other thread may move a tensor during a call.

    Under torch's autograd, the layer itself, `logits` and `route` pass gradients to x, and
    `experts` to x and the weights. `backward()` raises NotImplementedError after any other call,
    after `logits` or `route` behind a `router_norm`, with lossy routing, and with a `device` that
    has no `device_cache`. The same four calls are operators under torch.compile, unless they are
    given `out` or `tape`. A compiled graph does not keep its layers alive, and cannot be exported.

    With `device="cuda"`, the layer itself, `route` and `experts` take CUDA tensors, and queue their
    work on torch's current stream. Tensors on any other device are copied to the host and back.
    To capture a CUDA graph, first make the same call on the same stream. Keep the layer and the
    calling thread alive as long as the graph, and replay it on that stream, because it shares
    their scratch memory. Replays are not counted in `routing_stats`.
    """

    _bare: bool  # of a checkpoint's layer

    def __init__(
        self,
        *,
        up: Iterable[Any],
        down: Iterable[Any],
        gate: Iterable[Any] | None = None,
        router: Any = None,
        routing: Routing | None = None,
        shared_up: Any = None,
        shared_down: Any = None,
        shared_gate: Any = None,
        shared_router: Any = None,
        activation: Activation = "swiglu",
        limit: float = 0.0,
        shared_limit: float = 0.0,
        limit_after_activation: bool = False,
        alpha: float = 0.0,
        gate_cap: float = 0.0,
        up_cap: float = 0.0,
        latent_in: Any = None,
        latent_out: Any = None,
        router_norm: Norm | None = None,
        input_norm: Norm | None = None,
        output_norm: Norm | None = None,
        shared_output_norm: Norm | None = None,
        sum_norm: Norm | None = None,
        final_norm: Norm | None = None,
        identity_experts: int = 0,
        weight_on_input: bool = False,
        trainable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        routed = {"gate": gate, "up": up, "down": down}
        stacks = {name: as_stack(stack) for name, stack in routed.items() if stack is not None}
        singles = {
            "router": router,
            "shared_gate": shared_gate,
            "shared_up": shared_up,
            "shared_down": shared_down,
            "shared_router": shared_router,
            "latent_in": latent_in,
            "latent_out": latent_out,
        }
        norms = router_norm, input_norm, output_norm, shared_output_norm, sum_norm, final_norm
        if router is not None and routing is None:
            raise TypeError("a router needs a routing rule")
        weights = OwnWeights(
            stacks,
            {name: value for name, value in singles.items() if value is not None},
            named_norms(norms),
            routing or Routing(len(stacks["up"]) + identity_experts, 1),
            identity_experts,
            trainable,
        )
        fields = {
            "activation": value_of(Activation, activation, "activation"),
            "limit": limit,
            "shared_limit": shared_limit,
            "limit_after_activation": limit_after_activation,
            "alpha": alpha,
            "gate_cap": gate_cap,
            "up_cap": up_cap,
            "weight_on_input": weight_on_input,
        }
        to_struct(options)
        key = cache_key(options)
        cache = options.get("cache") if key is None else new_cache(key)
        if (device_key := device_cache_key(options)) is not None:
            options = options | {"device_cache": DeviceCache(device_key[0], device_key[1] or None)}
        struct = to_struct(options, cache, options.get("device_cache"))
        index = 0 if cache is None else cache._next_index()

        def create() -> tuple[LayerHandle, object]:
            handle, sources = weights.create(struct, index=index, **fields)
            if not struct.cache:
                checked(library.moekit_layer_load, handle)
            elif tensors_in(weights.given()):  # a profile starts reads; see `_end_prefetch`
                checked(library.moekit_layer_wait, handle)
            return handle, sources

        cached = cache is not None
        self._create_from(weights.given(), create, options, cached=cached, trainable=trainable)
        self._describe(None, cache)
        self._gain_shapes = {name: np.shape(gain) for name, gain in weights.gains().items()}

    @classmethod
    def _from_model(
        cls, model: Checkpoint, index: int, options: Options, bare: bool = False
    ) -> Self:
        handle, layer, source = LayerHandle(), cls.__new__(cls), model._handle
        to_struct(options)
        cache = model._cache_for(options)
        create = library.moekit_model_bare_layer if bare else library.moekit_model_layer
        struct = to_struct(options, cache, model._device_cache_for(options))
        checked(create, source, index, struct, handle)
        layer._bare, layer._gain_shapes = bare, {}
        layer._hold(handle, options)
        layer._describe((model, index), cache)
        with _fork.lock:
            model._layers.add(layer)
        return layer

    @classmethod
    def _of_model(cls, model: Checkpoint, index: int, options: Options, bare: bool = False) -> Self:
        """Unpickles a layer. Existing pickles refer to this name, and may lack `bare`."""
        return cls._from_model(model, index, without_trace(options), bare)

    def _describe(self, origin: tuple[Checkpoint, int] | None, cache: Cache | None) -> None:
        struct = _structs.LayerInfo()
        library.moekit_layer_describe(self._handle, struct)
        self._info = _info.from_struct(struct)
        self._origin = origin
        self._cache = cache and cache._shared  # which saves its files when the last layer goes
        self._rule = Rule(self._options, struct.experts)
        self._device = _device.parse(device_of(self._options))
        on_cpu = not self._device or self._options.get("device_cache") is not None
        self._differentiable = on_cpu and not (self._rule.is_on or self._options.get("cluster"))

    def close(self) -> None:
        super().close()
        self._origin = self._cache = None

    @property
    def routing(self) -> Routing:
        """A copy of the layer's rule and tables."""
        handle = self._handle
        return _routing.from_struct(library.moekit_layer_routing(handle).contents)

    @property
    def router(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Copies of the router's weights [experts, hidden] and its bias, or zeros for no bias."""
        weights = np.empty((self._info.experts, self._info.hidden), np.float32)
        bias = np.empty(self._info.experts, np.float32)
        checked(library.moekit_layer_read_router, self._handle, weights, bias)
        return weights, bias

    def load(self) -> None:
        """Reads every expert now instead of on first use; with a cache, as many as fit."""
        checked(library.moekit_layer_load, self._handle)

    def _load_routed(self) -> None:
        """Loads only the routed experts, for a host that runs the shared one. A cache streams."""
        if self.counters is None or self._options.get("cluster"):
            checked(
                library.moekit_layer_load_experts, self._handle, value_of(Part, "routed", "part")
            )

    @property
    def counters(self) -> Counters | None:
        """The counters of this layer's cache, which cover all its layers; None without one."""
        handle = self._handle
        cache = library.moekit_layer_cache(handle)
        return counters_of(cache) if cache else None

    def count(self) -> Counters:
        """The same as `counters`, but without a cache it gives the layer's own."""
        struct = _structs.CacheCounters()
        library.moekit_layer_read_counters(self._handle, struct)
        return Counters(**struct.values())

    @property
    def routing_stats(self) -> RoutingStats:
        """What `resident_bonus` and `skip_below` have changed so far."""
        return self._rule.routing_stats

    departure = routing_stats  # its old name

    def resident(self) -> NDArray[np.int64]:
        """The ids of the experts that are in memory, or on its device if it has one."""
        flags = np.empty(self._info.experts, np.bool_)
        checked(library.moekit_layer_resident, self._handle, flags)
        return np.flatnonzero(flags)

    def prefetch(self, ids: Any) -> None:
        """Starts reading these experts, as far as the cache has room, and returns at once."""
        self._with_ids(library.moekit_layer_prefetch, ids)
        self._end_prefetch()

    def prefetch_for(self, x: Array, token_ids: Any = None) -> None:
        """Prefetches the experts that the router picks for x, e.g. the previous layer's input."""
        call = Call(x)
        inputs = call.rows("x", self._info.hidden), call.token_ids(token_ids), call.tokens
        try:
            self._run(library.moekit_layer_prefetch_for, call, *inputs)
        finally:  # an interrupted call may have started some reads
            self._end_prefetch()

    def _end_prefetch(self) -> None:
        """A tensor may move once the call returns, so none is read in the background."""
        if isinstance(self._held, Borrower):
            checked(library.moekit_layer_wait, self._handle)

    def pin(self, ids: Any) -> None:
        """Loads these experts and keeps them until `unpin`."""
        self._with_ids(library.moekit_layer_pin, ids)

    def unpin(self, ids: Any) -> None:
        self._with_ids(library.moekit_layer_unpin, ids)

    def place(self, uses: Any = None) -> None:
        """Under `device_memory`: puts the most used experts on the device.

        `uses` is [experts], or None for what the layer has counted. No other call may use the layer
        meanwhile.
        """
        call: Call[Any] = Call(None)
        if uses is not None:
            uses = call.integers("uses", uses, np.int64, (self._info.experts,))
        checked(library.moekit_device_place, self._handle, uses)

    def _with_ids(self, function: Any, ids: Any) -> None:
        call: Call[Any] = Call(None)
        listed = call.integers("ids", ids, np.int32)
        checked(function, self._handle, listed, listed.size)

    def _is_for_autograd(self, out: object, tape: Tape | None, *inputs: object) -> bool:
        if tape is not None and not isinstance(tape, Tape):
            raise TypeError(f"tape must be a moekit.Tape, not {type(tape).__name__}")
        if tape is not None and self._rule.is_on:
            raise UnsupportedError("a tape cannot be combined with resident_bonus or skip_below")
        if out is not None or tape is not None:
            return False
        return is_traced(inputs[0]) or (needs_gradient(*inputs) and self._differentiable)

    def _under_autograd(self, *inputs: Any, part: Part | None = None) -> Any:
        if is_traced(inputs[0]):
            from . import _layer_operator

            trains = self._differentiable
            return _layer_operator.run(self, *inputs, part=part, differentiable=trains)[0]
        side, recompute = _layer_autograd_side(), self._options.get("recompute", False)
        return side.run(side.Frozen(self), {}, *inputs, part=part, recompute=recompute)[0]

    def _pass(self, settings: str, part: Part | None, *unused: object) -> Any:
        side = _layer_autograd_side()
        return side.Pass(side.Frozen(self), (), part, self._options.get("recompute", False))

    def _end_uploads(self) -> None:
        if self._options.get("device_cache") is not None:
            self._end_prefetch()

    def _finish(self, y: Any, out: object) -> Any:
        if not is_traced(y):
            self._end_uploads()
        return self._autocast(y, out)

    def _stays_on_device(self, x: object, tape: Tape | None = None) -> bool:
        return tape is None and is_on_cuda(x) and self._is_beside(x)

    def __call__(
        self, x: Array, token_ids: Any = None, *, out: Array | None = None, tape: Tape | None = None
    ) -> Array:
        """The whole layer, for x [..., hidden]. `token_ids` [...] are for layers that need them."""
        return cast(Array, self._finish(self._forward(x, token_ids, out, tape), out))

    def _forward(self, x: Array, token_ids: Any, out: Array | None, tape: Tape | None) -> Array:
        if self._is_for_autograd(out, tape, x):
            return cast(Array, self._under_autograd(x, token_ids))
        if self._stays_on_device(x, tape):
            return cast(Array, cuda_side().forward(self, x, token_ids, out))
        if self._rule.is_on:
            return self.experts(x, *self.route(x, token_ids), out=out)
        call = Call(x)
        rows = call.rows("x", self._info.hidden)
        inputs = rows, call.token_ids(token_ids), call.tokens
        y = call.output(out, rows.shape, may_be=rows)
        if tape is None:
            self._run(library.moekit_forward, call, *inputs, y)
        else:
            tape._fill(library.moekit_tape_forward, self, call, self._info.top_k, *inputs, y)
        return call.activations(y, out)

    def logits(self, x: Array) -> Array:
        """The router's logits, [..., experts] in float32, before the temperature is applied."""
        if is_traced(x):
            from . import _operators

            return cast(Array, _operators.matmul(self, x, self._info.experts))
        call = Call(x)
        rows = call.rows("x", self._info.hidden)
        logits = call.empty(self._info.experts)
        self._run(library.moekit_logits, call, rows, call.tokens, logits)
        if not needs_gradient(x) or self._info.has_router_norm:
            return call.result(logits)
        backward = self.__copy__()._multiply_backward
        return cast(Array, autograd_side().with_backward(call.result(logits), x, backward))

    _multiply = logits

    def _multiply_backward(self, dlogits: Array) -> Array:
        if self._info.has_router_norm:
            raise torch_side().no_backward()
        return Linear(self.router[0], threads=self._options.get("threads")).backward(dlogits)

    def _choose(self, x: Array, token_ids: Any, bias: None) -> tuple[Array, Array]:
        return self.route(x, token_ids)

    def _choose_backward(self, x: Array, ids: Array, dweights: Array) -> Array:
        if not self._differentiable:
            raise torch_side().no_backward()
        return self._multiply_backward(self.routing.backward(self.logits(x), ids, dweights))

    def route(self, x: Array, token_ids: Any = None) -> tuple[Array, Array]:
        """Each token's experts (int32), best first, and their weights (float32): [..., top_k]."""
        if is_traced(x):
            from . import _operators

            return cast(tuple[Array, Array], _operators.route(self, x, token_ids, self._info.top_k))
        if self._is_for_autograd(None, None, x):
            return self.routing(self.logits(x), token_ids)
        if self._stays_on_device(x):
            return cast(tuple[Array, Array], cuda_side().route(self, x, token_ids))
        call = Call(x)
        inputs = call.rows("x", self._info.hidden), call.token_ids(token_ids), call.tokens
        ids, weights = call.empty(self._info.top_k, dtype=np.int32), call.empty(self._info.top_k)
        if self._rule.is_on:
            stats, rule = _structs.RoutingStats(), self._rule.struct
            self._run(library.moekit_route_resident, call, rule, *inputs, ids, weights, stats)
            self._rule.count(stats)
        else:
            self._run(library.moekit_route, call, *inputs, ids, weights)
        return call.result(ids), call.result(weights)

    def experts(
        self,
        x: Array,
        ids: Any = None,
        weights: Any = None,
        *,
        part: Part = "all",
        out: Array | None = None,
        tape: Tape | None = None,
    ) -> Array:
        """Runs the experts, and sums their outputs by the routing `weights`.

        `ids` and `weights` are [..., top_k], and an id of -1 is skipped. With `part="shared"`,
        neither is needed.
        """
        return cast(Array, self._finish(self._experts(x, ids, weights, part, out, tape), out))

    def _experts(
        self, x: Array, ids: Any, weights: Any, part: Part, out: Array | None, tape: Tape | None
    ) -> Array:
        if part == "shared":
            ids = weights = None
        elif part in ("all", "routed") and (ids is None or weights is None):
            raise TypeError("the routed experts need ids and weights")
        if self._is_for_autograd(out, tape, x, weights):
            return cast(Array, self._under_autograd(x, ids, weights, part=part))
        which = value_of(Part, part, "part")
        if self._stays_on_device(x, tape):
            return cast(Array, cuda_side().experts(self, x, ids, weights, which, out))
        call = Call(x)
        rows = call.rows("x", self._info.hidden)
        if part == "shared":
            routes: tuple[Any, Any, int] = None, None, 0
        else:
            ids = call.integers("ids", ids, np.int32, call.shape(None))
            routes = ids, call.floats("weights", weights, ids.shape), ids.shape[-1]
        y = call.output(out, rows.shape, may_be=rows)
        arguments = which, rows, call.tokens, *routes, y
        if tape is None:
            self._run(library.moekit_experts, call, *arguments)
        else:
            tape._fill(library.moekit_tape_experts, self, call, routes[2], *arguments)
        return call.activations(y, out)

    def shared_weights(self, x: Array) -> Array:
        """The factor of each token's shared expert, [...] in float32."""
        call = Call(x)
        rows = call.rows("x", self._info.hidden)
        weights = call.empty()
        self._run(library.moekit_shared_weights, call, rows, call.tokens, weights)
        return call.result(weights)

    def grouped_matmul(
        self, x: Array, offsets: Any, projection: Projection, *, out: Array | None = None
    ) -> Array:
        """Multiplies x[offsets[e] : offsets[e + 1]] by that projection of expert e, for every e."""
        which, info = value_of(Projection, projection, "projection"), self._info
        sizes = (info.latent_size or info.hidden, info.intermediate_size)
        columns, outputs = reversed(sizes) if projection == "down" else sizes
        call = Call(x)
        rows = call.floats("x", x, (None, columns))
        offsets = call.integers("offsets", offsets, np.int64, (info.experts + 1,))
        if offsets[0] != 0 or offsets[-1] != len(rows):
            raise ValueError(
                f"offsets must run from 0 to x's {len(rows)} rows, "
                f"not from {offsets[0]} to {offsets[-1]}"
            )
        y = call.output(out, (len(rows), outputs))
        self._run(library.moekit_grouped_matmul, call, which, rows, offsets, y)
        return call.activations(y, out)

    grouped_product = grouped_matmul  # its old name

    def activate(self, gate: Array | None, up: Array, *, out: Array | None = None) -> Array:
        """The routed experts' activation. `gate` is None if they have none."""
        if (gate is None) == self._info.gated:
            raise TypeError(f"{self._info.activation} takes {'a' if gate is None else 'no'} gate")
        call = Call(up)
        ups = call.floats("up", up)
        gates = None if gate is None else call.floats("gate", gate, ups.shape)
        h = call.output(out, ups.shape, may_be=ups)
        checked(library.moekit_activate, self._handle, gates, ups, ups.size, h)
        return call.activations(h, out)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._origin is None:
            return super().__reduce__()
        return Layer._of_model, (*self._origin, self._options, self._bare)

    def __repr__(self) -> str:
        info = self._info
        return (
            f"<moekit.Layer {info.top_k} of {info.experts} experts, "
            f"{info.hidden} x {info.intermediate_size}, {info.formats['up']}>"
        )


def total_counters(layers: Iterable[Layer]) -> Counters:
    """Layers that share a cache count once."""
    parts = {library.moekit_layer_cache(layer._handle).value or layer: layer for layer in layers}
    counted = [vars(layer.count()) for layer in parts.values()]
    sums = {name: sum(each[name] for each in counted) for name in Counters.__annotations__}
    return Counters(**sums | {"budget": min(sums["budget"], 2**63 - 1)})
