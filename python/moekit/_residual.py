"""Residual streams around a layer."""

from dataclasses import dataclass
from typing import Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from . import _structs
from ._call import Array, Call, is_on_cuda, is_traced
from ._layer import Layer, cuda_side
from ._library import ModelHandle, ResidualHandle, checked, library
from ._matrix import as_matrix, as_row, struct_array
from ._options import Options, to_struct
from ._resource import Resource
from ._structs import ResidualKind, name_of, value_of


@dataclass(frozen=True)
class ResidualInfo:
    kind: ResidualKind
    streams: int
    hidden: int
    gates: int  # how many floats for each token `read` passes to `write`
    needs_pre: bool


def _address(array: NDArray[Any] | None) -> int | None:
    return None if array is None else array.ctypes.data


class Residual(Resource[ResidualHandle]):
    """From `Model.residual`, `Residual.gated` or `Residual.sinkhorn`.

    With H streams and a hidden size of D, `streams` is [..., H, D] or [..., H * D]. It is not
    changed, unless it is also given as `out`.
    """

    _info: ResidualInfo

    def __init__(self) -> None:
        raise TypeError("use Model.residual, Residual.gated or Residual.sinkhorn")

    @classmethod
    def gated(
        cls,
        streams: int,
        *,
        norm: Any,
        down: Any,
        up: Any,
        inject: Any,
        epsilon: float,
        norm_less_one: bool = False,
        **options: Unpack[Options],
    ) -> Self:
        """`norm` is [H * D], `down` [rank, H * D], `up` [H * D, rank] and `inject` [H, H * D]."""
        matrices = {"down": down, "up": up, "inject": inject}
        numbers = {"streams": streams, "epsilon": epsilon, "norm_less_one": norm_less_one}
        return cls._create("gated", matrices, {"norm": norm}, numbers, options)

    @classmethod
    def sinkhorn(
        cls,
        streams: int,
        *,
        norm: Any,
        mix: Any,
        mix_base: Any,
        mix_scale: Any,
        epsilon: float,
        iterations: int,
        sinkhorn_epsilon: float,
        needs_pre: bool = False,
        **options: Unpack[Options],
    ) -> Self:
        """`norm` is [D], `mix` [H * (H + 2), H * D], `mix_base` [H * (H + 2)], `mix_scale` [3]."""
        vectors = {"norm": norm, "mix_base": mix_base, "mix_scale": mix_scale}
        numbers = {
            "streams": streams,
            "epsilon": epsilon,
            "iterations": iterations,
            "sinkhorn_epsilon": sinkhorn_epsilon,
            "needs_pre": needs_pre,
        }
        return cls._create("sinkhorn", {"mix": mix}, vectors, numbers, options)

    @classmethod
    def _create(
        cls,
        kind: str,
        matrices: dict[str, Any],
        vectors: dict[str, Any],
        numbers: dict[str, Any],
        options: Options,
    ) -> Self:
        def create() -> tuple[ResidualHandle, object]:
            parts = {name: as_matrix(matrix) for name, matrix in matrices.items()}
            parts |= {name: as_row(vector) for name, vector in vectors.items()}
            spec = _structs.ResidualSpec(
                kind=value_of(ResidualKind, kind, "kind"),
                **numbers,
                **{name: struct_array([part]) for name, part in parts.items()},
            )
            handle = ResidualHandle()
            checked(library.moekit_residual_create, spec, to_struct(options), handle)
            return handle, parts

        residual = cls.__new__(cls)
        residual._create_from([*matrices.values(), *vectors.values()], create, options)
        residual._describe()
        return residual

    @classmethod
    def _from_model(cls, model: ModelHandle, index: int, options: Options) -> Self:
        handle, residual = ResidualHandle(), cls.__new__(cls)
        checked(library.moekit_model_residual, model, index, to_struct(options), handle)
        residual._hold(handle, options)
        residual._describe()
        return residual

    def _describe(self) -> None:
        struct = _structs.ResidualInfo()
        library.moekit_residual_describe(self._handle, struct)
        kind = name_of(ResidualKind, struct.kind)
        self._info = ResidualInfo(
            kind, struct.streams, struct.hidden, struct.gates, struct.needs_pre
        )

    @property
    def info(self) -> ResidualInfo:
        return self._info

    def _streams(self, call: Call[Any]) -> NDArray[np.float32]:
        array, split = call.floats("streams", call.first), (self._info.streams, self._info.hidden)
        trailing = split if array.shape[-2:] == split else (split[0] * split[1],)
        return call.lead("streams", array, *trailing)

    def _norm_weight(self, call: Call[Any], name: str, weight: Any) -> NDArray[np.float32]:
        return call.floats(name, weight, (self._info.streams * self._info.hidden,))

    @staticmethod
    def _to_update(call: Call[Any], streams: NDArray[np.float32], out: Any) -> NDArray[np.float32]:
        updated = call.output(out, streams.shape, may_be=streams)
        if updated.ctypes.data != streams.ctypes.data:
            updated[...] = streams
        return updated

    def __call__(
        self, streams: Array, layer: Layer, token_ids: Any = None, *, out: Array | None = None
    ) -> Array:
        """Reads the streams, runs the layer and writes its output back."""
        if not isinstance(layer, Layer):
            raise TypeError(f"layer must be a moekit.Layer, not {type(layer).__name__}")
        if out is None and is_traced(streams):
            from . import _operators

            return cast(Array, _operators.residual(self, layer, streams, token_ids))
        if is_on_cuda(streams) and layer._is_beside(streams):
            split = self._info.streams, self._info.hidden
            result = cuda_side().around(self._handle, split, layer, streams, token_ids, out)
            layer._end_uploads()
            return cast(Array, result)
        if layer._rule.is_on:
            x, gates = self.read(streams)
            return self.write(streams, layer(x, token_ids), gates, out=out)
        call = Call(streams)
        before, ids = self._streams(call), call.token_ids(token_ids)
        after = self._to_update(call, before, out)
        handles = self._handle, layer._handle, call.workspace(self._options | layer._options)
        checked(library.moekit_residual_forward, *handles, after, ids, call.tokens)
        layer._end_uploads()
        return call.activations(after, out)

    def read(self, streams: Array, carried: Any = None) -> tuple[Array, Array]:
        """The layer's input [..., D], and the float32 gates that `write` takes.

        `carried` comes from the previous sublayer: its normalised streams for a gated residual,
        and its input mixing weights [..., H] for a Sinkhorn one.
        """
        call = Call(streams)
        info = self._info
        rows = self._streams(call)
        if carried is not None:
            shape = rows.shape if info.kind == "gated" else call.shape(info.streams)
            carried = call.floats("carried", carried, shape)
        x, gates = call.empty(info.hidden), call.empty(info.gates)
        handles = self._handle, call.workspace(self._options)
        checked(library.moekit_residual_read, *handles, rows, carried, call.tokens, x, gates)
        return call.activations(x), call.result(gates)

    def write(self, streams: Array, y: Any, gates: Any, *, out: Array | None = None) -> Array:
        """The streams with the layer's output y [..., D] added."""
        call = Call(streams)
        before = self._streams(call)
        y = call.floats("y", y, call.shape(self._info.hidden))
        gates = call.floats("gates", gates, call.shape(self._info.gates))
        after = self._to_update(call, before, out)
        checked(library.moekit_residual_write, self._handle, y, gates, call.tokens, after)
        return call.activations(after, out)

    def norm(self, streams: Array, weight: Any) -> Array:
        """Applies RMSNorm with `weight` [H * D] to each stream, as a gated sublayer does first."""
        call = Call(streams)
        rows, weight = self._streams(call), self._norm_weight(call, "weight", weight)
        normed = np.empty_like(rows)
        checked(library.moekit_residual_norm, self._handle, rows, weight, call.tokens, normed)
        return call.activations(normed)

    def combine(
        self,
        streams: Array,
        rows: Any,
        positions: Any,
        weights: Any,
        gates: Any,
        *,
        shared: Any = None,
        shared_weights: Any = None,
        next_weight: Any = None,
        out: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """`ops.combine`, the shared expert, `write` and, with `next_weight`, `norm`, in one pass.

        Returns the streams, and the normed streams or None.
        """
        call = Call(streams)
        hidden = self._info.hidden
        before = self._streams(call)
        rows = call.floats("rows", rows, (None, hidden))
        positions = call.integers("positions", positions, np.int64, call.shape(None))
        weights = call.floats("weights", weights, positions.shape)
        gates = call.floats("gates", gates, call.shape(self._info.gates))
        if shared is not None:
            shared = call.floats("shared", shared, call.shape(hidden))
        if shared_weights is not None:
            shared_weights = call.floats("shared_weights", shared_weights, call.leading)
        normed = None
        if next_weight is not None:
            next_weight = self._norm_weight(call, "next_weight", next_weight)
            normed = np.empty_like(before)
        outputs = _structs.ExpertOutputs(
            rows=_address(rows),
            row_count=len(rows),
            top_k=positions.shape[-1],
            positions=_address(positions),
            weights=_address(weights),
            shared=_address(shared),
            shared_weights=_address(shared_weights),
        )
        after = self._to_update(call, before, out)
        inputs = self._handle, call.workspace(self._options), outputs, gates, call.tokens
        checked(library.moekit_residual_combine, *inputs, after, next_weight, normed)
        return call.activations(after, out), None if normed is None else call.activations(normed)

    def __repr__(self) -> str:
        info = self._info
        return f"<moekit.Residual {info.kind}, {info.streams} streams of {info.hidden}>"
