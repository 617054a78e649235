"""How logits become experts and weights."""

from ctypes import POINTER, c_float, c_int32
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, cast

import numpy as np

from . import _structs
from ._call import Array, Call, autograd_side, is_traced, needs_gradient
from ._keys import Keyed
from ._library import checked, library
from ._renamed import old_attributes
from ._structs import GroupScore, Score, name_of, value_of

# The fields that need no conversion.
_AS_IN_C = (
    *("renormalize", "groups", "groups_used", "temperature", "scale", "fixed_experts"),
    *("logit_cap", "jitter", "renormalize_epsilon", "bias_on_logits"),
)


@old_attributes(slots="top_k", group_rank="group_score")
@dataclass(frozen=True, eq=False)
class Routing(Keyed):
    """A routing rule: `top_k` of `experts` for each token. Its tables are copied.

    `moekit_routing` in include/moekit/layer.h explains each field.
    """

    experts: int
    top_k: int
    _: KW_ONLY
    score: Score = "softmax"
    renormalize: bool = False
    groups: int = 0
    groups_used: int = 0
    group_score: GroupScore = "best_two"
    temperature: float = 1.0
    scale: float = 1.0
    correction_bias: Any = field(default=None, repr=False)  # [experts - fixed_experts]
    token_experts: Any = field(default=None, repr=False)  # [vocabulary, top_k]
    fixed_experts: int = 0  # the last experts, which every token takes; they count in `top_k`
    logit_cap: float = 0.0
    jitter: float = 0.0  # of the score "sparsemixer"
    renormalize_epsilon: float = 0.0
    bias_on_logits: bool = False

    def __post_init__(self) -> None:
        if self.temperature == 0 or self.scale == 0:  # C would read 0 as the default, 1
            raise ValueError("temperature and scale must not be 0")
        call: Call[Any] = Call(None)
        if self.correction_bias is not None:
            shape = (self.experts - self.fixed_experts,)
            bias = call.floats("correction_bias", self.correction_bias, shape)
            object.__setattr__(self, "correction_bias", bias.copy())
        if self.token_experts is not None:
            table = call.integers("token_experts", self.token_experts, np.int32, (None, self.top_k))
            object.__setattr__(self, "token_experts", table.copy())
        checked(library.moekit_scores, self._struct(), None, 0, None, None)

    def _struct(self) -> _structs.Routing:
        struct = _structs.Routing(
            experts=self.experts,
            top_k=self.top_k,
            score=value_of(Score, self.score, "score"),
            group_score=value_of(GroupScore, self.group_score, "group_score"),
            **{name: getattr(self, name) for name in _AS_IN_C},
        )
        if self.correction_bias is not None:
            struct.correction_bias = self.correction_bias.ctypes.data_as(POINTER(c_float))
        if self.token_experts is not None:
            struct.token_experts = self.token_experts.ctypes.data_as(POINTER(c_int32))
            struct.vocabulary = len(self.token_experts)
        return struct

    def __call__(self, logits: Array, token_ids: Any = None) -> tuple[Array, Array]:
        """Ids (int32) and weights (float32), both [..., top_k], from logits [..., experts]."""
        return self._choose(logits, token_ids, None)

    def _choose(self, logits: Array, token_ids: Any, bias: Any) -> tuple[Array, Array]:
        """`bias` replaces the correction bias, unless it is None."""
        if is_traced(logits):
            from . import _operators

            routes = _operators.route(self, logits, token_ids, self.top_k, bias)
            return cast(tuple[Array, Array], routes)
        if bias is not None:
            return replace(self, correction_bias=bias)(logits, token_ids)
        call = Call(logits)
        inputs = call.rows("logits", self.experts), call.token_ids(token_ids), call.tokens
        ids, weights = call.empty(self.top_k, dtype=np.int32), call.empty(self.top_k)
        checked(
            library.moekit_route_logits, self._struct(), call.workspace({}), *inputs, ids, weights
        )
        chosen = call.result(ids)
        return chosen, self._with_backward(logits, chosen, call.result(weights))

    def backward(self, logits: Array, ids: Any, dweights: Any) -> Array:
        """The float32 gradient of the logits, given that of the weights of the experts `ids`."""
        call = Call(logits)
        rows = call.rows("logits", self.experts)
        ids = call.integers("ids", ids, np.int32, call.shape(self.top_k))
        inputs = rows, ids, call.floats("dweights", dweights, ids.shape), call.tokens
        dlogits = np.zeros_like(rows)
        checked(library.moekit_route_backward, self._struct(), *inputs, dlogits)
        return call.result(dlogits)

    _choose_backward = backward

    def _with_backward(self, logits: Any, ids: Any, weights: Any) -> Any:
        if not needs_gradient(logits):
            return weights
        return autograd_side().with_backward(
            weights,
            logits,
            lambda dweights, *saved: self.backward(saved[0], saved[1], dweights),
            logits,
            ids,
        )

    def scores(self, logits: Array) -> tuple[Array, Array]:
        """Every expert's score, and its selection score: the score plus the correction bias."""
        call = Call(logits)
        rows = call.rows("logits", self.experts)
        scores, selection_scores = call.empty(self.experts), call.empty(self.experts)
        checked(library.moekit_scores, self._struct(), rows, call.tokens, scores, selection_scores)
        return call.result(scores), call.result(selection_scores)


def from_struct(struct: _structs.Routing) -> Routing:
    def table(pointer: Any, *shape: int) -> Any:
        return np.ctypeslib.as_array(pointer, shape) if pointer else None

    return Routing(
        struct.experts,
        struct.top_k,
        score=name_of(Score, struct.score),
        group_score=name_of(GroupScore, struct.group_score),
        correction_bias=table(struct.correction_bias, struct.experts - struct.fixed_experts),
        token_experts=table(struct.token_experts, struct.vocabulary, struct.top_k),
        **{name: getattr(struct, name) for name in _AS_IN_C},
    )
