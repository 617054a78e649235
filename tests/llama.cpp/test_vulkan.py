"""Beside a real second back end: llama.cpp's Vulkan, on Mesa's software GPU."""

import re

import host
import pytest
from host import PROGRAMS, assert_rounded, calls, logits, plain
from whole_models import GPT_OSS, QWEN3, Model, with_every_expert

pytestmark = pytest.mark.skipif(host.NAME != "conda", reason="only that host has Vulkan")

VULKAN = {
    "VK_ICD_FILENAMES": str(PROGRAMS.parent / "share/vulkan/icd.d/lvp_icd.x86_64.json"),
    "GGML_VK_VISIBLE_DEVICES": "0",
    "GGML_OP_OFFLOAD_MIN_BATCH": "8",
    # Nearly all the time goes to compiling shaders, so they are the plainest, and not optimised.
    "GGML_VK_DISABLE_COOPMAT": "1",
    "GGML_VK_DISABLE_COOPMAT2": "1",
    "GGML_VK_DISABLE_F16": "1",
    "GALLIVM_PERF": "nopt",
    "MESA_SHADER_CACHE_DIR": str(host.PLUGINS / "shaders"),
}
FREE_MIB = 4096


def matmuls_on_gpu(result):
    """By the scheduler's own account of the graphs that ran, which follow those it reserved for."""
    ran = result.log.rpartition("sched_reserve:")[2]
    return len(re.findall(r"\(MUL_MAT_ID\): +\S+ \( *\S+\) \[Vulka", ran))


def test_prompts_go_to_the_gpu_and_generation_is_fused(tmp_path):
    """The prompt is cut into batches of 8, so each begins while the GPU has the last one's work."""
    model = Model(with_every_expert(GPT_OSS)).save(tmp_path)
    arguments = [model, "--on-cpu=_exps", "--ubatch=8", "--verbose"]
    settings = VULKAN | {"GGML_SCHED_DEBUG": "2", "LLAMA_GRAPH_REUSE_DISABLE": "1"}
    batched, generated = 4 * 2 - 1, 8 * 2  # calls of a layer: see LAYER_CALLS in host.py
    expected = plain(*arguments, **settings)
    result = logits(*arguments, MOEKIT_OFFLOAD="0", **settings)
    assert matmuls_on_gpu(result) == matmuls_on_gpu(expected) == 3 * batched
    assert result.calls == {"fused": generated, "unfused": 0, "dense": 0}
    assert_rounded(result, expected, 1e-3)

    kept = logits(*arguments, MOEKIT_OFFLOAD="never", **settings)
    assert matmuls_on_gpu(kept) == 0
    assert kept.calls == {"fused": batched + generated, "unfused": 0, "dense": 0}
    assert_rounded(kept, expected, 1e-3)


@pytest.fixture
def run_fitted(tmp_path):
    """Runs a program on a model with 36 MiB of experts, and a GPU that has room for 24 MiB."""
    model = Model(QWEN3.but(layers=6, intermediate_size=1024)).save(tmp_path)
    arguments = ["-m", model, "-c", "64", "-ub", "32", "-fa", "off", "-fitt", FREE_MIB - 24]
    settings = VULKAN | host.with_free_memory(tmp_path, FREE_MIB * 1024)

    def run(program, *more, plugin=host.OWN, **others):
        done = host.run(PROGRAMS / program, *arguments, *more, plugin=plugin, **settings, **others)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.parametrize(("offload", "copies"), [("auto", 2), ("never", 1)])
def test_fit_places_layers_as_before_and_counts_moekits_memory(run_fitted, offload, copies):
    def host_mib(done):
        return int(re.findall(r"- Host +\| +\d+ = +(\d+)", done.stderr)[-1])

    expected = run_fitted("llama-fit-params", "-v", plugin=None)
    result = run_fitted("llama-fit-params", "-v", MOEKIT_OFFLOAD=offload)
    assert "=CPU" in expected.stdout
    assert result.stdout == expected.stdout
    assert host_mib(result) == copies * host_mib(expected) > 0


def test_a_model_larger_than_the_gpu_loads_and_generates(run_fitted):
    generate = ["llama-completion", "-p", "a", "-n", "4", "--temp", "0", "-no-cnv", "--ignore-eos"]
    generate += ["--no-warmup", "-ctk", "f32", "-ctv", "f32"]
    expected = run_fitted(*generate, plugin=None)
    result = run_fitted(*generate)
    assert result.stdout == expected.stdout
    assert calls(result.stderr)["fused"] >= 4
