"""The small trainable model whose experts are multilayer perceptrons."""

import ctypes
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _structs
from ._call import Array, Call
from ._fork import RenewedLock
from ._library import MlpHandle, MlpTapeHandle, checked, encoded_path, int64, library
from ._options import Options, to_struct
from ._renamed import old_attributes, old_keywords
from ._resource import Resource
from ._workspace import workspace

Arrays = Mapping[str, NDArray[np.float32]]


@old_attributes(slots="top_k")
@dataclass(frozen=True)
class MlpInfo:
    input: int
    hidden: int
    output: int
    hidden_layers: int
    experts: int
    top_k: int
    epsilon: float
    renormalize: bool


def _options_struct(options: Options) -> _structs.Options:
    struct = to_struct(options)
    for name, value in options.items():
        if name not in ("precision", "threads", "isa") and value not in (None, "cpu"):
            raise TypeError(f"an Mlp takes precision, threads and isa, but no {name}")
    return struct


class Mlp(Resource[MlpHandle]):
    """A softmax router over MLP experts, drawn from a seed or read by `Mlp.open`.

    Threads may run it at once, but `MlpTape.backward` and `step` change it, and need exclusive use.
    It takes arrays and CPU tensors, but is no part of torch's autograd. One step of training is:

        y = mlp(x, tape=tape)
        tape.backward(2 * (y - target) / y.size)
        mlp.step(lr=1e-3)
    """

    @old_keywords(slots="top_k")
    def __init__(
        self,
        input: int,
        output: int,
        *,
        hidden: int = 128,
        hidden_layers: int = 2,
        experts: int = 4,
        top_k: int = 2,
        renormalize: bool = False,
        epsilon: float = 1e-5,
        seed: int = 0,
        **options: Unpack[Options],
    ) -> None:
        spec = _structs.MlpSpec(
            input=int64(input),
            hidden=int64(hidden),
            output=int64(output),
            hidden_layers=int64(hidden_layers),
            experts=int64(experts),
            top_k=int64(top_k),
            epsilon=epsilon,
            renormalize=renormalize,
        )
        self._make(library.moekit_mlp_create, options, spec, int64(seed))

    @classmethod
    def open(cls, path: str | os.PathLike[str], **options: Unpack[Options]) -> Self:
        mlp = cls.__new__(cls)
        mlp._make(library.moekit_mlp_open, options, encoded_path(path))
        return mlp

    def _make(self, function: Any, options: Options, *arguments: object) -> None:
        handle, spec = MlpHandle(), _structs.MlpSpec()
        checked(function, *arguments, _options_struct(options), handle)
        self._hold(handle, options)
        library.moekit_mlp_describe(handle, spec)
        self._info = MlpInfo(*(getattr(spec, name) for name in MlpInfo.__annotations__))

    @property
    def info(self) -> MlpInfo:
        return self._info

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes config.json and model.safetensors atomically. AdamW's state is not saved."""
        checked(library.moekit_mlp_save, self._handle, encoded_path(folder))

    def __call__(self, x: Array, *, tape: "MlpTape | None" = None) -> Array:
        """[..., output] from x [..., input]."""
        return self.forward(x, tape=tape)[0]

    def forward(self, x: Array, *, tape: "MlpTape | None" = None) -> tuple[Array, Array]:
        """The output, and the routing weights [..., experts] with 0 for experts not chosen."""
        call = Call(x)
        rows = call.rows("x", self._info.input)
        y, gates = call.empty(self._info.output), call.empty(self._info.experts)
        handles = self._handle, call.workspace(self._options)
        if tape is None:
            checked(library.moekit_mlp_forward, *handles, rows, call.tokens, y, gates)
        else:
            with tape._lock:
                tape._mlp, function = None, library.moekit_mlp_tape_forward
                checked(function, *handles, tape._handle, rows, call.tokens, y, gates)
                tape._mlp, tape._leading = self, call.leading
        return call.activations(y), call.result(gates)

    def route(self, x: Array) -> tuple[Array, Array]:
        """Each token's experts (int32), best first, and their weights (float32): [..., top_k]."""
        call = Call(x)
        rows = call.rows("x", self._info.input)
        ids, weights = call.empty(self._info.top_k, dtype=np.int32), call.empty(self._info.top_k)
        handles = self._handle, call.workspace(self._options)
        checked(library.moekit_mlp_route, *handles, rows, call.tokens, ids, weights)
        return call.result(ids), call.result(weights)

    def _views(self, field: str) -> Arrays:
        handle, parameter, views = self._handle, _structs.MlpParameter(), {}
        for index in range(library.moekit_mlp_parameter_count(handle)):
            checked(library.moekit_mlp_parameter_at, handle, index, parameter)
            memory = (ctypes.c_float * parameter.count).from_address(getattr(parameter, field))
            vars(memory)["owner"] = handle  # an array may outlive the model
            shape = (parameter.rows, parameter.columns) if parameter.columns else (parameter.rows,)
            views[parameter.name.decode()] = np.ctypeslib.as_array(memory).reshape(shape)
        return MappingProxyType(views)

    @cached_property
    def parameters(self) -> Arrays:
        """Writable views of the parameters, named as in a saved file."""
        return self._views("values")

    @cached_property
    def gradients(self) -> Arrays:
        """Views of the gradients, named like `parameters`. Each backward pass adds to them."""
        return self._views("gradient")

    def clear_gradients(self) -> None:
        library.moekit_mlp_clear_gradients(self._handle)

    def step(
        self,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        """One step of `torch.optim.AdamW`, with its keywords. It also clears the gradients."""
        beta1, beta2 = betas
        adamw = _structs.Adamw(
            learning_rate=lr, beta1=beta1, beta2=beta2, epsilon=eps, weight_decay=weight_decay
        )
        checked(library.moekit_mlp_step, self._handle, workspace(0), adamw)

    def close(self) -> None:
        """Its memory is freed only once no array of `parameters` or `gradients` is left."""
        for name in ("parameters", "gradients"):
            vars(self).pop(name, None)
        super().close()

    def __copy__(self) -> Self:
        raise TypeError("an Mlp cannot be copied; save it and open it again")

    def __repr__(self) -> str:
        info = self._info
        return f"<moekit.Mlp {info.input} to {info.output}, {info.top_k} of {info.experts} experts>"


class MlpTape:
    """Filled by `mlp(x, tape=tape)`, anew by each call.

    With `recompute` it leaves out the experts' activations, and `backward` computes them again.
    """

    def __init__(self, *, recompute: bool = False) -> None:
        self._handle, self._lock = MlpTapeHandle(), RenewedLock()
        self._mlp: Mlp | None = None
        self._leading: tuple[int, ...] = ()
        checked(library.moekit_mlp_tape_create, bool(recompute), self._handle)

    @property
    def bytes(self) -> int:
        with self._lock:
            return int(library.moekit_mlp_tape_bytes(self._handle))

    def _taped_mlp(self) -> Mlp:
        if self._mlp is None:
            raise ValueError("the tape holds no forward pass: call mlp(x, tape=tape) first")
        return self._mlp

    def routing(self) -> tuple[NDArray[np.float32], NDArray[np.int32], NDArray[np.float32]]:
        """The logits [..., experts], and ids and weights [..., top_k], for the router's losses."""
        with self._lock:
            info, tokens = self._taped_mlp().info, math.prod(self._leading)
            logits = np.empty((*self._leading, info.experts), np.float32)
            ids = np.empty((*self._leading, info.top_k), np.int32)
            weights = np.empty(ids.shape, np.float32)
            checked(library.moekit_mlp_tape_routing, self._handle, tokens, logits, ids, weights)
        return logits, ids, weights

    def backward(self, dy: Array, *, dgates: Any = None, dlogits: Any = None) -> Array:
        """Adds to the model's gradients, and returns the gradient of x.

        `dy` is the gradient of the output. `dgates` and `dlogits` are those that auxiliary losses
        give the routing weights and the logits.
        """
        with self._lock:
            mlp, call = self._taped_mlp(), Call(dy)
            rows = call.floats("dy", dy, (*self._leading, mlp.info.output))
            by_expert = *self._leading, mlp.info.experts
            others = [
                None if value is None else call.floats(name, value, by_expert)
                for name, value in (("dgates", dgates), ("dlogits", dlogits))
            ]
            dx = np.empty((*self._leading, mlp.info.input), np.float32)
            handles = mlp._handle, call.workspace(mlp._options), self._handle
            tokens = math.prod(self._leading)
            checked(library.moekit_mlp_backward, *handles, rows, *others, tokens, dx)
        return call.result(dx)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an MlpTape cannot be pickled or copied")
