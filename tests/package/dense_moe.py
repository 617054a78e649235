"""An MoE layer in torch float64 that runs every expert on every token, for autograd to derive.

It shares no code with the library. `weights` has the names of moekit.torch.MoE's parameters.
"""

import torch
from torch.nn.functional import gelu, linear, rms_norm, silu, softplus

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


def project(weights, name, x, expert=...):
    bias = weights.get(name + "_bias")
    return linear(x, weights[name][expert], None if bias is None else bias[expert])


def capped(v, cap):
    return cap * (v / cap).tanh() if cap else v


def activate(gate, up, activation, limit, **settings):
    function = {
        "swiglu": silu,
        "gpt_oss_glu": lambda v: v * (settings.get("alpha", 1.702) * v).sigmoid(),
        "relu_squared": lambda v: v.relu() ** 2,
        "gelu_tanh": lambda v: gelu(v, approximate="tanh"),
        "relu": torch.relu,
        "situ": lambda v: capped(v, settings.get("gate_cap")) * v.sigmoid(),
    }[activation]
    if gate is None:
        return function(up)
    limit = limit or torch.inf
    up = capped(up.clamp(-limit, limit), settings.get("up_cap")) + (activation == "gpt_oss_glu")
    if settings.get("limit_after_activation"):
        return function(gate).clamp(max=limit) * up
    return function(gate.clamp(max=limit)) * up


def mlp(weights, prefix, expert, x, activation, limit, **settings):
    gate = project(weights, prefix + "gate", x, expert) if prefix + "gate" in weights else None
    h = activate(gate, project(weights, prefix + "up", x, expert), activation, limit, **settings)
    return project(weights, prefix + "down", h, expert)


def normed(weights, name, v, settings, expert=...):
    """`settings` has the moekit.Norm, and `weights` its gain."""
    if (norm := settings.get(name)) is None:
        return v
    gain = weights[name] + norm.gain_offset if name in weights else torch.ones(1)
    gain = gain[expert] if gain.ndim == 2 else gain
    before, after = (gain, 1) if norm.gain_first else (1, gain)
    return rms_norm(v * before, v.shape[-1:], eps=norm.epsilon) * after


def routed(weights, x, ids, routing_weights, activation="swiglu", limit=0, **settings):
    z = project(weights, "latent_in", x) if "latent_in" in weights else x
    z, total = normed(weights, "input_norm", z, settings), 0
    for expert in range(len(weights["up"]) + settings.get("identity_experts", 0)):
        weight = (routing_weights * (ids == expert)).sum(-1, keepdim=True)
        before, after = (weight, weight != 0) if settings.get("weight_on_input") else (1, weight)
        y = z * before
        if expert < len(weights["up"]):
            y = mlp(weights, "", expert, y, activation, limit, **settings)
        total = total + after * normed(weights, "output_norm", y, settings, expert)
    total = normed(weights, "sum_norm", total, settings)
    return project(weights, "latent_out", total) if "latent_out" in weights else total


def shared(weights, x, activation="swiglu", limit=0, **settings):
    if "shared_up" not in weights:
        return 0
    y = mlp(weights, "shared_", ..., x, activation, limit, **settings)
    y = normed(weights, "shared_output_norm", y, settings)
    if "shared_router" in weights:
        y = y * linear(x, weights["shared_router"].reshape(1, -1)).sigmoid()
    return y


def logits_of(weights, x):
    return project(weights, "router", x)


def layer(
    weights, rule, x, token_ids=None, activation="swiglu", limit=0, shared_limit=0, **settings
):
    logits = logits_of(weights, normed(weights, "router_norm", x, settings))
    y = routed(weights, x, *route(rule, logits, token_ids), activation, limit, **settings)
    y = y + shared(weights, x, activation, shared_limit, **settings)
    return normed(weights, "final_norm", y, settings)


def assert_gradients(given, exact, tolerance=1e-4):
    for name, tensor in given.items():
        if exact[name].grad is None:
            assert tensor.grad is None, name
            continue
        pairs = [(tensor.grad, exact[name].grad)]
        if name == "x":  # each token by itself, so that no bad one hides among the others
            pairs = zip(*(each.reshape(-1, each.shape[-1]) for each in pairs[0]), strict=True)
        assert all(error(got, wanted) < tolerance for got, wanted in pairs), name
