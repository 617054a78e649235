"""`moekit run` and `moekit bench` under mpirun."""

import json
import os
import re
import shutil
import subprocess

import gguf_models
import hf_models
import mlp_models
import numpy as np
import pytest
import residual_models
from conftest import LAYER, TOKENS
from ranks import launch, run_words, take_outputs

GLM = hf_models.FAMILIES["glm4_moe"]


def check_same_bytes(moekit, ranks, path, *options):
    words = run_words(moekit, path, *options)
    alone = moekit(*words[len(moekit.program) :])
    wanted = take_outputs(moekit, alone)
    together = launch(*[words] * ranks)
    assert take_outputs(moekit, together) == wanted
    return alone, together


def check_refused(moekit, done, status, phrase):
    assert done.returncode == status, done.stderr
    messages = re.findall(r"^moekit: .*", done.stderr, re.MULTILINE)
    assert len(messages) == 1, done.stderr
    assert re.search(phrase, messages[0])
    assert not list(moekit.output.parent.iterdir())


@pytest.fixture
def glm(tmp_path):
    return hf_models.Model(GLM).save(tmp_path / "model")


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        (hf_models.FAMILIES["deepseek_v4-hash"], 2, ["--precision", "reference"]),
        (hf_models.FAMILIES["gpt_oss"], 3, ["--precision", "bf16"]),
        (hf_models.FAMILIES["nemotron_h"], 3, ["--quantize", "int4", "--threads", 2]),
        (hf_models.QUANTIZED["deepseek_v41-fp4"], 9, ["--precision", "bf16"]),
        (hf_models.QUANTIZED["gptq-act-order"], 2, ["--isa", "portable"]),
        (gguf_models.WEIGHT_TYPES["mixed"], 3, []),
    ],
)
def test_it_writes_the_bytes_of_one_process(moekit, tmp_path, model, ranks, options):
    writer = hf_models if isinstance(model, hf_models.Recipe) else gguf_models
    x = moekit.write_input(model.hidden)
    x[3, 5], x[4, 0] = np.nan, -np.inf
    np.save(moekit.input, x)
    check_same_bytes(moekit, ranks, writer.Model(model).save(tmp_path), *options)


@pytest.mark.parametrize("family", ["qwen4exp", "deepseek_v4-hash"])
def test_residual_streams(moekit, tmp_path, family):
    model = residual_models.make_model(family)
    residual_models.add_tensors(model, residual_models.CASES[family][1])
    moekit.write_input(residual_models.WIDTH)
    check_same_bytes(moekit, 2, model.save(tmp_path / "model"), "--residual")


def test_rules_know_what_every_rank_holds(moekit, glm):
    """The first chunk of tokens loads two experts, and the second is then drawn to those."""
    x = np.random.default_rng(1).normal(size=(2100, GLM.hidden)).astype(np.float32)
    x[:2048] = x[0]
    np.save(moekit.input, x)
    np.save(moekit.token_ids, np.zeros(len(x), np.int32))
    rule = ["--resident-bonus", 5, "--protect", 0, "--exact-tail", 3, "--counters"]
    alone, together = check_same_bytes(moekit, 3, glm, *rule)
    departure = re.search(r"routing: [1-9].*", alone.stderr)[0]
    assert together.stderr.count(departure) == 1


def test_a_given_resident_set(moekit, glm, tmp_path):
    np.save(tmp_path / "resident.npy", np.array([0, 7], np.int32))
    rule = ["--resident", tmp_path / "resident.npy", "--skip-below", 0.6, "--protect", 0]
    check_same_bytes(moekit, 2, glm, *rule)


def test_caches_together_read_what_one_would(moekit, glm):
    alone, together = check_same_bytes(moekit, 3, glm, "--memory", "64K", "--counters")
    for pattern in (r"\d+ misses", r"\S+ kB read"):
        assert re.findall(pattern, together.stderr) == re.findall(pattern, alone.stderr) != []
    assert "budget 197 kB" in together.stderr
    assert re.search(rf"ranks: 3, which sent \d+ bytes for {TOKENS} tokens", together.stderr)


