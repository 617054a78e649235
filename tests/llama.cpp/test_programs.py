"""The launcher, the settings and the ABI check, in llama.cpp's own programs."""

import http.client
import json
import re
import signal
import subprocess
import time
from contextlib import contextmanager

import gguf
import host
import numpy as np
import pytest
from host import PROGRAMS, assert_exact, assert_fused, calls, logits, plain
from whole_models import GPT_OSS, QWEN3, Model, with_every_expert

CLI = [PROGRAMS / "llama-cli", "--single-turn", "--prompt", "hi", "-n", "4", "--ignore-eos"]


def request(port, method, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path, body and json.dumps(body))
    response = connection.getresponse()
    return response.status, json.load(response)


@contextmanager
def server(model, log, plugin):
    """Yields the port, which the server picks itself."""
    arguments = ["-m", model, "--host", "127.0.0.1", "--port", "0", "-t", "2"]
    with log.open("w") as stream:
        process = subprocess.Popen(
            host.command(PROGRAMS / "llama-server", *arguments, plugin=plugin),
            env=host.environment(MOEKIT_STATS="1"),
            stdout=stream,
            stderr=stream,
        )
    try:
        deadline = time.monotonic() + 60
        while not (
            (found := re.search(r"listening on http://127.0.0.1:(\d+)\s", log.read_text()))
            and request(int(found[1]), "GET", "/health")[0] == 200
        ):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield int(found[1])
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()


def test_the_server_answers_as_the_plain_one_does(tmp_path, qwen3):
    body = {"prompt": "Hello", "n_predict": 12, "temperature": 0, "ignore_eos": True}
    answers = []
    for plugin in [None, host.OWN]:
        with server(qwen3, tmp_path / "log", plugin) as port:
            status, answer = request(port, "POST", "/completion", body)
        assert (status, answer["tokens_predicted"]) == (200, 12)
        answers.append(answer["content"])
    log = (tmp_path / "log").read_text()
    assert answers[0] == answers[1] != ""
    assert calls(log)["fused"] >= 2 * 12
    assert log.count("moekit: active") == 1
    assert "no experts" not in log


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


@pytest.mark.parametrize(
    ("plugin", "difference"),
    [(host.OTHER, "the version"), (host.PLUGINS / "posing", "the buffer type struct")],
    ids=["version", "layout"],
)
def test_a_plugin_for_another_host_declines(qwen3, plugin, difference):
    result = logits(qwen3, plugin=plugin)
    assert re.search(f"moekit: not loaded: it was built for .* {difference} differs", result.log)
    assert result.calls is None
    assert_exact(result, plain(qwen3))

    launched = host.run(*CLI, "-m", qwen3, plugin=plugin)
    assert launched.returncode == 1
    assert "moekit: not loaded" in launched.stderr


@pytest.mark.parametrize("name", ["PRECISION", "QUANTIZE", "ISA", "DENSE", "STATS"])
def test_bad_settings_are_refused(qwen3, name):
    done = host.run(*CLI, "-m", qwen3, **{f"MOEKIT_{name}": "best"})
    assert done.returncode == 1
    assert f"moekit: not loaded: MOEKIT_{name} is 'best', but must be one of: " in done.stderr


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


def test_the_launcher_needs_a_program():
    done = subprocess.run([host.OWN / "with-moekit"], capture_output=True, text=True)
    assert (done.returncode, done.stderr[:6]) == (2, "usage:")
