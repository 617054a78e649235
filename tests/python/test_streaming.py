"""Budgets, profiles, traces and resident routing through the command."""

import json
import math
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import gguf_models
import hf_models
import numpy as np
import pytest
from conftest import LAYER, TOKENS
from containers import gguf_header, gguf_key, gguf_tensor

F32, Q4_0 = 0, 2
MODELS = {
    **{f"hf-{name}": (hf_models, r) for name, r in hf_models.FAMILIES.items()},
    **{f"hf-{name}": (hf_models, r) for name, r in hf_models.QUANTIZED.items()},
    **{f"gguf-{name}": (gguf_models, r) for name, r in gguf_models.ARCHITECTURES.items()},
    **{f"gguf-{name}": (gguf_models, r) for name, r in gguf_models.WEIGHT_TYPES.items()},
}


def output_bytes(moekit, path, *options):
    done = moekit.run(path, *options)
    assert done.returncode == 0, done.stderr
    return moekit.output.read_bytes()


def least_budget(moekit, path, *options):
    """In KiB, as the refusal of a smaller one tells it."""
    done = moekit.run(path, "--memory", "1", *options)
    assert done.returncode == 1
    return int(re.search(r"holds an expert is (\d+)K", done.stderr)[1])


def counters(moekit, path, *options):
    done = moekit.run(path, "--counters", *options)
    assert done.returncode == 0, done.stderr
    return {name: int(count) for count, name in re.findall(r"(\d+) ([a-z]+)", done.stderr)}


