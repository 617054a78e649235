"""Ways to load the plug-in, and hosts that it declines."""

import shutil
import sys

import host
import pytest
from host import PLUGINS, assert_fused, calls, logits
from test_programs import CLI

LIBRARY = PLUGINS / "libggml-moekit.so"


def test_the_launcher_needs_a_program():
    done = host.run(host.OWN / "with-moekit", plugin=None)
    assert (done.returncode, done.stderr[:6]) == (2, "usage:")


@pytest.mark.parametrize("name", ["built", "a b"])
def test_the_files_that_make_builds_work_from_any_folder(tmp_path, qwen3, name):
    (tmp_path / name).mkdir()
    for file in ["with-moekit", "libmoekit-preload.so", LIBRARY.name]:
        shutil.copy(PLUGINS / file, tmp_path / name)
    assert_fused(logits(qwen3, plugin=tmp_path / name))


@pytest.mark.parametrize("launcher", [None, host.OWN], ids=["alone", "under the launcher"])
def test_the_variables_that_the_first_launcher_set(qwen3, launcher):
    settings = {"GGML_BACKEND_PATH": str(LIBRARY), "LLAMA_ARG_OVERRIDE_TENSOR": "^$=moekit"}
    done = host.run(*CLI, "-m", qwen3, plugin=launcher, **settings)
    assert calls(done.stderr)["fused"] >= 2 * 4
    assert done.stderr.count("moekit: calls") == 1


@pytest.mark.parametrize(
    ("pose", "unknown"),
    [(["2.0.0"], "major version"), (["1.9.0", "grown"], "layout of structs")],
    ids=["version", "layout"],
)
def test_an_unknown_host_gets_one_message(pose, unknown):
    done = host.run(host.BUILT / "posing", LIBRARY, *pose, plugin=None)
    assert done.returncode == 1
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("moekit:")]
    assert f"not loaded: this program's ggml {pose[0]} has an unknown {unknown}" in line


def test_a_later_version_with_a_known_layout_is_taken():
    assert host.run(host.BUILT / "posing", LIBRARY, "1.9.0", plugin=None).returncode == 0


def test_a_program_with_no_ggml_gets_one_message():
    script = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).ggml_backend_init())"
    done = host.run(sys.executable, "-c", script, LIBRARY, plugin=None)
    assert done.returncode == 0  # it returned NULL
    assert done.stderr.startswith("moekit: not loaded: this program shares no ggml")
    assert done.stderr.count("\n") == 1


def test_a_program_with_ggml_linked_in_is_not_started(tmp_path):
    program = shutil.copy(shutil.which("true"), tmp_path)
    assert host.run(program).returncode == 0
    with open(program, "ab") as file:
        file.write(b"GGML_BACKEND_PATH")
    done = host.run(program)
    assert done.returncode == 1
    assert "has ggml linked into it" in done.stderr
