"""Experts that moekit has never heard of run if they compute what it can, or are refused."""

import copy

import pytest
import torch
import transformers
from tiny_models import PROMPT, assert_same_logits, build, config_of, logits_of, worst_token_error
from torch import nn
from torch.nn import functional
from transformers.integrations.moe import use_experts_implementation
from transformers.models.olmoe import modeling_olmoe

import moekit
from moekit.transformers import from_pretrained


class Plain(nn.Module):
    """Its layout is that of no family: interleaved and not transposed, with biases."""

    def __init__(self, config):
        super().__init__()
        count, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size
        self.gate_up_proj = nn.Parameter(torch.randn(count, 2 * width, hidden) / 4)
        self.gate_up_proj_bias = nn.Parameter(torch.randn(count, 2 * width))
        self.down_proj = nn.Parameter(torch.randn(count, hidden, width) / 8)
        self.down_proj_bias = nn.Parameter(torch.randn(count, hidden))
        self.limit = 99  # which means something else here

    def activate(self, gate, up):
        return functional.silu(gate) * up

    def _apply_gate(self, gate_up):
        return self.activate(gate_up[:, 0::2], gate_up[:, 1::2])

    def expert(self, e, x):
        gate_up = functional.linear(x, self.gate_up_proj[e], self.gate_up_proj_bias[e])
        return functional.linear(
            self._apply_gate(gate_up), self.down_proj[e], self.down_proj_bias[e]
        )

    def weigh(self, weights):
        return weights

    def forward(self, x, ids, weights):
        y, weights = torch.zeros_like(x), self.weigh(weights)
        for e in ids.unique():
            tokens, slots = torch.where(ids == e)
            y = y.index_add(0, tokens, self.expert(e, x[tokens]) * weights[tokens, slots, None])
        return y


def experts_class(normed=False, **methods):
    flags = {"is_concatenated": False, "has_bias": True}
    flags |= {"has_post_expert_norm": True} if normed else {}  # which older releases lack
    return use_experts_implementation(type("NextMonth", (Plain,), methods), **flags)


def run(kind):
    """The outputs and gradients, of the class's own forward and of moekit."""
    torch.manual_seed(0)
    config = config_of("olmoe")
    experts, x = kind(config), torch.randn(9, 64, requires_grad=True)
    ids, weights = torch.rand(9, 8).argsort()[:, :2], torch.rand(9, 2, requires_grad=True)
    for implementation in "eager", "moekit":
        config._experts_implementation = implementation
        y = experts.train()(x, ids, weights)
        gradients = torch.autograd.grad(y.sin().sum(), [x, weights, *experts.parameters()])
        with torch.no_grad():
            yield experts.eval()(x, ids, weights), y, *gradients


def activation(function):
    return {"activate": staticmethod(function)}


def with_gain(name):
    def __init__(self, config):
        Plain.__init__(self, config)
        setattr(self, name, nn.Parameter(torch.ones(config.num_experts)))

    return {"__init__": __init__}


def layer_norm(self, outputs, ids):
    return functional.layer_norm(outputs, outputs.shape[1:]) * self.gain[ids, None]


def gelu(v):
    return functional.gelu(v, approximate="tanh")


silu = functional.silu
TAKEN = {
    "limit": activation(lambda g, u: silu(g.clamp(max=1.25)) * u.clamp(-1.25, 1.25)),
    "limit after": activation(lambda g, u: gelu(g).clamp(max=3) * u.clamp(-3, 3)),
    "alpha": activation(lambda g, u: g * (0.9 * g).sigmoid() * (u + 1)),
    "one cap": activation(lambda g, u: 2.5 * (g / 2.5).tanh() * g.sigmoid() * u),
    "gated square": activation(lambda g, u: g.relu().square() * u),
    "own norm": with_gain("gain")
    | {
        "normed": True,
        "_apply_post_expert_norm": layer_norm,
        "expert": lambda self, e, x: layer_norm(self, Plain.expert(self, e, x), e),
    },
}


@pytest.mark.parametrize("name", TAKEN)
def test_new_experts_run_and_train(name):
    wanted, got = run(experts_class(**TAKEN[name]))
    for mine, theirs in zip(got, wanted, strict=True):
        assert (mine - theirs).norm() < 1e-4 * theirs.norm()


