"""The command line: usage, output files, progress, `bench` and peak memory."""

import json
import os
import pty
import resource
import subprocess

import gguf_models
import numpy as np
import pytest
from conftest import LAYER, TOKENS
from hf_models import FAMILIES, Model
from oracle import worst_error

MODEL_ID = "ibm-granite/granite-3.1-1b-a400m-instruct"
RUN = ["run", "model", "--layer", "1", "--input", "x.npy", "--output", "y.npy"]


@pytest.fixture
def model():
    return Model(FAMILIES["deepseek_v3"])


@pytest.fixture
def path(model, tmp_path):
    return model.save(tmp_path / "model")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([], "usage:"),
        (["walk\x1b[31m"], "unknown command 'walk?[31m'"),
        (["run"], "MODEL is missing"),
        (RUN[:-2], "--output is missing"),
        (RUN[:-1], "--output wants a value"),
        ([*RUN, "other"], "what is 'other'"),
        ([*RUN, "--colour"], "unknown option '--colour'"),
        ([*RUN, "-xy"], "unknown option '-x'"),
        ([*RUN, "--experts", "ids.npy"], "run takes no --experts"),
        ([*RUN, "--layer", "1x"], "not '1x'"),
        ([*RUN, "--threads", "0"], "--threads wants a whole number from 1"),
        ([*RUN, "--precision", "f64"], "there is: fast, f32, bf16, reference, fine"),
        ([*RUN, "--quantize", "int3"], "int3"),
        ([*RUN, "--isa", "vax"], "there is: portable"),
        ([*RUN, "--device", "tpu"], "tpu"),
        (["bench", "--preset", "gpt-9"], "unknown preset 'gpt-9'"),
        (["bench", "--preset", "olmoe", "--format", "Q9"], "unknown format 'Q9'"),
        (["bench", "model", "--preset", "olmoe"], "in place of MODEL"),
        (["bench", "model", "--tokens", "1,,2"], "--tokens"),
        (["bench", "model", "--seconds", "nan"], "--seconds"),
    ],
)
def test_wrong_usage(moekit, arguments, phrase):
    done = moekit(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert phrase in done.stderr


@pytest.mark.parametrize("command", ["run", "inspect", "bench", "check"])
def test_help(moekit, command):
    assert f"\n  {command} " in moekit("--help").stdout
    done = moekit(command, "--help")
    assert done.returncode == 0
    assert done.stdout.startswith(f"usage: moekit {command} MODEL")
    assert moekit("help", command).stdout == done.stdout


@pytest.mark.parametrize("path", [MODEL_ID, "nowhere", "./no", "a/b/c", "models/a.gguf"])
def test_only_a_model_id_is_explained_as_one(moekit, path):
    done = moekit("inspect", path)
    assert done.returncode == 1
    assert done.stderr.startswith(f"moekit: {path}: No such file")
    assert (f"'hf download {path}'" in done.stderr) == (path == MODEL_ID)


def test_routing_is_written_best_first(moekit, model, path):
    x = moekit.write_input(64).astype(np.float64)
    files = moekit.folder / "ids.npy", moekit.folder / "weights.npy"
    assert moekit.run(path, "--experts-out", files[0], "--weights-out", files[1]).returncode == 0
    ids, weights = map(np.load, files)
    wanted_ids, wanted_weights = zip(*(model.layer.route(row, 0) for row in x), strict=True)
    assert (ids.dtype, weights.dtype) == (np.int32, np.float32)
    assert np.array_equal(ids, wanted_ids)
    assert worst_error(weights, wanted_weights) < 1e-5


@pytest.mark.parametrize(("bits", "least", "most"), [("int8", 0.003, 0.03), ("int4", 0.05, 0.25)])
def test_quantizing_at_load(moekit, model, path, bits, least, most):
    wanted = model.layer(moekit.write_input(64), range(TOKENS))
    assert moekit.run(path, "--quantize", bits).returncode == 0
    assert least < worst_error(np.load(moekit.output), wanted) < most


@pytest.mark.parametrize(
    ("target", "phrase"),
    [("no/w.npy", "No such file"), (".", "Is a directory"), ("out/y.npy", "two outputs")],
)
def test_one_bad_output_leaves_none(moekit, path, target, phrase):
    moekit.refuses(path, phrase, options=["--weights-out", moekit.folder / target])


def test_a_failed_write_keeps_the_old_file(moekit, path):
    moekit.output.write_text("old")
    done = subprocess.run(
        [*moekit.program, "run", path, *RUN[2:5], moekit.input, "--output", moekit.output],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "y.npy: File too large" in done.stderr
    assert [file.read_text() for file in moekit.output.parent.iterdir()] == ["old"]


def test_output_follows_a_link_and_may_be_a_pipe(moekit, path):
    wanted = moekit.result(path, "fast")
    link, command = moekit.folder / "link.npy", ["run", path, *RUN[2:5], moekit.input, "--output"]
    moekit.output.write_text("old")
    moekit.output.chmod(0o600)
    link.symlink_to(moekit.output)
    assert moekit(*command, link).returncode == 0
    assert link.is_symlink()
    assert moekit.output.stat().st_mode & 0o777 == 0o600
    assert np.array_equal(np.load(moekit.output), wanted)
    piped = subprocess.run([*moekit.program, *command, "/dev/stdout"], capture_output=True)
    assert piped.stdout == moekit.output.read_bytes()
    log = moekit.folder / "log"
    log.write_bytes(b"before")
    with log.open("ab") as file:
        subprocess.run([*moekit.program, *command, "/dev/stdout"], stdout=file, check=True)
    assert log.read_bytes() == b"before" + piped.stdout


def test_a_terminal_changes_no_bit(moekit, path):
    wanted = moekit.result(path, "fast")
    moekit.output.unlink()
    ends = pty.openpty()
    command = ["run", path, *RUN[2:5], moekit.input, "--output", moekit.output]
    subprocess.run([*moekit.program, *command], stderr=ends[1], check=True)
    for end in ends:
        os.close(end)
    assert np.array_equal(np.load(moekit.output), wanted)


def test_bench_prints_a_line_for_each_count(moekit, path):
    done = moekit("bench", path, "--tokens", "1,7", "--seconds", 0, "--verify", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["tokens"] for line in lines] == [1, 7]
    for line in lines:
        operations = 2 * line["tokens"] * 64 * (3 * (3 + 1) * 96 + 8)
        assert line["gop_per_s"] * line["ms_per_layer"] * 1e6 == pytest.approx(operations, 1e-5)
        assert 0 < line["error"] < 1e-5
        assert line["may_be_cached"]


def test_bench_counts_operations_in_the_latent_width(moekit, tmp_path):
    keys = {"embedding_length": 128, "moe_latent_size": 64}
    model = gguf_models.Model(gguf_models.QWEN3.but(keys, architecture="maion-coder"))
    model.linears("ffn_gate_inp", "F32", (8, 128))
    model.linears("ffn_latent_down", "F32", (64, 128))
    model.linears("ffn_latent_up", "F32", (128, 64))
    done = moekit("bench", model.save(tmp_path), "--tokens", 1, "--seconds", 0, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    line = json.loads(done.stdout)
    operations = 2 * (3 * model.recipe.rule.top_k * 32 * 64 + (8 + 2 * 64) * 128)
    assert line["gop_per_s"] * line["ms_per_layer"] * 1e6 == pytest.approx(operations, 1e-5)


def test_a_preset_runs_and_shows_progress_on_a_terminal(moekit):
    screen, terminal = pty.openpty()
    options = ["--preset", "granite-1b", "--tokens", "1,2,3", "--seconds", "0.3"]
    done = subprocess.run(
        [*moekit.program, "bench", *options], stdout=subprocess.PIPE, stderr=terminal, text=True
    )
    os.close(terminal)
    assert done.returncode == 0
    assert "8 of 32 by softmax" in done.stdout
    assert done.stdout.count("% of ") == 3
    assert b"token counts timed: 2 of 3" in os.read(screen, 1 << 16)
    os.close(screen)


def peak_bytes(moekit, path):
    """GNU time stands between, because a child's peak starts from its parent's size."""
    files = ["--input", moekit.input, "--output", moekit.output]
    command = [*moekit.program, "run", path, "--layer", LAYER, "--threads", 2, *files]
    done = subprocess.run(["time", "-f", "%M", *map(str, command)], capture_output=True, check=True)
    return int(done.stderr) * 1024


def test_loaded_experts_are_held_once(moekit, tmp_path):
    recipe = gguf_models.Recipe(hidden=1024, intermediate_size=256, types=("Q4_K",) * 3)
    model = gguf_models.Model(recipe)
    for name, (data, kind) in model.tensors.items():
        if "_exps" in name:
            wider = (1, 1, 32) if "down" in name else (1, 32, 1)
            model.tensors[name] = (np.tile(data, wider), kind)
    path = model.save(tmp_path / "model")
    moekit.write_input(1024)
    np.save(moekit.input, np.tile(np.load(moekit.input), (4, 1)))
    size = path.stat().st_size
    assert size < peak_bytes(moekit, path) < 1.15 * size + (8 << 20)
