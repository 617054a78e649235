"""Runs each page's blocks of code in order, as a reader would, unless they are marked as not run.

The Python blocks of a page share their variables. A C block becomes main.c, which a later block of
the page must compile.
"""

import http.client
import json
import os
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest
from manual import AS_LEADER, WRITTEN, Block, blocks

SECONDS = 300  # for one block, on a busy machine


def use_server(path):
    """Has llama-server complete a prompt, and then presses Ctrl-C. False if it is not ready."""
    with socket.socket(socket.AF_UNIX) as link:
        if link.connect_ex(str(path)):
            return False
        link.settimeout(SECONDS)
        credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        connection = http.client.HTTPConnection("localhost")
        connection.sock = link
        request = {"prompt": "Hello", "n_predict": 8, "ignore_eos": True}
        connection.request("POST", "/completion", json.dumps(request))
        response = connection.getresponse()
        if response.status == http.HTTPStatus.SERVICE_UNAVAILABLE:
            return False
        assert json.load(response)["tokens_predicted"] == 8
    os.kill(struct.unpack("3i", credentials)[0], signal.SIGINT)
    return True


def run_shell(code):
    """A server listens on a socket in the working folder, so that it needs no free port."""
    log, address = Path("log"), Path("llama.sock").absolute()
    address.unlink(missing_ok=True)
    Path("typed").write_text("Hello\n")
    with log.open("w") as output, open("typed") as typed:
        process = subprocess.Popen(
            ["bash", "-c", f"trap 'exit 1' ERR\n{code}"],
            stdin=typed,
            stdout=output,
            stderr=output,
            env=os.environ | {"LLAMA_ARG_HOST": str(address), "LLAMA_ARG_THREADS": "1"},
            start_new_session=True,
        )
    deadline, served = time.monotonic() + SECONDS, False
    try:
        while process.poll() is None and time.monotonic() < deadline:
            served = served or use_server(address)
            time.sleep(0.05)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    text = log.read_text(errors="replace")
    assert process.wait() == 0, code + text
    if "with-moekit" in code:
        assert served, text
        assert "moekit: active" in text


def run(page_blocks):
    variables = {}
    for block in page_blocks:
        if block.is_excused:
            continue
        if block.mark == AS_LEADER:
            Path("leader.py").write_text(block.code)
            run_shell("mpirun -n 1 python leader.py : -n 1 moekit serve model")
        elif block.language == "python":
            exec(block.code, variables)
        elif block.language == "c":
            Path("main.c").write_text(block.code)
        else:
            run_shell(block.code)
    assert Path("main.c").exists() == Path("main").exists()


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", list(filter(blocks, WRITTEN)), ids=lambda page: page.name)
def test_the_examples_run(page):
    run(blocks(page))


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("language", "code"),
    [("sh", "moekit inspect absent\ntrue"), ("python", "assert False"), ("c", "never compiled")],
)
def test_a_broken_example_fails(language, code):
    with pytest.raises(AssertionError):
        run([Block(language, code, "")])
