"""`moekit check`, against NumPy layers with mistakes made on purpose."""

import json
from dataclasses import replace

import numpy as np
import pytest
from conftest import LAYER, TOKENS
from containers import floats
from hf_models import FAMILIES, Model
from oracle import SCORES, Layer, Mlp


def with_rule(**changes):
    return lambda layer: replace(layer, rule=replace(layer.rule, **changes))


def swapped(mlp):
    return Mlp(mlp.up, mlp.gate, mlp.down)


def swap_routed(layer):
    return replace(layer, experts=[swapped(mlp) for mlp in layer.experts])


class LeakyLayer(Layer):
    def route(self, x, token_id):
        ids, _ = super().route(x, token_id)
        ranks = (SCORES[self.rule.score](self.router(x)) + self.correction_bias)[ids]
        return ids, ranks / ranks.sum() * self.rule.scale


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
]


class Checker:
    def __init__(self, moekit, model):
        self.moekit, self.layer = moekit, model.layer
        self.path = model.save(moekit.folder / "model")
        self.x = moekit.write_input(64).astype(np.float64)
        self.ids = np.array([self.layer.route(row, t)[0] for t, row in enumerate(self.x)])
        self.y = self.layer(self.x, range(TOKENS))

    def run(self, y, ids=None, *options):
        moekit = self.moekit
        np.save(moekit.folder / "theirs.npy", y)
        files = ["--input", moekit.input, "--against", moekit.folder / "theirs.npy"]
        files += ["--token-ids", moekit.token_ids]
        if ids is not None:
            np.save(moekit.folder / "ids.npy", ids)
            files += ["--experts", moekit.folder / "ids.npy"]
        return moekit("check", self.path, "--layer", LAYER, *files, *options)

    def report(self, y, ids=None):
        done = self.run(y, ids, "--json")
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
    y = noisy(spoil(checker.layer)(checker.x, range(TOKENS)))
    report = checker.report(y, checker.ids if with_ids else None)
    assert (report["agree"], report["mistake"]) == (False, name)
    assert report["explanation"] in checker.run(y).stdout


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
