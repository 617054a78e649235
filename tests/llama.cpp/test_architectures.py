"""Every MoE architecture in llama.cpp: the command and the plug-in against its own graph."""

import json
import os
import re
import subprocess
from pathlib import Path

import host
import numpy as np
import pytest
from architectures import ARCHITECTURES, DENSE, HIDDEN
from probed_models import PROBE, layers_in, probe, run

pytestmark = pytest.mark.skipif(not PROBE, reason="make test-architectures runs these")

COMMAND = os.environ.get("MOEKIT", "build/moekit")
REFUSED = {"grovemoe", "metis16", "smallthinker", "zaya1"}  # by the command, not by the plug-in
HAS_GELU = {"gemma4", "grok", "nomic-bert-moe"}  # which ggml looks up in a table of halves


def bound(architecture):
    return 2e-3 if architecture in HAS_GELU else host.EXACT


def run_command(model, number, x):
    files = {"input": model.with_name("x.npy"), "output": model.with_name("y.npy")}
    np.save(files["input"], x)
    arguments = [f"--{flag}={path}" for flag, path in files.items()]
    arguments += [f"--layer={number}", "--threads=1"]
    done = subprocess.run([COMMAND, "run", model, *arguments], capture_output=True, text=True)
    return done, np.load(files["output"]) if done.returncode == 0 else None


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module", params=["stated", "defaults", "top-1"])
def probed(request, architecture, tmp_path_factory):
    return probe(tmp_path_factory.mktemp("model"), architecture, request.param)


def test_the_command_computes_the_hosts_layer(architecture, probed):
    model, _, nodes = probed
    if architecture in REFUSED:
        done, _ = run_command(model, 1, np.zeros((1, HIDDEN), np.float32))
        assert done.returncode == 1
        assert f"architecture '{architecture}' is not supported" in done.stderr
        return
    layers = layers_in(nodes)
    assert layers
    for number, (x, expected) in layers.items():
        done, y = run_command(model, number, x)
        assert done.returncode == 0, done.stderr
        errors = np.linalg.norm(y - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < bound(architecture)


def test_the_plug_in_runs_each_layer_as_one_call(architecture, probed):
    model, expected, nodes = probed
    result = run(model, plugin=host.OWN)
    layer_calls = sum(node.multiplies_by("ffn_down_exps.weight") for node in nodes)
    assert layer_calls > 0
    assert result.calls == {"fused": layer_calls, "unfused": 0, "dense": 0}
    host.assert_rounded(result, expected, bound(architecture))


def architectures_with_experts(sources):
    """Those whose class in llama.cpp's sources, or a parent of it, can load a stack of experts."""

    def find(pattern, name):
        return dict(re.findall(pattern, (sources / name).read_text()))

    names = find(r'{ (LLM_ARCH_\w+), +"(.+?)"', "llama-arch.cpp")
    classes = find(r"case (LLM_ARCH_\w+):\s+return new (\w+)", "llama-model.cpp")
    parents = find(r"struct (llama_model_\w+) : public (\w+)", "models/models.h")
    texts = [path.read_text() for path in sources.glob("models/*.cpp")]
    loaders = re.findall(r"void (\w+)::load_", "".join(t for t in texts if "FFN_DOWN_EXPS" in t))

    def has_experts(name):
        return name in loaders or (name in parents and has_experts(parents[name]))

    return {names[constant] for constant, name in classes.items() if has_experts(name)}


def test_no_architecture_of_the_host_is_left_out():
    sources = Path(os.environ["LLAMA_TREE"]) / "src"
    assert architectures_with_experts(sources) - DENSE == ARCHITECTURES.keys()


def test_no_architecture_of_moekits_table_is_left_out():
    lines = subprocess.check_output([COMMAND, "families", "--json"]).splitlines()
    listed = {name for line in lines for name in json.loads(line)["architectures"]}
    assert listed == ARCHITECTURES.keys()
