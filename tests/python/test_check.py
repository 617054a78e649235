"""`moekit check`, against NumPy layers with mistakes made on purpose."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from conftest import LAYER, TOKENS
from containers import floats
from hf_models import FAMILIES, Model
from oracle import SCORES, Layer, Linear, Mlp


def with_rule(**changes):
    return lambda layer: replace(layer, rule=replace(layer.rule, **changes))


def swapped(mlp):
    return Mlp(mlp.up, mlp.gate, mlp.down)


def swap_routed(layer):
    return replace(layer, experts=[swapped(mlp) for mlp in layer.experts])


class LeakyLayer(Layer):
    def route(self, x, token_id):
        ids, _ = super().route(x, token_id)
        biased = (SCORES[self.rule.score](self.router(x)) + self.correction_bias)[ids]
        return ids, biased / biased.sum() * self.rule.scale


class BackwardsLayer(Layer):
    def route(self, x, token_id):
        ids, weights = super().route(x, token_id)
        return ids, weights[::-1]


class GeluMlp(Mlp):
    def __call__(self, x, activation, limit):
        gate, up = self.gate(x), self.up(x)
        if limit:
            gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
        return self.down(gate / 2 * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) * up)


def gelu(mlp):
    return GeluMlp(**vars(mlp))


def with_fused_rows(fuse, split):
    """An engine that splits the fused gate and up in another way than they were fused."""

    def spoil(mlp):
        weights = split(fuse(mlp.gate.weight, mlp.up.weight))
        biases = [0, 0] if np.isscalar(mlp.up.bias) else split(fuse(mlp.gate.bias, mlp.up.bias))
        return Mlp(*map(Linear, weights, biases), mlp.down)

    return spoil


halves_as_interleaved = with_fused_rows(
    lambda gate, up: np.concatenate([gate, up]), lambda fused: (fused[::2], fused[1::2])
)
interleaved_as_halves = with_fused_rows(
    lambda gate, up: np.stack([gate, up], 1).reshape(-1, *gate.shape[1:]),
    lambda fused: np.split(fused, 2),
)


def in_experts(spoil, routed=True, shared=True):
    return lambda layer: replace(
        layer,
        experts=[spoil(mlp) if routed else mlp for mlp in layer.experts],
        shared=spoil(layer.shared) if shared and layer.shared else layer.shared,
    )


def times(factor):
    return lambda mlp: lambda *arguments: factor * mlp(*arguments)


def without_experts(*ids):
    def spoil(layer):
        experts = [times(e not in ids)(mlp) for e, mlp in enumerate(layer.experts)]
        return replace(layer, experts=experts)

    return spoil


def plus(residual):
    return lambda layer: lambda x, token_ids: layer(x, token_ids) + residual(x)


def before_norm(x):
    random = np.random.default_rng(7)
    return x * random.uniform(0.5, 4, (len(x), 1)) / random.uniform(0.3, 2, x.shape[1])


MISTAKES = [
    ("scale-dropped", "deepseek_v3", with_rule(scale=1)),
    ("scale-twice", "deepseek_v3", with_rule(scale=2.5**2)),
    ("renormalizing-missing", "mixtral", with_rule(renormalize=False)),
    ("renormalizing-missing", "gpt_oss", with_rule(score="softmax")),
    ("renormalizing-added", "olmoe", with_rule(renormalize=True)),
    ("bias-in-weights", "deepseek_v3", lambda layer: LeakyLayer(**vars(layer))),
    ("shared-expert-missing", "qwen3_next", lambda layer: replace(layer, shared=None)),
    ("shared-gate-missing", "qwen3_next", lambda layer: replace(layer, shared_router=None)),
    ("gate-up-swapped", "mixtral", swap_routed),
    ("gate-up-swapped", "deepseek_v3", swap_routed),
    ("gate-up-swapped", "glm4_moe", lambda layer: replace(layer, shared=swapped(layer.shared))),
    ("clamp-missing", "deepseek_v4", with_rule(limit=0, shared_limit=0)),
    ("clamp-missing", "deepseek_v4-hash", with_rule(shared_limit=0)),
    ("constant-factor", "mixtral", in_experts(times(1.04))),
    ("constant-factor", "gpt_oss", in_experts(times(0.97))),
    ("constant-factor", "deepseek_v3", in_experts(times(1.04))),
    ("constant-factor", "olmoe", in_experts(times(-8))),
    ("residual-added", "mixtral", plus(lambda x: x)),
    ("residual-added", "deepseek_v3", plus(before_norm)),
    ("gelu-for-silu", "mixtral", in_experts(gelu)),
    ("gelu-for-silu", "deepseek_v4", in_experts(gelu)),
    ("gelu-for-silu", "deepseek_v3", in_experts(gelu, shared=False)),
    ("gelu-for-silu", "qwen3_next", in_experts(gelu, routed=False)),
    ("gate-up-interleaved", "mixtral", in_experts(halves_as_interleaved)),
    ("gate-up-interleaved", "qwen3_next", in_experts(halves_as_interleaved)),
    ("gate-up-interleaved", "deepseek_v3", in_experts(interleaved_as_halves, shared=False)),
    ("gate-up-interleaved", "gpt_oss", in_experts(interleaved_as_halves)),
    ("expert-dropped", "mixtral", without_experts(7)),
    ("expert-dropped", "deepseek_v3", without_experts(0, 1, 2, 3)),
    ("expert-dropped", "olmoe", with_rule(top_k=1)),
    ("expert-dropped", "mixtral", with_rule(top_k=1)),
    ("sigmoid-for-softmax", "mixtral", with_rule(score="sigmoid")),
    ("sigmoid-for-softmax", "mixtral", with_rule(score="sigmoid", renormalize=False)),
    ("sigmoid-for-softmax", "olmoe", with_rule(score="sigmoid")),
    ("sigmoid-for-softmax", "gpt_oss", with_rule(score="sigmoid", renormalize=True)),
    ("softmax-for-sigmoid", "deepseek_v3", with_rule(score="softmax")),
]


class Checker:
    def __init__(self, moekit, model):
        self.moekit, self.layer = moekit, model.layer
        self.path = model.save(moekit.folder / "model")
        self.x = moekit.write_input(self.layer.hidden).astype(np.float64)
        self.ids, self.weights = self.routing(self.layer)
        self.y = self.layer(self.x, range(TOKENS))

    def routing(self, layer):
        return map(np.array, zip(*map(layer.route, self.x, range(TOKENS)), strict=True))

    def run(self, y, ids=None, *options, weights=None):
        moekit = self.moekit
        np.save(moekit.folder / "theirs.npy", y)
        files = ["--input", moekit.input, "--against", moekit.folder / "theirs.npy"]
        files += ["--token-ids", moekit.token_ids]
        if ids is not None:
            np.save(moekit.folder / "ids.npy", ids)
            files += ["--experts", moekit.folder / "ids.npy"]
        if weights is not None:
            np.save(moekit.folder / "weights.npy", weights)
            files += ["--routing-weights", moekit.folder / "weights.npy"]
        return moekit("check", self.path, "--layer", LAYER, *files, *options)

    def report(self, y, ids=None, weights=None):
        done = self.run(y, ids, "--json", weights=weights)
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["agree"] else 1)
        return report


def noisy(y, size=0.01):
    return y * (1 + size * np.random.default_rng(5).normal(size=y.shape))


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v4", "qwen3_next", "nemotron_h"])
def test_a_right_engine_agrees(moekit, family):
    checker = Checker(moekit, Model(FAMILIES[family]))
    report = checker.report(noisy(checker.y), checker.ids[:, ::-1])
    assert (report["agree"], report["mistake"], report["near_ties"]) == (True, None, 0)
    assert all(0.003 < token["error"] < 0.03 for token in report["tokens"])


@pytest.mark.parametrize(("name", "family", "spoil"), MISTAKES)
@pytest.mark.parametrize("with_ids", [False, True])
def test_a_usual_mistake_is_named(moekit, name, family, spoil, with_ids):
    checker = Checker(moekit, Model(FAMILIES[family]))
    spoiled = spoil(checker.layer)
    y = noisy(spoiled(checker.x, range(TOKENS)))
    ids = next(checker.routing(spoiled)) if "-for-s" in name else checker.ids
    report = checker.report(y, ids if with_ids else None)
    assert (report["agree"], report["mistake"]) == (False, name)
    assert report["explanation"] in checker.run(y, ids if with_ids else None).stdout


@pytest.mark.parametrize(
    ("spoil", "phrase", "factor"),
    [
        (in_experts(times(1.04)), "the output is 1.04 times", 1.04),
        (in_experts(times(1.002)), "the output is 1.002 times", 1.002),
        (in_experts(times(0.5), shared=False), "the routed experts' sum is 0.5 times", 0.5),
        (in_experts(times(4), routed=False), "the shared expert's output is 4 times", 4),
        (without_experts(5), "left out of the sum: expert 5", None),
        (in_experts(gelu, routed=False), "must be SiLU, in the shared expert", None),
    ],
)
def test_the_explanation_says_where_and_how_much(moekit, spoil, phrase, factor):
    checker = Checker(moekit, Model(FAMILIES["deepseek_v3"]))
    report = checker.report(spoil(checker.layer)(checker.x, range(TOKENS)))
    assert phrase in report["explanation"]
    assert report["factor"] == (factor and pytest.approx(factor, rel=1e-4))


@pytest.mark.parametrize("tokens", [1, 3, TOKENS])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_next"])
def test_a_factor_is_told_from_noise_of_its_own_size(moekit, family, tokens):
    checker = Checker(moekit, Model(FAMILIES[family]))
    np.save(moekit.input, checker.x[:tokens])
    np.save(moekit.token_ids, np.arange(tokens))
    y = noisy(checker.y, 0.025)[:tokens]
    assert checker.report(y)["agree"]
    assert checker.report(1.04 * y)["mistake"] == "constant-factor"


@pytest.mark.parametrize("family", FAMILIES)
def test_rounding_is_no_mistake(moekit, family):
    """moekit's own bf16 and int8 stand in for another engine's."""
    checker = Checker(moekit, Model(FAMILIES[family]))
    for options in (["--precision", "bf16"], ["--quantize", "int8"]):
        ids, weights = moekit.folder / "chosen.npy", moekit.folder / "chosen_weights.npy"
        done = moekit.run(checker.path, *options, "--experts-out", ids, "--weights-out", weights)
        assert done.returncode == 0, done.stderr
        assert checker.report(*map(np.load, (moekit.output, ids, weights)))["agree"]


def test_routing_weights_are_compared_in_the_order_of_their_ids(moekit):
    checker = Checker(moekit, Model(FAMILIES["mixtral"]))
    y, ids, weights = checker.y, checker.ids[:, ::-1], checker.weights[:, ::-1].copy()
    report = checker.report(y, ids, weights)
    assert report["agree"]
    assert max(token["weights_error"] for token in report["tokens"]) < 1e-5

    weights[4] *= 1.5
    report = checker.report(y, ids, weights)
    assert (report["agree"], report["tokens_off"], report["weights"]["tokens_off"]) == (False, 0, 1)
    assert report["tokens"][4]["weights_error"] == pytest.approx(0.5, rel=1e-4)
    assert "weights  1 of 16 tokens are off" in checker.run(y, ids, weights=weights).stdout

    report = checker.report(y, checker.ids, 1.04 * checker.weights)
    assert (report["agree"], report["weights"]["factor"]) == (False, pytest.approx(1.04, rel=1e-4))


def test_the_routed_scale_may_be_left_out_of_the_weights_but_not_of_the_output(moekit):
    checker = Checker(moekit, Model(FAMILIES["deepseek_v3"]))
    unscaled = checker.weights / checker.layer.rule.scale
    report = checker.report(checker.y, checker.ids, unscaled)
    assert (report["agree"], report["weights"]["lack_scale"]) == (True, True)
    y = with_rule(scale=1)(checker.layer)(checker.x, range(TOKENS))
    assert checker.report(y, checker.ids, unscaled)["mistake"] == "scale-dropped"


def test_wrong_weights_of_no_usual_kind_are_told_from_wrong_experts(moekit):
    checker = Checker(moekit, Model(FAMILIES["mixtral"]))
    backwards = BackwardsLayer(**vars(checker.layer))
    y = backwards(checker.x, range(TOKENS))
    assert checker.report(y, *checker.routing(backwards))["mistake"] == "routing-weights"
    assert checker.report(y, checker.ids)["mistake"] is None


@pytest.mark.parametrize(
    ("name", "family", "spoil"),
    [*MISTAKES[:6], ("sigmoid-for-softplus", "deepseek_v4", with_rule(score="sigmoid"))],
)
def test_no_vaguer_name_wins_by_a_rounding_error(moekit, name, family, spoil):
    """With no noise, their own weights or a fitted factor explain these just as well."""
    checker = Checker(moekit, Model(FAMILIES[family]))
    spoiled = spoil(checker.layer)
    report = checker.report(spoiled(checker.x, range(TOKENS)), *checker.routing(spoiled))
    assert report["mistake"] == name


def test_a_mistake_within_the_tolerance_is_named(moekit):
    recipe = FAMILIES["glm4_moe"].but({"routed_scaling_factor": 1.02}, {"scale": 1.02})
    checker = Checker(moekit, Model(recipe))
    report = checker.report(with_rule(scale=1)(checker.layer)(checker.x, range(TOKENS)))
    assert (report["tokens_off"], report["mistake"]) == (0, "scale-dropped")


def test_another_mistake_gets_no_name(moekit):
    checker = Checker(moekit, Model(FAMILIES["deepseek_v3"]))
    checker.y[3], checker.y[5, 0] = -checker.y[3], np.nan
    report = checker.report(checker.y)
    assert (report["tokens_off"], report["mistake"]) == (2, None)
    assert [report["tokens"][t]["error"] for t in (3, 5)] == [pytest.approx(2), None]
    assert "none of the usual mistakes" in checker.run(checker.y).stdout


def test_an_output_of_nan_gets_no_name(moekit):
    checker = Checker(moekit, Model(FAMILIES["deepseek_v3"]))
    report = checker.report(checker.y * np.nan)
    assert (report["tokens_off"], report["mistake"]) == (TOKENS, None)


def test_near_ties_are_told_from_real_differences(moekit):
    model = Model(FAMILIES["mixtral"])
    router = model.layer.router.weight
    router[1] = router[0] * (1 + 2**-12)
    model.tensors[model.block + "gate.weight"], router[:] = floats(router, "F32")
    checker = Checker(moekit, model)
    ids = checker.ids.copy()
    tied = [t for t, row in enumerate(ids) if row[1] < 2 <= row[0]]
    ids[tied, 1] ^= 1
    assert tied

    y = replace(checker.layer, token_experts=ids)(checker.x, range(TOKENS))
    for report in checker.report(y, ids), checker.report(y):
        assert report["agree"]
        assert [t for t in range(TOKENS) if report["tokens"][t]["routing"] == "near tie"] == tied

    other = next(t for t in range(TOKENS) if t not in tied)
    ids[other, 1] = np.argmin(router @ checker.x[other])
    y = replace(checker.layer, token_experts=ids)(checker.x, range(TOKENS))
    report = checker.report(y, ids)
    assert (report["agree"], report["tokens_off"], report["routing_differences"]) == (False, 0, 1)
    assert f"different: theirs {ids[other, 1]}, ours" in checker.run(y, ids).stdout


def test_a_padding_token_may_go_to_any_experts(moekit):
    checker = Checker(moekit, Model(FAMILIES["mixtral"]))
    checker.x[0], checker.y[0], checker.ids[0] = 0, 0, [6, 7]
    np.save(moekit.input, checker.x)
    report = checker.report(checker.y, checker.ids)
    assert (report["agree"], report["near_ties"]) == (True, 1)


def test_arrays_that_do_not_fit_are_refused(moekit):
    checker = Checker(moekit, Model(FAMILIES["mixtral"]))
    for y, ids, phrase in [
        (checker.y[1:], None, "theirs.npy: its number of tokens is 15"),
        (checker.y[:, 1:], None, "theirs.npy: its shape ends in a width of 63"),
        (checker.y, checker.ids[:, :1], "experts per token is 2"),
        (checker.y, checker.ids + 8, "ids.npy: token 0 asks for expert"),
    ]:
        done = checker.run(y, ids)
        assert (done.returncode, done.stdout) == (1, "")
        assert phrase in done.stderr
    done = checker.run(checker.y, checker.ids, weights=checker.weights[1:])
    assert "weights.npy: its number of tokens is 15" in done.stderr
    assert checker.run(checker.y, weights=checker.weights).returncode == 2
