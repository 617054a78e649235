"""ggml 1.0.0 beside the GPUs of simulated_gpus.c, whose arithmetic is the CPU's."""

import re

import host
import pytest
from host import LAYER_CALLS, assert_exact, assert_fused, logits, plain
from whole_models import FAMILIES, GPT_OSS, QWEN3, Model

GPU = {"GGML_BACKEND_PATH": str(host.BUILT / "simulated-gpus.so")}
CPU_MOE = "--on-cpu=_exps"
WIDE = QWEN3.but(intermediate_size=1024)
WIDE_KIB = WIDE.layers * WIDE.experts * 3 * WIDE.hidden * WIDE.intermediate_size * 4 // 1024


def matmuls_on_gpu(result):
    return int(re.search(r"simulated: matmuls=(\d+)", result.log)[1])


def both(model, *arguments, **settings):
    """The results with the plug-in and without, which must agree."""
    result = logits(model, *arguments, **GPU, **settings)
    expected = plain(model, *arguments, **GPU, **settings)
    assert_exact(result, expected)
    return result, expected


@pytest.mark.parametrize("mode", [(), ("--no-mmap",), ("--mlock",)], ids=str)
@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", "merged", "scaled"])
def test_the_gpu_borrows_the_prompt_and_moekit_generates(tmp_path, name, mode):
    result, expected = both(
        Model(FAMILIES[name]).save(tmp_path), CPU_MOE, *mode, MOEKIT_OFFLOAD="0"
    )
    assert matmuls_on_gpu(result) == matmuls_on_gpu(expected) > 0
    assert result.calls == {"fused": LAYER_CALLS - 2, "unfused": 0, "dense": 0}
    assert result.log.count("held twice") == 1


@pytest.mark.parametrize(("setting", "borrowed"), [("8.9", 6), ("9.1", 0), ("never", 0)])
def test_the_threshold_is_in_tokens_for_each_expert(qwen3, setting, borrowed):
    """The prompt has 24 tokens, each for 3 of 8 experts."""
    result, _ = both(qwen3, CPU_MOE, MOEKIT_OFFLOAD=setting)
    assert matmuls_on_gpu(result) == borrowed
    assert result.calls["fused"] == LAYER_CALLS - borrowed // 3


def test_by_default_the_threshold_is_measured(tmp_path):
    result, _ = both(Model(WIDE).save(tmp_path), CPU_MOE)
    pattern = r"from (\S+) tokens an expert: the bus moves (\S+) GB/s, and moekit takes (\S+) micro"
    tokens, speed, microseconds = map(float, re.search(pattern, result.log).groups())
    expert_bytes = WIDE_KIB * 1024 / WIDE.layers / WIDE.experts
    assert tokens == pytest.approx(expert_bytes / speed / microseconds / 1e3, rel=0.02, abs=0.06)


@pytest.mark.parametrize("name", ["gpt-oss", "scaled"])
def test_biases_and_scales_meant_for_the_gpu_do_not_cut_the_layer(tmp_path, name):
    model = Model(FAMILIES[name]).save(tmp_path)
    assert_fused(both(model, "--on-cpu=_exps.weight", MOEKIT_OFFLOAD="never")[0])


@pytest.mark.parametrize("option", ["--on-cpu=blk.0.*_exps", "--gpu-layers=2"])
def test_only_what_was_meant_for_the_cpu_comes_to_moekit(tmp_path, option):
    model = Model(WIDE.but(dense_type="Q8_0", top_k=8)).save(tmp_path)
    result = logits(model, option, "--verbose", MOEKIT_OFFLOAD="never", **GPU)
    expected = plain(model, option, "--verbose", **GPU)
    host.assert_rounded(result, expected)
    assert result.calls == {"fused": 10, "unfused": 0, "dense": 0}
    assert result.buffers()["GPU0"] == expected.buffers()["GPU0"]
    assert result.buffers()["moekit"] == WIDE_KIB / 1024 / WIDE.layers


@pytest.mark.parametrize("setting", ["0", "never"])
@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", "merged", "scaled"])
def test_the_misses_of_the_gpus_cache_are_one_call(tmp_path, name, setting):
    model = Model(FAMILIES[name]).save(tmp_path)
    result, expected = both(model, CPU_MOE, "--cache-kib=288", MOEKIT_OFFLOAD=setting)
    assert matmuls_on_gpu(result) >= 2 * 2 * 8
    assert setting == "never" or matmuls_on_gpu(result) == matmuls_on_gpu(expected)
    assert result.calls["fused"] >= 2 * 8
    assert result.calls["unfused"] == 0


def test_two_gpus_keep_their_pipeline(tmp_path):
    for result in both(Model(GPT_OSS).save(tmp_path), "--verbose", SIMULATED_GPUS="2"):
        assert "pipeline parallelism enabled" in result.log
        assert matmuls_on_gpu(result) == 3 * LAYER_CALLS


@pytest.mark.parametrize(
    ("room", "message", "fused", "borrowed"),
    [
        (4, "held twice", LAYER_CALLS - 2, 6),
        (1.6, "stay with llama.cpp", 0, 6),
        (0.5, "held once", LAYER_CALLS, 0),
    ],
)
def test_weights_are_held_twice_only_if_both_copies_fit(tmp_path, room, message, fused, borrowed):
    free = host.with_free_memory(tmp_path, int(room * WIDE_KIB))
    result, _ = both(Model(WIDE).save(tmp_path), CPU_MOE, MOEKIT_OFFLOAD="0", **free)
    assert message in result.log
    assert (result.calls["fused"], matmuls_on_gpu(result)) == (fused, borrowed)


def test_no_memory_is_reserved_for_what_lives_on_the_gpu(tmp_path):
    """One layer of six stays in RAM, which could not hold the file."""
    free = host.with_free_memory(tmp_path, WIDE_KIB)
    model = Model(WIDE.but(layers=6)).save(tmp_path)
    result, _ = both(model, "--on-cpu=blk.0.*_exps", MOEKIT_OFFLOAD="never", **free)
    assert result.calls["fused"] == 10
    assert "budget" not in result.log
