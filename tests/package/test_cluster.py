"""Python as the leader of a cluster. cluster_leaders.py has most of the checks."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
from support import ROOT

import moekit

SERVE = Path(moekit.__file__).parents[1] / "bin/moekit", "serve"
KILLS = int(os.environ.get("MOEKIT_KILLS", "1"))


def leader(*arguments):
    return sys.executable, Path(__file__).with_name("cluster_leaders.py"), *arguments


def launch(*commands):
    words = [str(word) for command in commands for word in (":", "-n", 1, *command)]
    paths = os.pathsep.join(map(str, [Path(moekit.__file__).parents[1], ROOT / "tests/python"]))
    return subprocess.run(
        [ROOT / "tests/mpi/mpirun", *words[1:]],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_layers(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "copy")
    servers = (*SERVE, path, "--memory", "1G"), (*SERVE, copy, "--memory", "2G")
    done = launch(leader("layers", path, copy), *servers)
    assert done.returncode == 0, done.stderr


def test_transformers(tmp_path):
    tiny_models.save(tmp_path, "gpt_oss")
    done = launch(*[leader("transformers", tmp_path)] * 4)
    assert done.returncode == 0, done.stderr


def test_a_silent_server_ends_the_call_and_the_job(path, tmp_path):
    """To the others, a stopped process is like one behind a link that has dropped."""
    noting_its_pid = "sh", "-c", 'echo $$ >"$0" && exec "$@"', tmp_path / "pid"
    program = leader("stop_a_server", path, tmp_path / "pid")
    done = launch(program, (*SERVE, path), (*noting_its_pid, *SERVE, path))
    assert done.returncode != 0
    assert "rank 2 is lost: nothing has come from it for 1 seconds" in done.stdout, done.stderr
    assert "Failed" not in done.stderr


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_rank_that_is_killed_at_any_moment_ends_the_job(path, seed):
    chance = random.Random(seed)
    ranks = [leader("run_until_lost", path), (*SERVE, path), (*SERVE, path)]
    victim, delay = chance.randrange(3), f"{chance.uniform(0, 3):.3f}"
    ranks[victim] = "sh", "-c", '(sleep $0; kill -9 $$) & exec "$@"', delay, *ranks[victim]
    done = launch(*ranks)
    assert "signal 9" in done.stdout + done.stderr
    assert "AssertionError" not in done.stderr


def test_a_cluster_must_be_one(path):
    with pytest.raises(TypeError, match=r"must be a moekit\.Cluster"):
        moekit.open(path, cluster=4)
