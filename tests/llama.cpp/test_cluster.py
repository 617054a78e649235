"""The host as the leader of ranks that run the installed `moekit serve`."""

import re
from pathlib import Path

import host
import numpy as np
import pytest
from host import logits
from test_lifetime import EXPERT_KIB, LARGE
from test_server import complete, server
from whole_models import FAMILIES, GPT_OSS, Model

MPIRUN = Path(__file__).parents[1] / "mpi/mpirun"


def lead(model, *arguments, servers, **settings):
    """`servers` has the arguments of each `moekit serve`."""
    program = host.command(host.BUILT / "logits", model.with_name("led.bin"), model, *arguments)
    others = [
        word for own in servers for word in (":", "-n", 1, host.OWN / "moekit", "serve", *own)
    ]
    return host.run(MPIRUN, "-n", 1, *program, *others, plugin=None, **settings)


def led_logits(model, *arguments, **keywords):
    done = lead(model, *arguments, **keywords)
    assert done.returncode == 0, done.stderr
    values = np.fromfile(model.with_name("led.bin"), np.float32)
    return host.Result(values, host.calls(done.stderr), done.stdout, done.stderr)


@pytest.mark.parametrize(
    ("recipe", "mode"),
    [
        (FAMILIES["merged"], ("--contexts=2",)),
        (GPT_OSS, ("--no-mmap",)),
        (GPT_OSS, ("--watch=MUL_MAT_ID",)),
    ],
)
def test_ranks_change_no_bit(tmp_path, recipe, mode):
    model = Model(recipe).save(tmp_path, split_max_tensors=5)
    led, alone = led_logits(model, *mode, servers=[[model]] * 2), logits(model, *mode)
    np.testing.assert_array_equal(led.logits, alone.logits.ravel())
    assert led.calls == alone.calls


def test_llama_server_answers_through_three_servers_and_ends_them(qwen3):
    def launch(leader):
        return [MPIRUN, "-n", "1", *leader, ":", "-n", "3", host.OWN / "moekit", "serve", qwen3]

    with server(qwen3) as port:
        wanted = complete(port)["tokens"]
    with server(qwen3, launch=launch) as port:
        assert complete(port)["tokens"] == wanted
    assert "spread over 4 ranks" in qwen3.with_name("log").read_text()


def test_ranks_hold_shares_by_their_memory(tmp_path):
    model = Model(LARGE).save(tmp_path)
    led = led_logits(model, servers=[[model, "--memory", "3G"]], MOEKIT_MEMORY="1G")
    assert "spread over 2 ranks on 1 machine, by memory: 25% 75%" in led.log
    assert 0 < int(re.search(r"round_trips=(\d+)", led.log)[1]) <= led.calls["fused"]
    assert logits(model).status("running.VmRSS") - led.status("running.VmRSS") > 0.4 * EXPERT_KIB


def test_copies_of_the_host_run_alone(qwen3, tmp_path):
    program = host.command(host.BUILT / "logits", tmp_path / "copy.bin", qwen3)
    done = host.run(MPIRUN, "-n", 2, *program, plugin=None)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("this rank runs alone") == 2


def test_a_server_with_another_model_fails_the_call(tmp_path, qwen3):
    (tmp_path / "other").mkdir()
    done = lead(qwen3, servers=[[Model(GPT_OSS).save(tmp_path / "other")]])
    assert done.returncode != 0
    assert re.search(r"moekit: .*rank 1: .*the leader's", done.stderr)
    assert "could not decode" in done.stderr
