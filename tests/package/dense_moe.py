"""An MoE layer in torch float64 that runs every expert on every token, for autograd to derive.

It shares no code with the library. `weights` has the names of moekit.torch.MoE's parameters.
"""

import torch
from torch.nn.functional import linear, softplus

SCORES = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda z: softplus(z).sqrt(),
    "winners_softmax": lambda z: z,
}


def leaves(tensors):
    return {
        name: torch.as_tensor(t).detach().double().requires_grad_() for name, t in tensors.items()
    }


def error(got, wanted):
    """Relative L2; absolute where nothing is wanted."""
    got = torch.as_tensor(got).detach().double()
    assert got.shape == wanted.shape
    return float((got - wanted.detach()).norm() / (wanted.detach().norm() or 1))


def chosen(rule, scores, token_ids):
    if rule.token_experts is not None:
        return torch.as_tensor(rule.token_experts).long()[token_ids]
    selection_scores = scores.detach()
    if rule.correction_bias is not None:
        selection_scores = selection_scores + torch.as_tensor(rule.correction_bias)
    if rule.groups:
        grouped = selection_scores.unflatten(-1, (rule.groups, -1))
        group_scores = grouped.topk(2 if rule.group_score == "best_two" else 1).values.sum(-1)
        is_out = group_scores < group_scores.topk(rule.groups_used).values[..., -1:]
        selection_scores = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(-2)
    return selection_scores.topk(rule.top_k).indices


def route(rule, logits, token_ids=None):
    scores = SCORES[rule.score](logits / rule.temperature)
    ids = chosen(rule, scores, token_ids)
    routing_weights = scores.gather(-1, ids)
    if rule.score == "winners_softmax":
        routing_weights = routing_weights.softmax(-1)
    if rule.renormalize:
        routing_weights = routing_weights / (routing_weights.sum(-1, keepdim=True) + 1e-20)
    return ids, routing_weights * rule.scale


def mlp(weights, prefix, expert, x, activation, limit):
    def project(name, x):
        bias = weights.get(f"{prefix}{name}_bias")
        return linear(x, weights[prefix + name][expert], None if bias is None else bias[expert])

    up = project("up", x)
    if activation == "relu_squared":
        return project("down", up.relu() ** 2)
    gate = project("gate", x)
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gpt_oss_glu":
        return project("down", gate * (1.702 * gate).sigmoid() * (up + 1))
    return project("down", gate * gate.sigmoid() * up)


def routed(weights, x, ids, routing_weights, activation="swiglu", limit=0):
    return sum(
        (routing_weights * (ids == expert)).sum(-1, keepdim=True)
        * mlp(weights, "", expert, x, activation, limit)
        for expert in range(len(weights["up"]))
    )


def shared(weights, x, activation="swiglu", limit=0):
    if "shared_up" not in weights:
        return 0
    y = mlp(weights, "shared_", ..., x, activation, limit)
    if "shared_router" in weights:
        y = y * linear(x, weights["shared_router"].reshape(1, -1)).sigmoid()
    return y


def logits_of(weights, x):
    return linear(x, weights["router"], weights.get("router_bias"))


def layer(weights, rule, x, token_ids=None, activation="swiglu", limit=0, shared_limit=0):
    ids, routing_weights = route(rule, logits_of(weights, x), token_ids)
    y = routed(weights, x, ids, routing_weights, activation, limit)
    return y + shared(weights, x, activation, shared_limit)


def assert_gradients(given, exact, tolerance=1e-4):
    for name, tensor in given.items():
        if exact[name].grad is None:
            assert tensor.grad is None, name
            continue
        pairs = [(tensor.grad, exact[name].grad)]
        if name == "x":  # each token by itself, so that no bad one hides among the others
            pairs = zip(*(each.reshape(-1, each.shape[-1]) for each in pairs[0]), strict=True)
        assert all(error(got, wanted) < tolerance for got, wanted in pairs), name
