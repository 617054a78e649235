"""MOEKIT_MEMORY, MOEKIT_PROFILE and MOEKIT_TRACE, and models that do not fit."""

import json
import re

import host
import numpy as np
import pytest
from host import LAYER_CALLS, assert_fused, logits
from test_lifetime import EXPERT_KIB, LARGE
from test_programs import CLI
from whole_models import FAMILIES, GPT_OSS, QWEN3, Model


def counters(result):
    line = re.search(r"moekit: cache: (.*)", result.log)[1]
    return {name: float(value) for name, value in re.findall(r"(\w+)=(\S+)", line)}


@pytest.mark.parametrize("mode", [(), ("--no-mmap",), ("--watch=MUL_MAT_ID",)], ids=str)
@pytest.mark.parametrize("recipe", [FAMILIES["merged"], GPT_OSS], ids=["merged", "gpt-oss"])
def test_a_budget_changes_no_bit(tmp_path, recipe, mode):
    model = Model(recipe).save(tmp_path, split_max_tensors=5)
    streamed, whole = logits(model, *mode, MOEKIT_MEMORY="128K"), logits(model, *mode)
    np.testing.assert_array_equal(streamed.logits, whole.logits)
    assert counters(streamed)["evictions"] > 0 < counters(streamed)["bytes_read"]
    assert "moekit: cache" not in whole.log


def test_the_process_keeps_to_the_budget(tmp_path):
    model = Model(LARGE).save(tmp_path)
    streamed = logits(model, MOEKIT_MEMORY=f"{EXPERT_KIB // 10}K")
    saved = logits(model).status("running.VmRSS") - streamed.status("running.VmRSS")
    assert saved > 0.8 * EXPERT_KIB


def test_experts_stream_unasked_only_if_they_do_not_fit(tmp_path):
    model = Model(LARGE).save(tmp_path)
    streamed = logits(model, **host.with_free_memory(tmp_path, EXPERT_KIB // 2))
    whole = logits(model, **host.with_free_memory(tmp_path, 2 * EXPERT_KIB))
    np.testing.assert_array_equal(streamed.logits, whole.logits)
    assert "experts have a budget" in streamed.log
    assert "experts have a budget" not in whole.log
    assert whole.status("running.VmRSS") - streamed.status("running.VmRSS") > 0.5 * EXPERT_KIB


def test_a_trace_and_a_profile(tmp_path, qwen3):
    files = {"MOEKIT_TRACE": str(tmp_path / "trace"), "MOEKIT_PROFILE": str(tmp_path / "usage")}
    first, second = logits(qwen3, **files), logits(qwen3, **files)
    assert_fused(second)
    assert counters(first)["misses"] == counters(second)["prefetches"] > 0
    assert counters(second)["misses"] == 0
    records = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    assert [record["index"] for record in records if "index" in record] == [0, 1]
    assert sum("ids" in record for record in records) == LAYER_CALLS


def layers_in(profile):
    return [json.loads(line) for line in profile.read_text().splitlines()[1:]]


@pytest.mark.parametrize("name", ["qwen3moe", "merged", "relu-squared"])
def test_unfused_layers_count_the_tokens_that_fused_ones_do(tmp_path, name):
    model = Model(FAMILIES[name]).save(tmp_path)
    fused = logits(model, MOEKIT_PROFILE=str(tmp_path / "fused"))
    unfused = logits(model, "--watch=MUL_MAT_ID", MOEKIT_PROFILE=str(tmp_path / "unfused"))
    assert fused.calls["unfused"] == unfused.calls["fused"] == 0
    assert layers_in(tmp_path / "unfused") == layers_in(tmp_path / "fused")


def test_a_warm_up_through_every_expert_does_not_skew_the_count(tmp_path):
    model, profile = Model(QWEN3), tmp_path / "profile"
    unfusing = ["--lora", model.save_lora(tmp_path / "lora.gguf")]
    done = host.run(*CLI, "-m", model.save(tmp_path), *unfusing, MOEKIT_PROFILE=str(profile))
    assert host.calls(done.stderr)["unfused"] > 0
    for layer in layers_in(profile):
        assert sum(layer["uses"]) / layer["tokens"] == pytest.approx(QWEN3.top_k, rel=0.2)


@pytest.mark.parametrize(
    ("variable", "value", "phrase"),
    [
        ("MOEKIT_MEMORY", "lots", "no size of memory"),
        ("MOEKIT_MEMORY", "1K", "too small"),
        ("MOEKIT_TRACE", "/no/such/folder/trace", "cannot write"),
    ],
)
def test_bad_settings_are_told(tmp_path, qwen3, variable, value, phrase):
    done = host.run(host.BUILT / "logits", tmp_path / "logits.bin", qwen3, **{variable: value})
    assert phrase in done.stderr
    assert done.returncode > 0 or host.calls(done.stderr) is None


def test_under_a_budget_the_start_reads_little(tmp_path):
    """With the warm-up, which in the older host goes through every expert."""
    model, budget = Model(LARGE.but(top_k=1)).save(tmp_path), EXPERT_KIB // 4
    program = [host.PROGRAMS / "llama-completion", "-m", model, "-p", "a", "-n", "0", "-no-cnv"]

    def peak_kib(**settings):
        done = host.run("time", "-f", "peak=%M", *program, **settings)
        assert done.returncode == 0, done.stderr
        return int(done.stderr.rpartition("peak=")[2]), done.stderr

    peak, log = peak_kib(MOEKIT_MEMORY=f"{budget}K")
    assert int(re.search(r"bytes_read=(\d+)", log)[1]) <= budget * 1024
    assert peak < peak_kib()[0] - 0.6 * EXPERT_KIB  # a host that reads its mapping has all of it


def picks(result):
    found = re.search(r"picks: replaced=(\d+) skipped=(\d+)", result.log)
    return tuple(map(int, found.groups())) if found else (0, 0)


@pytest.mark.parametrize("name", ["qwen3moe", "deepseek2", "gpt-oss"])
@pytest.mark.parametrize(
    "rule", [{"MOEKIT_RESIDENT_BONUS": "3"}, {"MOEKIT_SKIP_BELOW": "0.3"}], ids=str
)
def test_the_resident_rules_save_reads(tmp_path, name, rule):
    model, tight = Model(FAMILIES[name]).save(tmp_path), {"MOEKIT_MEMORY": "256K"}
    exact, lossy = logits(model, **tight), logits(model, **tight, **rule, MOEKIT_PROTECT="1")
    assert_fused(lossy)
    assert [count > 0 for count in picks(lossy)] == [
        "MOEKIT_RESIDENT_BONUS" in rule,
        "MOEKIT_SKIP_BELOW" in rule,
    ]
    assert counters(lossy)["misses"] < counters(exact)["misses"]
    assert 0 < np.median(host.errors(lossy, exact)[-8:]) < 0.7

    # With every pick protected, every token in the tail or every expert resident, nothing changes.
    # But a bonus for every expert still outweighs a correction bias, which it does not multiply.
    idle_settings = [tight, tight | {"MOEKIT_PROTECT": "1", "MOEKIT_EXACT_TAIL": "24"}]
    if name != "deepseek2" or "MOEKIT_SKIP_BELOW" in rule:
        idle_settings.append({"MOEKIT_PROTECT": "1"})
    for idle in idle_settings:
        result = logits(model, **idle, **rule)
        assert picks(result) == (0, 0)
        host.assert_exact(result, exact)
