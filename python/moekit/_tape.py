"""What a forward pass keeps, and the backward pass."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from . import _structs
from ._call import Array, Call
from ._fork import RenewedLock
from ._gradients import new_gradient
from ._info import LayerInfo
from ._layer_base import LayerBase
from ._library import TapeHandle, checked, library


def _matrix_shapes(info: LayerInfo) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"router": (info.experts, info.hidden)}
    if info.has_shared_router:
        shapes["shared_router"] = 1, info.hidden
    if latent := info.latent_size:
        shapes |= {"latent_in": (latent, info.hidden), "latent_out": (info.hidden, latent)}
    for prefix, stack, intermediate_size, width in (
        ("", [info.experts], info.intermediate_size, latent or info.hidden),
        ("shared_", [], info.shared_intermediate_size, info.hidden),
    ):
        for name in get_args(_structs.Projection):
            if name in (info.shared_formats if prefix else info.formats):
                sizes = (width, intermediate_size) if name == "down" else (intermediate_size, width)
                shapes[prefix + name] = (*stack, *sizes)
    return shapes | {name + "_bias": shape[:-1] for name, shape in shapes.items()}


def _struct_of(targets: Mapping[str, NDArray[np.float32]]) -> _structs.Gradients:
    struct = _structs.Gradients()
    for name, array in targets.items():
        if name in ("x", "routing_weights", *_structs.NORMS):
            setattr(struct, name, array.ctypes.data)
            continue
        part, strides = getattr(struct, name.removesuffix("_bias")), (0, *array.strides)
        if name.endswith("_bias"):
            part.bias = array.ctypes.data
            part.bias_expert_stride, part.bias_stride = strides[-2:]
        else:
            part.weights = array.ctypes.data
            part.expert_stride, part.row_stride, part.column_stride = strides[-3:]
    return struct


class Tape:
    """Filled by `layer(x, tape=tape)` or `layer.experts(..., tape=tape)`, anew by each call.

    With `recompute` it leaves out the experts' activations, and `backward` computes them again.
    Do not change a trainable layer's arrays between the two passes. One step of training is:

        y = layer(x, tape=tape)
        gradients = tape.backward(dy, ["x", "router", "up"])
        up -= 0.1 * gradients["up"]
    """

    def __init__(self, *, recompute: bool = False) -> None:
        self._handle, self._lock = TapeHandle(), RenewedLock()
        self._layer: LayerBase | None = None
        self._leading: tuple[int, ...] = ()
        self._top_k = 0
        checked(library.moekit_tape_create, bool(recompute), self._handle)

    @property
    def bytes(self) -> int:
        with self._lock:
            return int(library.moekit_tape_bytes(self._handle))

    def _fill(
        self, function: Any, layer: LayerBase, call: Call[Any], top_k: int, *arguments: object
    ) -> None:
        with self._lock:
            self._layer = None
            layer._run(function, call, self._handle, *arguments)
            self._layer, self._leading, self._top_k = layer.__copy__(), call.leading, top_k

    def _taped_layer(self) -> LayerBase:
        if self._layer is None:
            raise ValueError("the tape holds no forward pass: call layer(x, tape=tape) first")
        return self._layer

    def routing(self) -> tuple[NDArray[np.float32], NDArray[np.int32], NDArray[np.float32]]:
        """The logits [..., experts], and ids and weights [..., top_k], of a whole layer's pass."""
        with self._lock:
            logits = np.empty((*self._leading, self._taped_layer().info.experts), np.float32)
            ids = np.empty((*self._leading, self._top_k), np.int32)
            weights, tokens = np.empty(ids.shape, np.float32), int(np.prod(self._leading))
            checked(library.moekit_tape_routing, self._handle, tokens, logits, ids, weights)
        return logits, ids, weights

    def backward(
        self, dy: Array, wanted: Iterable[str] = ("x",), *, dlogits: Any = None
    ) -> dict[str, Array]:
        """The float32 gradients of what is `wanted`, given the gradient of the output.

        The names are "x", "routing_weights", those of `Layer`'s matrices, each also with "_bias",
        and those of the norms whose gains you gave. `dlogits` is the gradient that auxiliary losses
        give the logits.
        """
        with self._lock:
            info, targets = self._taped_layer().info, {}
            shapes = {
                "x": (*self._leading, info.hidden),
                "routing_weights": (*self._leading, self._top_k),
                **_matrix_shapes(info),
                **self._taped_layer()._gain_shapes,
            }
            for name in [wanted] if isinstance(wanted, str) else wanted:
                if name not in shapes:
                    raise ValueError(f"the layer has no {name!r}, only {', '.join(shapes)}")
                targets[name] = new_gradient(shapes[name])
            call = self._backward(dy, dlogits, targets)
        return {name: call.result(array) for name, array in targets.items()}

    def _backward(
        self, dy: Array, dlogits: Any, targets: Mapping[str, NDArray[np.float32]]
    ) -> Call[Array]:
        """Writes the gradients into `targets`. Those of matrices may have any strides."""
        layer, call = self._taped_layer(), Call(dy)
        rows = call.floats("dy", dy, (*self._leading, layer.info.hidden))
        if dlogits is not None:
            dlogits = call.floats("dlogits", dlogits, (*self._leading, layer.info.experts))
        inputs = self._handle, rows, dlogits, rows.size // layer.info.hidden
        layer._run(library.moekit_backward, call, *inputs, _struct_of(targets))
        return call

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Tape cannot be pickled or copied")