def bench_row(moekit, path, *options):
    done = moekit("bench", path, "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def write_hollow_model(path, layers, experts, size, first_type=F32):
    """A sparse file of zeros, in F32 after the first layer. Returns its experts' bytes in F32."""
    keys = {"block_count": layers, "expert_count": experts, "expert_used_count": 2}
    keys["embedding_length"] = size
    header = [gguf_key("general.architecture", "qwen3moe")]
    header += [gguf_key(f"qwen3moe.{key}", value) for key, value in keys.items()]
    shapes = {"gate_inp": [size, experts]}
    shapes |= {f"{name}_exps": [size, size, experts] for name in ("gate", "up", "down")}
    tensors, offset = [], 0
    for layer in range(layers):
        kind = F32 if layer else first_type
        for name, shape in shapes.items():
            tensors.append(gguf_tensor(f"blk.{layer}.ffn_{name}.weight", shape, kind, offset))
            offset += 4 * math.prod(shape)
    path.write_bytes(gguf_header(header, tensors))
    os.truncate(path, path.stat().st_size + offset)
    return layers * experts * 3 * size * size * 4


def write_trace(path, layers, experts, calls):
    sizes = {"bytes": 1, "shared_bytes": 0, "file_bytes": 1, "shared_file_bytes": 0}
    records = [{"format": "moekit-trace", "version": 1}]
    records += [{"index": index, "experts": experts, **sizes} for index in layers]
    records += [{"layer": layer, "tokens": 1, "ids": ids} for layer, ids in calls]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def qwen3(tmp_path):
    return gguf_models.Model(gguf_models.QWEN3).save(tmp_path)


@pytest.mark.parametrize("name", MODELS)
def test_no_budget_changes_a_bit(moekit, tmp_path, name):
    writer, recipe = MODELS[name]
    model = writer.Model(recipe)
    path = model.save(tmp_path)
    moekit.write_input(model.layer.hidden)
    wanted = output_bytes(moekit, path)
    least = least_budget(moekit, path)
    for budget in (f"{least}K", f"{3 * least + 1}K", "unlimited"):
        assert output_bytes(moekit, path, "--memory", budget) == wanted


def test_the_budget_counts_experts_as_they_are_quantised(moekit, tmp_path):
    path = gguf_models.Model(gguf_models.typed("F32").but(hidden=256)).save(tmp_path)
    moekit.write_input(256)
    least = least_budget(moekit, path, "--quantize", "int8")
    assert 3 * least < least_budget(moekit, path)
    wanted = output_bytes(moekit, path, "--quantize", "int8")
    assert output_bytes(moekit, path, "--quantize", "int8", "--memory", f"{least}K") == wanted


@pytest.mark.parametrize("size", ["8X", "0", "-1G", ""])
def test_a_size_that_is_none_is_wrong_usage(moekit, qwen3, size):
    done = moekit.run(qwen3, "--memory", size)
    assert done.returncode == 2
    assert "--memory" in done.stderr


def test_peak_memory_keeps_to_the_budget(moekit, tmp_path):
    path, layers, experts = tmp_path / "hollow.gguf", 8, 64
    budget = write_hollow_model(path, layers, experts, 384) // 10
    calls = [(i % layers, list(range(i // layers, experts, 2))) for i in range(2 * layers)]
    trace = write_trace(tmp_path / "trace", range(layers), experts, calls)
    command = [*moekit.program, "bench", path, "--replay", trace, "--memory", str(budget), "--json"]
    done = subprocess.run(
        ["time", "-f", "%M", *command], capture_output=True, text=True, check=True
    )
    row = json.loads(done.stdout)
    assert row["misses"] == layers * experts
    readers = min(32, max(8, os.cpu_count()))
    scratch = (10 + 2 * readers) << 20  # the program and the workspace; each reader's buffer
    assert 0.9 * budget < int(done.stderr) << 10 < budget + scratch


def test_a_model_that_does_not_fit_gets_a_budget(moekit, tmp_path):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    path = tmp_path / "hollow.gguf"
    write_hollow_model(path, 200, max(8, memory // 100 // (12 << 20)), 1024, first_type=Q4_0)
    row = bench_row(moekit, path, "--tokens", 1, "--seconds", 0)  # its first layer would mislead
    assert 0 < row["budget"] < memory < row["expert_bytes"]


def test_a_profile_warms_the_next_run_and_adds_up(moekit, tmp_path, qwen3):
    profile = tmp_path / "usage"
    first = counters(moekit, qwen3, "--profile", profile)
    wanted = moekit.output.read_bytes()
    profile.write_bytes(b"\xef\xbb\xbf" + profile.read_bytes().replace(b"\n", b"\r\n"))
    second = counters(moekit, qwen3, "--profile", profile)
    assert first["misses"] == second["prefetched"] == second["hits"] > 0 == second["misses"]
    assert moekit.output.read_bytes() == wanted
    heading, layer = map(json.loads, profile.read_text().splitlines())
    assert heading == {"format": "moekit-profile", "version": 1}
    assert (layer["index"], layer["tokens"], sum(layer["uses"])) == (LAYER, 2 * TOKENS, 4 * TOKENS)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda text: text.replace('"version":1', '"version":2'), "newer moekit"),
        (lambda text: text.replace("-profile", "-trace"), "no moekit-profile"),
        (lambda text: text[:-9], "line 2"),
        (lambda text: text.replace('"uses":[', '"uses":[0,'), "length of 'uses'"),
        (lambda text: text.replace('"uses":[', '"uses":[0,').replace('s":8', 's":9'), "another"),
    ],
)
def test_a_bad_profile_is_refused_and_kept(moekit, tmp_path, qwen3, change, phrase):
    profile = tmp_path / "usage"
    output_bytes(moekit, qwen3, "--profile", profile)
    profile.write_text(text := change(profile.read_text()))
    moekit.refuses(qwen3, "usage", phrase, options=["--profile", profile])
    assert profile.read_text() == text


def test_a_failed_run_leaves_no_trace_or_profile(moekit, qwen3):
    folder = moekit.output.parent
    moekit.write_input(32)
    options = ["--trace", folder / "trace", "--profile", folder / "usage"]
    moekit.refuses(qwen3, "hidden size", options=options)
    moekit.refuses(qwen3, "cannot write", options=["--trace", folder / "none" / "trace"])


def test_an_output_that_fails_keeps_the_trace_back(moekit, qwen3):
    trace = moekit.output.parent / "trace"
    moekit.refuses(qwen3, "No space", options=["--trace", trace, "--weights-out", "/dev/full"])
    moekit.refuses(qwen3, "both go to", options=["--trace", trace, "--profile", trace])


def is_caught(process, number):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"SigCgt:\s*(\w+)", status)[1], 16) >> number - 1 & 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_recording_keeps_its_finished_calls(moekit, qwen3, number):
    trace, profile = moekit.output.with_name("trace"), moekit.output.with_name("profile")
    options = ["--tokens", "1", "--seconds", "3600", "--trace", trace, "--profile", profile]
    with subprocess.Popen(
        [*moekit.program, "bench", qwen3, *options],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job ignores SIGINT
    ) as process:
        while process.poll() is None and not is_caught(process, number):
            time.sleep(0.001)  # it starts to catch the signal once a call has finished
        process.send_signal(number)
        assert process.wait(60) == -number
    assert set(moekit.output.parent.iterdir()) == {trace, profile}
    traced = sum(json.loads(line).get("tokens", 0) for line in trace.read_text().splitlines())
    assert traced == json.loads(profile.read_text().splitlines()[1])["tokens"] > 0


def test_a_trace_holds_the_routing_and_replays(moekit, tmp_path, qwen3):
    trace, ids = tmp_path / "trace", tmp_path / "ids.npy"
    recorded = counters(moekit, qwen3, "--trace", trace, "--experts-out", ids)
    call = json.loads(trace.read_text().splitlines()[-1])
    assert call["ids"] == np.load(ids).ravel().tolist()
    row = bench_row(moekit, qwen3, "--replay", trace, "--memory", "1M")
    assert (row["calls"], row["tokens"], row["misses"]) == (1, TOKENS, recorded["misses"])


@pytest.mark.parametrize(("index", "experts", "phrase"), [(0, 8, "layer 0"), (LAYER, 9, "count")])
def test_another_models_trace_is_refused(moekit, tmp_path, qwen3, index, experts, phrase):
    trace = write_trace(tmp_path / "trace", [index], experts, [(0, [1])])
    done = moekit("bench", qwen3, "--replay", trace)
    assert done.returncode == 1
    assert phrase in done.stderr


def test_resident_rules_reach_the_last_chunk_and_tell_what_they_did(moekit, tmp_path, qwen3):
    tokens, tail, resident, ids = 2100, 60, tmp_path / "resident.npy", tmp_path / "ids.npy"
    np.save(moekit.input, np.random.default_rng(0).normal(size=(tokens, 64)).astype(np.float32))
    np.save(moekit.token_ids, np.zeros(tokens, np.int32))
    np.save(resident, [2, 5])
    output_bytes(moekit, qwen3, "--experts-out", ids)
    plain = np.load(ids)
    rule = ["--resident", resident, "--resident-bonus", 40, "--protect", 0, "--exact-tail", tail]
    told = counters(moekit, qwen3, "--experts-out", ids, *rule)
    assert (np.sort(np.load(ids)[:-tail]) == [2, 5]).all()
    assert (np.load(ids)[-tail:] == plain[-tail:]).all()
    assert told["replaced"] == np.isin(plain[:-tail], [2, 5], invert=True).sum()
    np.save(resident, [8])
    ids.unlink()
    moekit.refuses(qwen3, "resident.npy", "is 8", options=rule)


def test_a_rule_on_the_live_cache_raises_the_hit_rate(moekit, qwen3):
    least = least_budget(moekit, qwen3)
    options = ["--tokens", 1, "--seconds", 0, "--memory", f"{3 * least}K"]
    ruled = bench_row(moekit, qwen3, *options, "--resident-bonus", 40, "--protect", 0)
    assert ruled["misses"] == 0 < bench_row(moekit, qwen3, *options)["misses"]
