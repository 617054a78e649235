"""llama-server: slots, drafts, and what it leaves on disk as it runs."""

import http.client
import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import host
from host import PROGRAMS, calls
from test_programs import CLI
from test_streaming import layers_in
from whole_models import MTP, QWEN3, Model

PREDICTED = 12


def request(port, method, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path, body and json.dumps(body))
    response = connection.getresponse()
    return response.status, json.load(response)


def complete(port, prompt="Hello"):
    body = {"prompt": prompt, "n_predict": PREDICTED, "temperature": 0, "ignore_eos": True}
    status, answer = request(port, "POST", "/completion", body | {"return_tokens": True})
    assert (status, answer["tokens_predicted"]) == (200, PREDICTED)
    return answer


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@contextmanager
def server(model, *options, plugin=host.OWN, ending=signal.SIGINT, launch=list, **settings):
    """Yields the port, which the server picks itself. Its log lies beside the model.

    `launch` turns the server's command into the one to start.
    """
    log = model.with_name("log")
    arguments = ["-m", model, "--host", "127.0.0.1", "--port", "0", "-t", "2", *options]
    arguments += ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    pid = model.with_name("pid")
    noting_its_pid = "sh", "-c", 'echo $$ >"$0" && exec "$@"', pid
    command = host.command(PROGRAMS / "llama-server", *arguments, plugin=plugin)
    with log.open("w") as stream:
        process = subprocess.Popen(
            launch([*noting_its_pid, *command]),
            env=host.environment(MOEKIT_STATS="1", **settings),
            stdout=stream,
            stderr=stream,
        )

    def healthy_port():
        assert process.poll() is None, log.read_text()
        found = re.search(r"listening on http://127.0.0.1:(\d+)\s", log.read_text())
        return found and request(int(found[1]), "GET", "/health")[0] == 200 and int(found[1])

    try:
        yield wait_for(healthy_port)
        os.kill(int(pid.read_text()), ending)
        assert process.wait(60) == (0 if ending == signal.SIGINT else -ending)
    finally:
        process.kill()
        process.wait()


def assert_same_answers(model, *options, prompts=("Hello",)):
    """Returns the plug-in's."""
    tokens = []
    for plugin in [None, host.OWN]:
        with server(model, *options, plugin=plugin) as port, ThreadPoolExecutor(4) as clients:
            answers = list(clients.map(complete, [port] * len(prompts), prompts))
        tokens.append([answer["tokens"] for answer in answers])
    log = model.with_name("log").read_text()
    assert tokens[0] == tokens[1]
    assert calls(log)["fused"] >= PREDICTED
    assert log.count("moekit: active") == 1
    assert "no experts" not in log
    return answers


def test_parallel_slots(qwen3):
    prompts = ["Hello", "Sphinx of black quartz", "judge", "my vow."]
    answers = assert_same_answers(qwen3, "--parallel", "4", prompts=prompts)
    assert len({answer["content"] for answer in answers}) > 1


def test_a_draft_model(tmp_path, qwen3):
    draft = Model(QWEN3.but(top_k=2)).save(tmp_path / "draft")  # right only some of the time
    options = ["-md", draft, "--spec-type", "draft-simple", "--spec-draft-p-min", "0"]
    (answer,) = assert_same_answers(qwen3, *options)
    assert 0 < answer["timings"]["draft_n_accepted"] < answer["timings"]["draft_n"]


def test_multi_token_prediction(tmp_path):
    options = ["--spec-type", "draft-mtp", "--spec-draft-p-min", "0", "--parallel", "1"]
    (answer,) = assert_same_answers(Model(MTP).save(tmp_path), *options)
    assert answer["timings"]["draft_n"] > 0


def test_a_killed_server_has_left_its_counters_and_profile(tmp_path, qwen3):
    counters, profile = tmp_path / "counters", tmp_path / "profile"
    files = {"MOEKIT_COUNTERS": str(counters), "MOEKIT_PROFILE": str(profile)}
    with server(
        qwen3, "--no-warmup", ending=signal.SIGKILL, MOEKIT_SAVE_EVERY="0.05", **files
    ) as port:
        before = json.loads(counters.read_text())["fused"]
        complete(port)
        wait_for(lambda: json.loads(counters.read_text())["fused"] >= before + 2 * PREDICTED)
        wait_for(lambda: all(layer["tokens"] >= PREDICTED for layer in layers_in(profile)))
    assert json.loads(counters.read_text())["hits"] > 0
    assert len(layers_in(profile)) == QWEN3.layers


def test_the_counters_replace_no_other_file(qwen3):
    before = qwen3.read_bytes()
    done = host.run(*CLI, "-m", qwen3, MOEKIT_COUNTERS=str(qwen3))
    assert done.returncode == 1
    assert "holds no counters" in done.stderr
    assert qwen3.read_bytes() == before
