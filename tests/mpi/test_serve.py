"""`moekit serve`, with `moekit run` as its leader."""

import json
import re
import shutil
import subprocess

import gguf_models
import hf_models
import numpy as np
import pytest
from conftest import INT8_BY_256
from installation import BUILD
from oracle import worst_error
from packed_files import runs_of, with_every_layer
from ranks import build_setting, launch, run_words, take_outputs

GLM = hf_models.FAMILIES["glm4_moe"]


def serve_words(moekit, path, *options):
    return [*moekit.program, "serve", path, *options]


def alone(moekit, path, *options):
    return take_outputs(moekit, moekit(*run_words(moekit, path, *options)[len(moekit.program) :]))


def write_tokens(moekit, tokens, hidden):
    x = np.random.default_rng(1).normal(size=(tokens, hidden)).astype(np.float32)
    x[tokens // 2, 5], x[tokens // 3, 0] = np.nan, -np.inf
    np.save(moekit.input, x)
    np.save(moekit.token_ids, np.arange(tokens, dtype=np.int32) % 16)


def check_refused(moekit, done, phrase):
    assert done.returncode != 0
    assert re.search("^moekit: .*" + phrase, done.stderr, re.MULTILINE), done.stderr
    assert not list(moekit.output.parent.iterdir())


@pytest.fixture
def glm(tmp_path):
    return hf_models.Model(GLM).save(tmp_path / "model")


# From 32 tokens a server's work is sliced by experts, with several hundred by tokens, and past 2048
# there are several rounds, whose messages take every fragment.
@pytest.mark.parametrize(
    ("model", "servers", "tokens", "options"),
    [
        (hf_models.FAMILIES["deepseek_v4-hash"], 1, 40, ["--precision", "reference"]),
        (hf_models.FAMILIES["gpt_oss"], 2, 40, ["--precision", "bf16"]),
        (hf_models.FAMILIES["nemotron_h"], 3, 9, ["--quantize", "int4", "--threads", 2]),
        (hf_models.QUANTIZED["deepseek_v41-fp4"], 9, 200, []),
        (hf_models.QUANTIZED["gptq-act-order"], 1, 600, ["--isa", "portable"]),
        (gguf_models.WEIGHT_TYPES["mixed"], 2, 4500, []),
    ],
)
def test_it_writes_the_bytes_of_one_process(moekit, tmp_path, model, servers, tokens, options):
    writer = hf_models if isinstance(model, hf_models.Recipe) else gguf_models
    path = writer.Model(model).save(tmp_path)
    write_tokens(moekit, tokens, model.hidden)
    wanted = alone(moekit, path, *options)
    done = launch(run_words(moekit, path, *options), *[serve_words(moekit, path)] * servers)
    assert take_outputs(moekit, done) == wanted


def test_each_rank_maps_or_streams_its_own_packed_file(moekit, tmp_path):
    path = with_every_layer(hf_models.Model(GLM)).save(tmp_path / "model")
    write_tokens(moekit, 100, GLM.hidden)
    int4, packed = ("--quantize", "int4"), path / "int4.moekit"
    wanted = alone(moekit, path, *int4)
    assert moekit("pack", path, "--output", packed, *int4).returncode == 0
    streaming = serve_words(moekit, path, "--memory", "128K")
    for leader, server in ((), serve_words(moekit, path)), (("--memory", "128K"), streaming):
        done = launch(run_words(moekit, path, *int4, *leader), server)
        assert take_outputs(moekit, done) == wanted
    with packed.open("r+b") as file:
        file.seek(runs_of(file.read(), 1)[0, 0, 0])  # the servers have the first experts
        file.write(b"damage")
    done = launch(run_words(moekit, path, *int4), serve_words(moekit, path))
    check_refused(moekit, done, "rank 1: .*int4.moekit: the packed file is damaged")


def test_ranks_that_lack_memory_stream(moekit, glm):
    write_tokens(moekit, 100, GLM.hidden)
    wanted = alone(moekit, glm)
    budget = "--memory", "64K", "--counters"
    done = launch(run_words(moekit, glm, *budget), serve_words(moekit, glm, *budget))
    assert take_outputs(moekit, done) == wanted
    assert re.search(r"rank 1: cache: .* [1-9] evicted", done.stderr)


def test_a_server_reads_a_packed_file(moekit, glm, tmp_path):
    packed = tmp_path / "int4.moekit"
    assert moekit("pack", glm, "--output", packed, "--quantize", "int4").returncode == 0
    wanted = alone(moekit, glm, "--quantize", "int4")
    server = serve_words(moekit, glm, "--packed", packed)
    done = launch(run_words(moekit, glm, "--quantize", "int4"), server)
    assert take_outputs(moekit, done) == wanted
    check_refused(moekit, launch(run_words(moekit, glm), server), "rank 1: .*quantised")


def test_instruction_sets_mix_only_on_request(moekit, tmp_path):
    recipe = gguf_models.WEIGHT_TYPES["mixed"]
    path = gguf_models.Model(recipe).save(tmp_path)
    moekit.write_input(recipe.hidden)
    wanted = moekit.result(path, "f32")
    moekit.output.unlink()
    if moekit("--version").stdout.split()[-1] == "portable":
        pytest.skip("this CPU has one instruction set")
    leader, server = run_words(moekit, path), serve_words(moekit, path, "--isa", "portable")
    check_refused(moekit, launch(leader, server), "rank 1: its instruction set is portable.*-bits")
    done = launch(leader, [*server, "--unequal-bits"], serve_words(moekit, path))
    assert done.returncode == 0, done.stderr
    assert worst_error(np.load(moekit.output), wanted) < INT8_BY_256


def test_a_server_with_another_model_is_refused(moekit, glm, tmp_path):
    model = hf_models.Model(GLM)
    for name, tensor in model.tensors.items():
        if "down_proj" in name:
            tensor.data = np.zeros_like(tensor.data)
    servers = [serve_words(moekit, path) for path in (glm, model.save(tmp_path / "other"))]
    done = launch(run_words(moekit, glm), *servers)
    check_refused(moekit, done, "rank 2: its experts have other weights")


def test_ranks_that_cannot_start_end_all(moekit, glm, tmp_path):
    leader, server = run_words(moekit, glm), serve_words(moekit, glm)
    missing = serve_words(moekit, tmp_path / "nowhere")
    check_refused(moekit, launch(leader, server, missing), "rank 2: .*nowhere")
    check_refused(moekit, launch(server, server), "rank 0 leads, and cannot serve")
    check_refused(moekit, launch(leader, server, leader), "either every rank but 0")
    check_refused(moekit, moekit("serve", glm), "serve runs under mpirun")


def test_bench_leads_too(moekit, glm):
    bench = [*moekit.program, "bench", glm, "--tokens", 1, "--seconds", 0.01, "--json", "--verify"]
    done = launch(bench, serve_words(moekit, glm))
    assert done.returncode == 0, done.stderr
    line = json.loads(done.stdout)
    assert line["ranks"] == 2
    assert line["bytes_sent_per_token"] > 0


def test_a_package_without_mpi_says_how_to_add_it(moekit, glm, tmp_path):
    """As in a wheel: the command, and the transport's source."""
    folder = tmp_path / "libexec/moekit"
    shutil.copytree(BUILD / "libexec/moekit", folder, ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "bin").mkdir()
    ranks = run_words(moekit, glm), [shutil.copy(moekit.program[0], tmp_path / "bin"), "serve", glm]
    done = launch(*ranks)
    check_refused(moekit, done, "built without MPI")
    command = re.search(r"add it by: (.*)", done.stderr)[1]
    subprocess.run(command.replace("&& mpicc", "&& " + build_setting("MPI_C_COMPILER")), shell=True)
    assert take_outputs(moekit, launch(*ranks)) == alone(moekit, glm)
