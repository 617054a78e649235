"""Loading, sharing and unloading models, and the memory and threads that they take."""

import host
import numpy as np
import pytest
from host import assert_exact, assert_fused, logits, plain
from whole_models import GPT_OSS, QWEN3, Model, with_every_expert

LOAD_MODES = [(), ("--no-mmap",), ("--mlock",), ("--no-mmap", "--mlock")]
LARGE = with_every_expert(
    QWEN3.but(layers=8, hidden=256, intermediate_size=1024, experts=16, types=("Q8_0",) * 3)
)
EXPERT_KIB = (
    LARGE.layers * LARGE.experts * 3 * LARGE.hidden * LARGE.intermediate_size * 34 // 32 // 1024
)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = Model(LARGE).save(tmp_path_factory.mktemp("large"))
    yield path, plain(path, "--no-mmap")
    path.unlink()


@pytest.mark.parametrize("mode", [*LOAD_MODES, ("--watch=MUL_MAT_ID",)], ids=str)
def test_experts_are_held_once(large, mode):
    path, expected = large
    result = logits(path, *mode)
    assert result.calls["fused"] or result.calls["unfused"]
    host.assert_rounded(result, expected)
    once = expected.status("running.VmRSS")
    assert result.status("running.VmRSS") < once + 0.25 * EXPERT_KIB
    assert result.status("running.VmHWM") < once + 0.4 * EXPERT_KIB
    assert result.status("unloaded.VmRSS") < result.status("running.VmRSS") - 0.95 * EXPERT_KIB


def test_the_hosts_lock_does_not_keep_a_second_copy(tmp_path):
    """On a model within the usual limit of locked memory, where the host's lock succeeds."""
    path = Model(QWEN3.but(intermediate_size=256)).save(tmp_path)
    file_kib = path.stat().st_size / 1024
    assert plain(path, "--mlock").status("running.VmLck") > 0.9 * file_kib
    assert logits(path, "--mlock").status("running.VmLck") < 0.1 * file_kib


@pytest.mark.parametrize("mode", LOAD_MODES, ids=str)
def test_split_files(tmp_path, mode):
    model = Model(GPT_OSS)
    first = model.save(tmp_path / "split", split_max_tensors=5)
    assert first.name.startswith("model-00001-of-")
    result = logits(first, *mode)
    assert_fused(result)
    assert "held twice" not in result.log
    assert_exact(result, plain(model.save(tmp_path / "whole")))


def test_dropped_pages_can_be_read_again(qwen3):
    result = logits(qwen3, "--no-mmap", MOEKIT_PRECISION="reference")  # reads them on every call
    assert_fused(result)
    assert_exact(result, plain(qwen3))


@pytest.mark.parametrize("mode", LOAD_MODES[:2], ids=str)
def test_another_open_file_with_the_same_names_is_not_mistaken(tmp_path, qwen3, mode):
    other = Model(QWEN3.but(seed=1)).save(tmp_path / "other")
    output = tmp_path / "logits.bin"
    script = 'other=$1; shift; exec "$@" 3<"$other" 9<"$other"'
    done = host.run("sh", "-c", script, "-", other, host.BUILT / "logits", output, qwen3, *mode)
    assert host.calls(done.stderr)["fused"] > 0
    got = np.fromfile(output, np.float32)
    np.testing.assert_array_equal(got, logits(qwen3).logits.ravel())


def test_models_one_after_another(tmp_path, qwen3):
    others = [Model(QWEN3.but(seed=1)).save(tmp_path / "b"), Model(GPT_OSS).save(tmp_path / "c")]
    result = logits(qwen3, *others, qwen3)
    assert_fused(result, runs=4)
    assert result.log.count("moekit: active") == 1
    assert_exact(result, plain(qwen3, *others, qwen3))


def test_contexts_share_a_model_at_the_same_time(qwen3):
    result = logits(qwen3, "--contexts=4", "--threads=1", "--batch-threads=1")
    assert_fused(result, runs=4)
    np.testing.assert_array_equal(result.logits, np.tile(logits(qwen3).logits, (4, 1)))


@pytest.mark.parametrize("threads", [1, 3])
def test_it_runs_on_the_hosts_threads_and_no_others(large, threads):
    arguments = [f"--threads={threads}", f"--batch-threads={threads}"]
    result = logits(large[0], *arguments, OMP_NUM_THREADS="7", MKL_NUM_THREADS="1")
    assert result.status("running.Threads") == result.status("started.Threads") + threads - 1


def test_tensors_that_an_override_sends_in_vain_go_back(tmp_path):
    model = Model(GPT_OSS).save(tmp_path)
    result = logits(model, "--override=.")
    assert_fused(result)
    assert_exact(result, plain(model))


def test_ggml_alone():
    done = host.run(host.BUILT / "graphs")
    assert done.returncode == 0, done.stderr
    assert host.calls(done.stderr)["unfused"] == 5
    assert done.stderr.count("held twice") == 1
    assert "moekit: blk.0.ffn_up_exps.weight: " in done.stderr