def test_other_ranks_need_only_their_own_experts(moekit, glm, tmp_path):
    """Rank 1 holds experts 0 to 3. Its copy of the rest is wrong, and it has no input or output."""
    wanted = take_outputs(moekit, moekit(*run_words(moekit, glm)[1:]))
    model = hf_models.Model(GLM)
    for name, tensor in model.tensors.items():
        if re.search(r"experts\.[4-7]\.|shared", name):
            tensor.data = np.zeros_like(tensor.data)
    nowhere = ["--input", tmp_path / "no/x.npy", "--output", tmp_path / "no/y.npy"]
    other = [*moekit.program, "run", model.save(tmp_path / "other"), "--layer", LAYER, *nowhere]
    assert take_outputs(moekit, launch(run_words(moekit, glm), other)) == wanted


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--precision", "f32"], "rank 1: its precision is f32, but rank 0's is fast"),
        (["--layer", 7], "rank 1: .*layer 7 is out of range"),
        (["--memory", "1K"], "rank 1: .*budget of 1024 bytes is too small"),
        (["--threads", "many"], "rank 1: --threads wants"),
    ],
)
def test_one_ranks_bad_option_ends_all(moekit, glm, options, phrase):
    words = run_words(moekit, glm)
    check_refused(moekit, launch(words, [*words, *options], words), 1, phrase)


def test_one_ranks_missing_or_short_file_ends_all(moekit, glm, tmp_path):
    words = [run_words(moekit, path) for path in (glm, glm, tmp_path / "copy")]
    check_refused(moekit, launch(*words), 1, "rank 2: .*copy")
    os.truncate(shutil.copytree(glm, tmp_path / "copy") / "model.safetensors", 100_000)
    check_refused(moekit, launch(*words), 1, "rank 2: .*copy/model.safetensors")


def test_rank_0s_bad_input_ends_all(moekit, glm):
    moekit.write_input(GLM.hidden + 1)
    check_refused(moekit, launch(*[run_words(moekit, glm)] * 2), 1, "hidden size is 64")


@pytest.mark.parametrize("flag", ["--trace", "--profile"])
def test_files_of_one_cache_are_refused(moekit, glm, flag):
    words = run_words(moekit, glm, flag, moekit.output.with_name("file"))
    check_refused(moekit, launch(words, words), 2, f"{flag} is about one cache")


def test_an_mlp_model_is_refused(moekit, tmp_path):
    words = run_words(moekit, mlp_models.Model().save(tmp_path / "mlp"))
    check_refused(moekit, launch(words, words), 2, "MLP model, which runs in one process")


@pytest.mark.parametrize("options", [["--verify"], ["--memory", "128K"]])
def test_bench_tells_the_bytes_sent(moekit, glm, options):
    words = [*moekit.program, "bench", glm, "--tokens", "1,64", "--seconds", 0, *options]
    done = launch(*[[*words, "--json"]] * 2)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(row["tokens"], row["ranks"]) for row in rows] == [(1, 2), (64, 2)]
    sent, visit = rows[1]["bytes_sent_per_token"], 20 + 2 * 4 * GLM.hidden
    assert visit / 4 < sent <= visit + 1
    assert rows[1]["link_ms_at_10_gbit"] == pytest.approx(64 * sent * 8 / 1e10 * 1e3)
    assert rows[1]["ms_per_layer"] > 0
    text = launch(words, words).stdout
    assert text.count("bytes a token") == text.count("2 on 1 machine") == 1


def test_without_its_mpi_part_it_refuses(moekit, glm, tmp_path):
    moekit.program = [shutil.copy(moekit.program[0], tmp_path)]
    done = launch(*[run_words(moekit, glm)] * 2)
    assert done.returncode != 0
    assert "started as 2 ranks, but its MPI part is missing" in done.stderr
    assert not list(moekit.output.parent.iterdir())
    take_outputs(moekit, launch(run_words(moekit, glm)))
    copies = launch(*[["env", "MOEKIT_MPI=0", *moekit.program, "--version"]] * 2)
    assert copies.stdout.count("moekit 0.") == 2


def test_another_mpis_launcher_is_refused(moekit, glm):
    words = [str(word) for word in run_words(moekit, glm)]
    environment = os.environ | {"MV2_COMM_WORLD_SIZE": "2"}
    done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=120)
    check_refused(moekit, done, 1, "2 ranks that cannot find each other")
