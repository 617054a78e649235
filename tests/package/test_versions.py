"""The plug-in on the oldest transformers that it supports, on an older one and on a later one."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import ROOT, output_of
from test_families import QUANTIZED, quantized_pair
from tiny_models import assert_same_logits, save

import moekit
from moekit.transformers import _targets, _versions, from_pretrained

ON_THE_OLDEST = [
    "test_versions.py::test_the_installed_release_is_an_end_of_the_range",
    "test_families.py::test_quantized_checkpoint",
    "test_families.py::test_other_quantized_checkpoints_are_refused",
    *(f"test_families.py::test_family[{name}]" for name in ("mixtral", "granitemoe")),
    "test_loaded_models.py::test_casting",
    "test_gguf.py::test_architecture[qwen3moe]",
    "test_unknown_experts.py::test_a_new_model_type_loads[limit after]",
]


def test_the_installed_release_is_an_end_of_the_range():
    is_oldest = "oldest-transformers" in Path(transformers.__file__).parts
    wanted = _versions.OLDEST if is_oldest else _versions.NEWEST_TESTED
    assert wanted == _versions.INSTALLED


def test_the_oldest_release():
    oldest = Path(os.environ.get("MOEKIT_OLDEST", ROOT / "build/oldest-transformers")).absolute()
    assert (oldest / "transformers").is_dir()
    paths = os.pathsep.join([str(oldest), str(Path(moekit.__file__).parents[1])])
    tests = (f"tests/package/{test}" for test in ON_THE_OLDEST)
    # The newest hub client registers a plug-in with pytest, which the oldest lacks.
    variables = {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    output_of(sys.executable, "-m", "pytest", *tests, cwd=ROOT, **variables)


def test_an_older_release_is_refused_at_import(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"needs transformers 5\.17 or later, and this is 4\.57"):
        runpy.run_path(_versions.__file__)


@pytest.fixture
def later(monkeypatch):
    monkeypatch.setattr(_versions, "INSTALLED", (99, 0))


@pytest.mark.parametrize("name", ["fp8-block", "fp8-and-fp4", "fp8-ngrams"])
def test_a_later_release_that_loads_alike(tmp_path, later, name):
    wanted = quantized_pair(tmp_path, *QUANTIZED[name])
    assert_same_logits(from_pretrained(tmp_path, precision="f32"), wanted)


KEYS, VALUES = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "kv")
# What moekit would expect of a loader whose rules have changed.
MISTAKES = {
    "has no known source": lambda targets: {k: v for k, v in targets.items() if k != KEYS},
    "did not get the values": lambda targets: (
        targets | {KEYS: targets[VALUES], VALUES: targets[KEYS]}
    ),
}


@pytest.mark.parametrize("phrase", MISTAKES)
def test_a_later_release_that_loads_otherwise(tmp_path, later, monkeypatch, phrase):
    quantized_pair(tmp_path, *QUANTIZED["fp8-block"])
    find = _targets.find
    monkeypatch.setattr(_targets, "find", lambda *arguments: MISTAKES[phrase](find(*arguments)))
    with pytest.raises(moekit.UnsupportedError, match=f"_proj.weight {phrase}"):
        from_pretrained(tmp_path)


def test_a_later_release_that_leaves_a_scale_unused(tmp_path, later):
    shard = next(
        path for path in save(tmp_path, "olmoe").glob("*.safetensors") if KEYS in load_file(path)
    )
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    save_file(tensors | {KEYS + "_scale": torch.ones(1)}, shard)
    with pytest.raises(moekit.UnsupportedError, match=r"k_proj\.weight_scale' was not applied"):
        from_pretrained(tmp_path)