ACTIVATION, FORWARD = "its activation", "its forward"
REFUSED = {
    "exact GELU": (activation(lambda g, u: functional.gelu(g) * u), ACTIVATION),
    "only the gate is limited": (activation(lambda g, u: silu(g.clamp(max=50)) * u), ACTIVATION),
    "the gate has a floor": (
        activation(lambda g, u: silu(g.clamp(-7, 7)) * u.clamp(-7, 7)),
        ACTIVATION,
    ),
    "gate and up swapped": (activation(lambda g, u: silu(u) * g), ACTIVATION),
    "a learned slope, 1 for now": (
        with_gain("slope") | {"activate": lambda self, g, u: silu(g * self.slope[0]) * u},
        ACTIVATION,
    ),
    "a learned scale, 1 for now": (
        with_gain("scale")
        | {"expert": lambda self, e, x: Plain.expert(self, e, x) * self.scale[e]},
        FORWARD,
    ),
    "large outputs are clipped": (
        {"expert": lambda self, e, x: Plain.expert(self, e, x).clamp(-65504, 65504)},
        FORWARD,
    ),
    "the last expert is the identity": (
        {"expert": lambda self, e, x: x if e == 7 else Plain.expert(self, e, x)},
        FORWARD,
    ),
    "renormalises": ({"weigh": lambda self, w: w / w.sum(-1, keepdim=True)}, FORWARD),
    "0.1% more": ({"weigh": lambda self, w: w * 1.001}, FORWARD),
    "needs a fourth argument": ({"forward": lambda self, x, ids, weights, mask: x}, "trying it"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_subtly_different_experts_are_refused(name):
    methods, reason = REFUSED[name]
    config = config_of("olmoe", experts_implementation="moekit")
    inputs = torch.zeros(1, 64), torch.tensor([[0, 1]]), torch.tensor([[0.5, 0.5]])
    with pytest.raises(moekit.UnsupportedError, match=f"does not run NextMonth: {reason}"):
        experts_class(**methods)(config)(*inputs)


def test_the_comparison_leaves_the_callers_settings_alone():
    config = config_of("olmoe", experts_implementation="moekit")
    experts, state = experts_class()(config), torch.get_rng_state()
    with torch.autocast("cpu"):
        experts(torch.zeros(1, 64), torch.tensor([[0, 1]]), torch.tensor([[0.5, 0.5]]))
    assert torch.equal(torch.get_rng_state(), state)
    assert config._experts_implementation == "moekit"


class NextMonthConfig(transformers.OlmoeConfig):
    model_type = "next_month"


class NextMonthModel(transformers.OlmoeForCausalLM):
    config_class = NextMonthConfig


def save_next_month(folder, monkeypatch, methods):
    transformers.AutoConfig.register("next_month", NextMonthConfig, exist_ok=True)
    transformers.AutoModelForCausalLM.register(NextMonthConfig, NextMonthModel, exist_ok=True)
    monkeypatch.setattr(modeling_olmoe, "OlmoeExperts", experts_class(**methods))
    model = build(config_of("next_month", intermediate_size=96, num_experts=8))
    model.set_experts_implementation("eager")
    model.save_pretrained(folder, save_original_format=False)
    return model


@pytest.mark.parametrize("name", ["limit after", "own norm"])
def test_a_new_model_type_loads(tmp_path, monkeypatch, name):
    wanted = save_next_month(tmp_path, monkeypatch, TAKEN[name])
    model = from_pretrained(tmp_path)
    assert model.moekit is None
    assert not [key for key in model.state_dict() if key.endswith("experts.down_proj")]
    assert_same_logits(model, wanted)
    assert torch.equal(logits_of(copy.deepcopy(model)), logits_of(model))
    model.load_state_dict(model.state_dict())
    model(PROMPT, labels=PROMPT).loss.backward()
    assert all(each.grad.any() for each in model.model.layers[0].mlp.experts.parameters())
    assert 1e-3 < worst_token_error(from_pretrained(tmp_path, "int8"), wanted) < 0.05
    for option in {"memory": "1M"}, {"prefetch": True}, {"resident_bonus": 0.1}:
        with pytest.raises(moekit.UnsupportedError, match="reads from the files itself"):
            from_pretrained(tmp_path, **option)


def test_a_new_model_type_is_refused_with_the_reason(tmp_path, monkeypatch):
    save_next_month(tmp_path, monkeypatch, REFUSED["0.1% more"][0])
    with pytest.raises(
        moekit.UnsupportedError, match=r"NextMonth: its forward .* differ by 0\.10%"
    ):
        from_pretrained(tmp_path)
