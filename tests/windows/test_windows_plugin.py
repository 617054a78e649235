"""The plug-in in llama.cpp's libraries, as MinGW builds them."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from wine import BUILD, PLUGINS, UNUSUAL, path_of, succeed

sys.path.append(str(Path(__file__).parents[1] / "llama.cpp"))
from whole_models import QWEN3, TOKENS, Model

LOGITS = BUILD / "windows-llama.cpp/bin/logits.exe"
CALLS = "fused=19 unfused=0"  # see tests/llama.cpp/host.py


@pytest.fixture
def model(tmp_path):
    return Model(QWEN3).save(tmp_path)


def logits(model, *options, plugin=True, **settings):
    """Returns them, and the log."""
    launcher = [PLUGINS / "with-moekit.exe"] if plugin else []
    output = model.with_name("logits.bin")
    settings |= {"MOEKIT_STATS": "1", "MOEKIT_PRECISION": "f32"}
    done = succeed(*launcher, LOGITS, *options, output, model, **settings)
    return np.fromfile(output, np.float32).reshape(-1, len(TOKENS)), done.stderr


@pytest.mark.parametrize("options", [[], ["--no-mmap"], ["--mlock"], ["--contexts", 2]], ids=str)
def test_the_logits_are_those_of_the_plain_host(model, options):
    wanted, _ = logits(model, *options, plugin=False)
    got, log = logits(model, *options)
    assert re.search(r"fused=[1-9]\d* unfused=0", log)
    assert "held twice" not in log  # so it has found the host's open file
    assert (np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max() < 1e-4


def test_experts_stream_and_the_records_are_saved_at_exit(model):
    whole, _ = logits(model)
    counters, profile = (model.with_name(f"{UNUSUAL}.{ending}") for ending in ("json", "jsonl"))
    files = {"MOEKIT_COUNTERS": path_of(counters), "MOEKIT_PROFILE": path_of(profile)}
    streamed, log = logits(model, MOEKIT_MEMORY="200K", **files)
    assert CALLS in log
    assert np.array_equal(streamed, whole)
    assert json.loads(counters.read_text())["evictions"] > 0
    assert "moekit-profile" in profile.read_text()
