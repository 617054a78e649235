"""A profile, a trace and an MLP folder that a release writes open whole today."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hf_models import FAMILIES, LAYER, Model
from installation import output_of
from releases import TODAY

TOKENS = 40


@pytest.fixture
def run(tmp_path):
    """Runs a layer with a shared expert in a version's command, and gives its cache's counters."""
    model = Model(FAMILIES["deepseek_v3"]).save(tmp_path / "model")

    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(TOKENS, 64)))

    def run(version, *options):
        files = ["--input", "x.npy", "--output", "y.npy"]
        command = [version.command, "run", model, f"--layer={LAYER}", *files, *options]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_holds(new, old):
    """Today's JSON may have more keys."""
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


def test_a_profile_warms_the_cache_and_goes_on_counting(release, run, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    run(release, "--profile", old)
    shutil.copy(old, new)
    cold, warm = run(TODAY, "--counters"), run(TODAY, "--counters", "--profile", new)
    assert re.search(r"\b0 misses", warm)
    assert not re.search(r"\b0 misses", cold)

    run(release, "--profile", old)
    assert records(old)[1]["tokens"] == 2 * TOKENS
    assert_holds(records(new)[1:], records(old)[1:])


def test_a_trace_gives_the_same_counts_and_replays(release, run, tmp_path):
    trace = tmp_path / "trace.jsonl"
    run(release, "--trace", trace)
    old, new = (
        json.loads(output_of(v.command, "report", trace, "--json")) for v in (release, TODAY)
    )
    assert old["tokens"] == TOKENS
    simulated = {"memory", "targets", "curve"}  # a better eviction policy may change these
    assert_holds(new, {key: value for key, value in old.items() if key not in simulated})

    replayed = output_of(TODAY.command, "bench", tmp_path / "model", "--replay", trace, "--json")
    assert json.loads(replayed)["tokens"] == TOKENS


WRITE_MLP = """
import moekit, numpy as np
mlp = moekit.Mlp(7, 3, hidden=11, experts=5, slots=3, renormalize=True, epsilon=1e-3)
for values in mlp.parameters.values():
    values += np.random.default_rng(0).normal(0, 0.1, values.shape)
mlp.save("mlp")
"""
READ_MLP = """
import sys, moekit, numpy as np
mlp = moekit.Mlp.open("mlp")
np.savez(sys.argv[1], y=mlp(np.sin(np.arange(70)).reshape(10, 7)), **mlp.parameters)
"""


def test_an_mlp_folder_gives_every_parameter_and_the_same_outputs(release, tmp_path):
    package = shutil.copytree(release.source / "python/moekit", tmp_path / "site/moekit")
    shutil.copy(release.build / "libmoekit.so", package)
    output_of(sys.executable, "-c", WRITE_MLP, cwd=tmp_path, PYTHONPATH=package.parent)
    for name, site in [("old.npz", package.parent), ("new.npz", TODAY.build / "site")]:
        output_of(sys.executable, "-c", READ_MLP, name, cwd=tmp_path, PYTHONPATH=site)

    old, new = (dict(np.load(tmp_path / name)) for name in ("old.npz", "new.npz"))
    np.testing.assert_allclose(new.pop("y"), old.pop("y"), rtol=1e-4, atol=1e-6)
    np.testing.assert_equal(new, old)
    old, new = (
        output_of(v.command, "inspect", tmp_path / "mlp", "--json") for v in (release, TODAY)
    )
    assert_holds(json.loads(new), json.loads(old))
