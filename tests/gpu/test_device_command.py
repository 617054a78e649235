"""`run` and `bench` with --device."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hf_models import QWEN3, Model
from oracle import worst_error
from packed_files import with_every_layer, write_gguf_imatrix
from residual_models import CASES, HIDDEN, WIDTH, add_tensors, make_model
from test_bitsandbytes import CONFIG, nf4

PROGRAM = os.environ.get("MOEKIT", str(Path(__file__).parents[2] / "build" / "moekit"))
DEVICE = ["--device", os.environ.get("MOEKIT_DEVICE", "opencl")]
TOKENS = 20


def command(*arguments, **environment):
    words = [PROGRAM, *map(str, arguments)]
    return subprocess.run(
        words, capture_output=True, text=True, check=False, env=os.environ | environment
    )


class Runner:
    def __init__(self, folder, family="qwen4_exp", width=HIDDEN):
        model = make_model(family)
        add_tensors(model, CASES[family][1])
        self.model, self.output = model.save(folder / "model"), folder / "y.npy"
        np.save(folder / "x.npy", np.random.default_rng(0).normal(size=(TOKENS, width)))
        self.words = ["run", self.model, "--layer", 1, "--input", folder / "x.npy"]
        self.words += ["--output", self.output, "--precision", "f32"]

    def matches(self, *options, device_options=()):
        """Gives the tokens that went through tiles, and the requests left to the CPU."""
        assert command(*self.words, *options, "--precision", "reference").returncode == 0
        wanted = np.load(self.output)
        done = command(*self.words, *options, *DEVICE, *device_options, "--counters")
        assert done.returncode == 0, done.stderr
        assert worst_error(np.load(self.output), wanted) <= 2e-5
        return tuple(map(int, re.search(r"(\d+) in tiles, (\d+) requests", done.stderr).groups()))


@pytest.mark.parametrize("family", ["qwen4_exp", "deepseek_v4"])
def test_residuals_run_on_the_device(tmp_path, family):
    assert Runner(tmp_path, family, WIDTH).matches("--residual") == (TOKENS, 0)


def test_quantising_and_resident_rules(tmp_path):
    np.save(tmp_path / "resident.npy", np.array([1, 2]))
    rule = ["--resident", tmp_path / "resident.npy", "--resident-bonus", 2, "--protect", 0]
    assert Runner(tmp_path).matches("--quantize", "int8", *rule, "--exact-tail", 3) == (TOKENS, 0)


@pytest.mark.parametrize(
    "split", [(), ("--device-memory", "30K"), ("--device-cache", "100K")], ids=str
)
def test_the_device_takes_calibrated_experts_from_a_packed_file(tmp_path, split):
    """Only the file has these weights: quantising the model again would give others."""
    runner = Runner(tmp_path)
    runner.words[1] = with_every_layer(Model(QWEN3)).save(tmp_path / "whole")
    squares = np.random.default_rng(1).lognormal(0, 2, (8, HIDDEN))
    imatrix = write_gguf_imatrix(tmp_path / "imatrix", {"blk.1.ffn_up_exps.weight": squares})
    options = "--quantize", "int4", "--imatrix", imatrix, "--output", tmp_path / "packed"
    assert command("pack", runner.words[1], *options).returncode == 0
    runner.matches("--quantize", "int4", device_options=split)
    uncalibrated = np.load(runner.output)
    runner.matches("--packed", tmp_path / "packed", device_options=split)
    assert worst_error(np.load(runner.output), uncalibrated) > 1e-3


def test_a_profile_puts_the_most_used_experts_on_the_device(tmp_path):
    runner = Runner(tmp_path)
    assert command(*runner.words, "--experts-out", tmp_path / "ids.npy").returncode == 0
    uses = np.bincount(np.load(tmp_path / "ids.npy").ravel())
    split = ["--device-memory", "30K", "--memory", "1M", "--profile", tmp_path / "profile"]
    first = runner.matches(device_options=split)[1]
    held = list(uses.sum() - np.cumsum(uses)).index(first) + 1
    for _ in range(2):  # the second shows that the device's uses reached the profile
        assert runner.matches(device_options=split)[1] == np.sort(uses)[:-held].sum() < first


def test_a_device_cache_takes_a_profile_and_leaves_a_whole_trace(tmp_path):
    runner = Runner(tmp_path)
    assert command(*runner.words, "--experts-out", tmp_path / "ids.npy").returncode == 0
    ids = np.load(tmp_path / "ids.npy")
    cached = ["--device-cache", "30K", "--fixed-placement", "--profile", tmp_path / "profile"]
    first = runner.matches(device_options=[*cached, "--trace", tmp_path / "trace"])[1]
    assert json.loads((tmp_path / "trace").read_text().splitlines()[-1])["ids"] == list(ids.flat)
    uses = np.bincount(ids.ravel())
    held = list(uses.sum() - np.cumsum(uses)).index(first) + 1
    assert runner.matches(device_options=cached)[1] == np.sort(uses)[:-held].sum() < first
    assert runner.matches(device_options=["--device-cache", "auto"]) == (TOKENS, 0)


@pytest.mark.parametrize(
    ("options", "status", "phrase"),
    [
        (["--device", "opencl:99"], 1, "OpenCL"),
        (["--device", "cuda:99"], 1, "CUDA"),
        (["--device-memory", "1G"], 2, "needs --device"),
        ([*DEVICE, "--device-memory", "much"], 2, "much"),
        ([*DEVICE, "--precision", "bf16"], 2, "fast or f32"),
        ([*DEVICE, "--memory", "1G"], 2, "need --device-memory"),
        (["--device-cache", "1G"], 2, "needs --device"),
        ([*DEVICE, "--device-cache", "1G", "--device-memory", "1G"], 2, "either"),
        ([*DEVICE, "--device-cache", "auto", "--fixed-placement"], 2, "no automatic size"),
        ([*DEVICE, "--upload-tokens", "4"], 2, "need --device-cache"),
        (["--device-", "1G"], 2, "--device-memory needs"),  # newer flags leave it unambiguous
        ([*DEVICE, "--trace", "t"], 2, "without --device"),
    ],
)
def test_refusals(tmp_path, options, status, phrase):
    runner = Runner(tmp_path)
    done = command(*runner.words, *options)
    assert (done.returncode, phrase in done.stderr) == (status, True), done.stderr
    assert not runner.output.exists()


def test_nf4_is_refused(tmp_path):
    runner = Runner(tmp_path)
    runner.words[1] = Model(QWEN3.but(CONFIG(), layout=nf4, hidden=HIDDEN)).save(tmp_path / "nf4")
    done = command(*runner.words, *DEVICE)
    assert (done.returncode, "NF4 weights do not run" in done.stderr) == (1, True), done.stderr


def test_a_machine_without_an_opencl_platform(tmp_path):
    (tmp_path / "none").mkdir()
    words = [*Runner(tmp_path).words, "--device", "opencl"]
    done = command(*words, OCL_ICD_VENDORS=str(tmp_path / "none"))
    assert (done.returncode, "this machine has 0" in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize("budget", [[], ["--device-memory", "60K"], ["--device-cache", "60K"]])
def test_bench_verifies_and_names_the_device(tmp_path, budget):
    options = ["--layer", 1, "--tokens", "1,12", "--seconds", 0, "--verify", "--json"]
    done = command("bench", Runner(tmp_path).model, *options, *DEVICE, *budget)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["tokens"] for row in rows] == [1, 12]
    assert all(("device_hit_rate" in row) == ("--device-cache" in budget) for row in rows)
    assert all(row["device"] != "cpu" and 0 < row["error"] < 0.02 for row in rows)
