"""The plug-in and its settings, in llama.cpp's own programs."""

import re

import gguf
import host
import numpy as np
import pytest
from host import PROGRAMS, assert_fused, calls, logits, plain
from whole_models import GPT_OSS, QWEN3, TOKENS, Model, with_every_expert

CLI = [PROGRAMS / "llama-cli", "--single-turn", "--prompt", "hi", "-n", "4", "--ignore-eos"]


@pytest.mark.parametrize("option", [(), ("--cpu-moe",), ("-ot", "exps=moekit")], ids=str)
def test_the_chat_program(tmp_path, option):
    done = host.run(*CLI, "-m", Model(GPT_OSS).save(tmp_path), *option)
    assert done.returncode == 0, done.stderr
    assert calls(done.stderr)["fused"] >= 2 * 4
    assert done.stderr.count("moekit: active") == 1


def test_the_users_overrides_still_apply(qwen3):
    arguments = [*CLI, "-m", qwen3, "--verbose", "-ot", "blk.0.attn_q.weight=CPU"]
    done = host.run(*arguments, LLAMA_ARG_OVERRIDE_TENSOR="blk.1.attn_k.weight=CPU")
    overridden = set(re.findall(r"tensor (\S+) .* overridden", done.stderr))
    assert overridden == {"blk.0.attn_q.weight", "blk.1.attn_k.weight"}
    assert calls(done.stderr)["fused"] > 0


@pytest.mark.skipif(host.NAME != "conda", reason="only that host comes with the program")
def test_importance_matrices_are_the_plain_hosts(tmp_path):
    model, text = Model(GPT_OSS).save(tmp_path), tmp_path / "text"
    text.write_text("Sphinx of black quartz, judge my vow. " * 4)
    arguments = ["-m", model, "-f", text, "-c", "32", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    found = []
    for plugin in [None, host.OWN]:
        output = tmp_path / f"{len(found)}.gguf"
        done = host.run(PROGRAMS / "llama-imatrix", *arguments, "-o", output, plugin=plugin)
        assert done.returncode == 0, done.stderr
        found.append({tensor.name: tensor.data for tensor in gguf.GGUFReader(output).tensors})
    assert calls(done.stderr)["unfused"] > 0
    assert "blk.1.ffn_down_exps.weight.in_sum2" in found[0]
    for name, expected in found[0].items():
        np.testing.assert_allclose(found[1][name], expected, atol=1e-4 * expected.max())


def test_the_benchmark_program(qwen3):
    arguments = ["-m", qwen3, "-p", "0", "-n", "4", "-r", "1", "--no-warmup"]
    done = host.run(PROGRAMS / "llama-bench", *arguments)
    assert calls(done.stderr) == {"fused": 2 * 4, "unfused": 0, "dense": 0}


CHOICES = ["PRECISION", "QUANTIZE", "CODEBOOKS", "ISA", "DENSE", "STATS", "GPU"]
NUMBERS = ["OFFLOAD", "SKIP_BELOW", "RESIDENT_BONUS", "PROTECT", "SAVE_EVERY"]


@pytest.mark.parametrize("name", CHOICES + NUMBERS)
def test_bad_settings_are_refused(qwen3, name):
    done = host.run(*CLI, "-m", qwen3, **{f"MOEKIT_{name}": "best"})
    assert done.returncode == 1
    assert f"moekit: not loaded: MOEKIT_{name} is 'best', but must be " in done.stderr


@pytest.mark.parametrize(
    ("setting", "least", "most"),
    [
        ({"MOEKIT_ISA": "portable"}, 1e-9, 1e-4),
        ({"MOEKIT_PRECISION": "bf16"}, 1e-4, 0.02),
        ({"MOEKIT_QUANTIZE": "int8"}, 1e-4, 0.02),
        ({"MOEKIT_QUANTIZE": "int4"}, 0.02, 0.2),
    ],
    ids=str,
)
def test_settings_take_effect(tmp_path, setting, least, most):
    model = Model(with_every_expert(QWEN3)).save(tmp_path)
    result = logits(model, **setting)
    assert_fused(result)
    assert f" {next(iter(setting.values()))}" in result.log
    assert least < host.errors(result, plain(model)).max() < most


def test_dense_matrices_can_be_left_to_the_host(tmp_path):
    model = Model(with_every_expert(QWEN3.but(dense_type="Q8_0"))).save(tmp_path)
    assert logits(model).calls["dense"] > 0
    result = logits(model, MOEKIT_DENSE="0")
    assert_fused(result)
    assert result.calls["dense"] == 0
    host.assert_rounded(result, plain(model))


def test_counts_are_printed_only_on_request(qwen3):
    assert logits(qwen3, MOEKIT_STATS="").log.startswith("moekit: active")
    assert logits(qwen3, MOEKIT_STATS="0").log.count("moekit:") == 1


def test_dense_matrices_stay_with_the_host_if_the_kernels_are_portable(tmp_path):
    model = Model(QWEN3.but(dense_type="Q8_0")).save(tmp_path)
    assert logits(model, MOEKIT_ISA="portable").calls["dense"] == 0
    assert logits(model, MOEKIT_ISA="portable", MOEKIT_DENSE="1").calls["dense"] > 0


@pytest.mark.parametrize("option", [(), ("--override=.",)], ids=str)
def test_an_output_matrix_that_is_also_the_embedding(tmp_path, option):
    model = Model(with_every_expert(QWEN3))
    del model.tensors["output.weight"]
    model.matrix("token_embd", "Q8_0", len(TOKENS), QWEN3.hidden)
    result = logits(model.save(tmp_path / "stored"), *option, MOEKIT_PRECISION="f32")
    assert result.calls["dense"] == 9  # one batch of the ten asks for no logits
    host.assert_exact(result, plain(model.save(tmp_path / "floats", as_floats=True)))
