"""An MoE layer in NumPy float64, which shares no code with the library."""

from dataclasses import dataclass

import numpy as np


def worst_error(got, wanted):
    """The largest relative L2 error of any row; NaN if any is."""
    return np.max(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


def sigmoid(z):
    return 0.5 * (1 + np.tanh(z / 2))


def softmax(z):
    powers = np.exp(z - z.max())
    return powers / powers.sum()


SCORES = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "sqrtsoftplus": lambda z: np.sqrt(np.logaddexp(0, z)),
    "logit": lambda z: z,
}


@dataclass
class Linear:
    weight: np.ndarray
    bias: np.ndarray | float = 0.0

    def __call__(self, x):
        return self.weight @ x + self.bias


@dataclass
class Mlp:
    gate: Linear | None
    up: Linear
    down: Linear

    def __call__(self, x, activation, limit):
        up = self.up(x)
        if activation == "relu2":
            return self.down(np.maximum(up, 0) ** 2)
        gate = self.gate(x)
        if limit:
            gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
        if activation == "gpt-oss":
            return self.down(gate * sigmoid(1.702 * gate) * (up + 1))
        return self.down(gate * sigmoid(gate) * up)


@dataclass(frozen=True)
class Rule:
    top_k: int = 2
    score: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    temperature: float = 1.0
    groups: int = 1
    groups_used: int = 1
    group_best: int = 2  # how many of its best selection scores a group is worth
    activation: str = "swiglu"
    limit: float = 0.0
    shared_limit: float = 0.0


@dataclass
class Layer:
    rule: Rule
    router: Linear
    experts: list[Mlp]
    correction_bias: np.ndarray | float = 0.0
    token_experts: np.ndarray | None = None
    shared: Mlp | None = None
    shared_router: Linear | None = None

    @property
    def hidden(self):
        return self.router.weight.shape[1]

    def pick(self, selection_scores):
        rule = self.rule
        grouped = selection_scores.reshape(rule.groups, -1).copy()
        worth = np.sort(grouped)[:, -rule.group_best :].sum(axis=1)
        grouped[np.argsort(-worth, kind="stable")[rule.groups_used :]] = -np.inf
        return np.argsort(-grouped.ravel(), kind="stable")[: rule.top_k]

    def route(self, x, token_id):
        rule = self.rule
        scores = SCORES[rule.score](self.router(x) / rule.temperature)
        if self.token_experts is None:
            ids = self.pick(scores + self.correction_bias)
        else:
            ids = self.token_experts[token_id]
        weights = softmax(scores[ids]) if rule.score == "logit" else scores[ids]
        if rule.renormalize:
            weights = weights / (weights.sum() + 1e-20)
        return ids, weights * rule.scale

    def token(self, x, token_id):
        rule = self.rule
        y = sum(
            weight * self.experts[expert](x, rule.activation, rule.limit)
            for expert, weight in zip(*self.route(x, token_id), strict=True)
        )
        if self.shared is None:
            return y
        shared_weight = sigmoid(self.shared_router(x)) if self.shared_router else 1
        return y + shared_weight * self.shared(x, rule.activation, rule.shared_limit)

    def __call__(self, x, token_ids):
        rows = x.astype(np.float64)
        return np.array([self.token(*pair) for pair in zip(rows, token_ids, strict=True)])
