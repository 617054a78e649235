"""The stages that need no layer, the router's losses, and GLM-5.2's other operations."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from . import _structs
from ._call import Array, Call, is_tensor
from ._library import checked, int64, library
from ._matrix import Matrix, as_matrix
from ._options import Options, to_struct

__all__ = [
    "balance_loss",
    "combine",
    "dequantize",
    "dsa_scores",
    "dsa_select",
    "rms_norm",
    "rope",
    "sort",
    "z_loss",
]


def sort(ids: Array, experts: int) -> tuple[Array, Array, Array]:
    """Sorts ids [..., top_k] by expert, stably.

    A request is an index into the flattened `ids`, so request r belongs to token r // top_k.
    Returns each expert's first sorted position [experts + 1], the request at each sorted position,
    and each request's position or -1, in the shape of `ids`.
    """
    call = Call(ids)
    array = call.lead("ids", call.integers("ids", ids, np.int32), None)
    offsets = np.empty(max(int64(experts), 0) + 1, np.int64)
    requests, positions = np.empty(array.size, np.int64), np.empty(array.shape, np.int64)
    sizes = call.tokens, array.shape[-1], experts
    checked(library.moekit_sort, array, *sizes, offsets, requests, positions)
    return call.result(offsets), call.result(requests[: offsets[-1]]), call.result(positions)


def combine(rows: Array, positions: Any, weights: Any, *, out: Array | None = None) -> Array:
    """Each token's sum of weights[..., k] * rows[positions[..., k]]; -1 is an empty slot."""
    call = Call(rows)
    array = call.floats("rows", rows, (None, None))
    positions = call.lead("positions", call.integers("positions", positions, np.int64), None)
    weights = call.floats("weights", weights, positions.shape)
    y = call.output(out, call.shape(array.shape[1]))
    sizes = call.tokens, positions.shape[-1]
    checked(library.moekit_combine, array, *array.shape, positions, weights, *sizes, y)
    return call.activations(y, out)


def rms_norm(x: Array, weight: Any, epsilon: float, *, out: Array | None = None) -> Array:
    """x * weight / sqrt(mean(x^2) + epsilon), over the last dimension."""
    call = Call(x)
    rows = call.rows("x", None)
    columns = rows.shape[-1]
    weight = call.floats("weight", weight, (columns,))
    y = call.output(out, rows.shape, may_be=rows)
    checked(library.moekit_rms_norm, rows, call.tokens, columns, weight, columns, float(epsilon), y)
    return call.activations(y, out)


def rope(
    x: Array, position: int, theta: float, *, rotary: int | None = None, out: Array | None = None
) -> Array:
    """Rotates the first `rotary` values of each row, by default all, at one position.

    Pair p is read from 2p and 2p + 1, and written to p and rotary / 2 + p.
    """
    call = Call(x)
    rows = call.rows("x", None)
    head_dim = rows.shape[-1]
    numbers = int64(head_dim if rotary is None else rotary), int64(position), float(theta)
    y = call.output(out, rows.shape, may_be=rows)
    checked(library.moekit_rope, rows, call.tokens, head_dim, *numbers, y)
    return call.activations(y, out)


def dsa_scores(queries: Array, head_weights: Any, keys: Any, **options: Unpack[Options]) -> Array:
    """The sparse-attention score of each key [..., head_dim], for queries [heads, head_dim]."""
    call = Call(queries)
    array = call.floats("queries", queries, (None, None))
    heads, head_dim = array.shape
    head_weights = call.floats("head_weights", head_weights, (heads,))
    keys = call.lead("keys", call.floats("keys", keys), head_dim)
    query = _structs.DsaQuery(
        queries=array.ctypes.data,
        heads=heads,
        head_dim=head_dim,
        head_weights=head_weights.ctypes.data,
        head_weight_count=heads,
    )
    scores, engine = call.empty(), (to_struct(options), call.workspace(options))
    checked(library.moekit_dsa_scores, *engine, query, keys, call.tokens, head_dim, scores)
    return call.result(scores)


def dsa_select(scores: Array, keep: int) -> tuple[Array, float]:
    """The positions of the `keep` largest scores, and the least of those scores.

    Positions above that threshold come first, then those equal to it, each ascending.
    """
    call = Call(scores)
    array = call.floats("scores", scores, (None,))
    selected = np.empty(min(max(int64(keep), 0), len(array)), np.int64)
    threshold = np.empty((), np.float32)
    checked(library.moekit_dsa_select, array, len(array), keep, selected, threshold)
    return call.result(selected), float(threshold)


def dequantize(matrix: Matrix) -> NDArray[np.float32]:
    """Decodes a matrix of any format to float32."""
    matrix = as_matrix(matrix)
    weights = np.empty(matrix.shape, np.float32)
    checked(library.moekit_dequantize, matrix._struct, weights, weights.size)
    return weights


def _loss(function: Any, call: Call[Array], *arguments: object) -> tuple[float, Array]:
    loss, dlogits = np.empty(1, np.float32), np.zeros(np.shape(call.first), np.float32)
    checked(function, *arguments, 1.0, loss, dlogits)
    return float(loss[0]), call.result(dlogits)


def _mask(call: Call[Any], mask: Any) -> NDArray[np.float32] | None:
    if mask is None:
        return None
    return call.floats(
        "mask", mask * 1.0 if is_tensor(mask) else np.asarray(mask, np.float32), call.leading
    )


def balance_loss(logits: Array, ids: Any, mask: Any = None) -> tuple[float, Array]:
    """Switch Transformer's load-balancing loss, and the gradient of the logits [..., experts].

    `ids` is [..., top_k], or just top_k, which selects each token's highest logits. `mask` [...]
    is each token's weight in the means, 0 for padding.
    """
    call = Call(logits)
    rows = call.rows("logits", None)
    if isinstance(ids, int):
        ids, top_k = None, int64(ids)
    else:
        ids = call.integers("ids", ids, np.int32, call.shape(None))
        top_k = ids.shape[-1]
    sizes = call.tokens, rows.shape[-1], top_k
    return _loss(library.moekit_balance_loss, call, rows, ids, _mask(call, mask), *sizes)


def z_loss(logits: Array, mask: Any = None) -> tuple[float, Array]:
    """ST-MoE's router z-loss, and the gradient of the logits."""
    call = Call(logits)
    rows = call.rows("logits", None)
    return _loss(library.moekit_z_loss, call, rows, _mask(call, mask), call.tokens, rows.shape[-1])
