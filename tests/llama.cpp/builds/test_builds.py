"""ggml 1.0.0 as it is usually built, with loadable back ends, without OpenMP, and from Python."""

import os
import re
import sys
from pathlib import Path

import host
import numpy as np
import pytest
from host import assert_exact, assert_fused, logits, plain
from whole_models import FAMILIES, GPT_OSS, QWEN3, Model

LIBLLAMA = Path(os.environ["QUICK_LLAMA"]).resolve()
BUILDS = {"usual": LIBLLAMA} | {
    name: host.TREE.parents[2] / name / "bin" for name in ["backend-dl", "no-openmp"]
}

FROM_PYTHON = """
import sys, llama_cpp, numpy
model = llama_cpp.Llama(sys.argv[1], n_ctx=64, n_threads=2, n_threads_batch=2, logits_all=True,
                        type_k=0, type_v=0, verbose=False)
for batch in [range(5, 25), [7], [8], [9]]:
    model.eval(list(batch))
numpy.save(sys.argv[2], model.scores[:model.n_tokens])
model.close()
"""


@pytest.fixture
def build(request, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILDS[request.param]))
    monkeypatch.chdir(BUILDS[request.param])  # where ggml looks for its back ends
    return request.param


@pytest.mark.parametrize("build", BUILDS, indirect=True)
@pytest.mark.parametrize("mode", [(), ("--no-mmap",), ("--contexts=2",)], ids=str)
def test_a_layer_is_one_call(tmp_path, build, mode):
    model = Model(GPT_OSS).save(tmp_path)
    result = logits(model, *mode, "--verbose")
    assert_fused(result, runs=2 if "--contexts=2" in mode else 1)
    assert_exact(result, plain(model, *mode))
    assert ("loaded CPU backend" in result.log) == (build == "backend-dl")
    assert ("OPENMP = 1" in result.output) == (build != "no-openmp")


@pytest.mark.parametrize("name", FAMILIES)
def test_every_form_on_this_version(tmp_path, name):
    model = Model(FAMILIES[name]).save(tmp_path)
    result = logits(model)
    assert result.calls["fused"] >= host.LAYER_CALLS
    assert result.calls["unfused"] == 0
    assert_exact(result, plain(model))


@pytest.mark.parametrize("build", ["no-openmp"], indirect=True)
def test_without_openmp_neither_sides_threads_spin(qwen3, build):
    """The host is asked for a pool that polls. The figure is CPU time, not the clock's."""

    def idle_seconds(result):
        return float(re.search(r"idle (\S+)", result.output)[1])

    spinning = idle_seconds(plain(qwen3, "--polling-pool"))
    assert idle_seconds(logits(qwen3, "--polling-pool")) < spinning / 10


@pytest.mark.parametrize("build", ["usual", "no-openmp"], indirect=True)
def test_llama_cpp_python(tmp_path, build):
    model, found = Model(QWEN3).save(tmp_path), []
    path = os.pathsep.join([str(host.TREE.parents[1]), os.environ.get("PYTHONPATH", "")])
    settings = {"PYTHONPATH": path, "LLAMA_CPP_LIB_PATH": str(LIBLLAMA)}
    for plugin in [None, host.OWN]:
        arguments = [sys.executable, "-c", FROM_PYTHON, model, tmp_path / "logits.npy"]
        done = host.run(*arguments, plugin=plugin, **settings)
        assert done.returncode == 0, done.stderr
        found.append(np.load(tmp_path / "logits.npy"))
    assert host.calls(done.stderr) == {"fused": 4 * QWEN3.layers, "unfused": 0, "dense": 0}
    np.testing.assert_allclose(found[1], found[0], atol=1e-4 * np.abs(found[0]).max())
