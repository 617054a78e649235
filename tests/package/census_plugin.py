"""The plug-in's half of the census: whole models give what transformers' own code does."""

import census
import pytest
import torch

import moekit
from moekit.transformers import from_pretrained

# Their experts are not behind transformers' experts interface.
REFUSED = {"doge", "jetmoe", "nllb-moe", "switch_transformers"}
# The same, but from_pretrained has a row for each.
ONLY_FROM_PRETRAINED = {"dbrx", "llama4"}
# transformers loads these experts, since moekit does not open the checkpoint.
PACKED_AFTER_LOADING = {"ernie4_5_vl_moe", "zaya"}


def output_of(model):
    torch.manual_seed(0)  # a diffusion model starts from random tokens
    return census.output_of(model)


def assert_agrees(model, wanted):
    error = (output_of(model) - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert error.max() < 2e-4


def compare_plug_in(family, folder, model):
    """`folder` holds the saved `model`, which is left with moekit's experts."""
    keywords = {"auto_class": census.auto_class_of(family), "precision": "f32"}
    if family in REFUSED:
        with pytest.raises(moekit.UnsupportedError, match=f"model type '{family}'"):
            from_pretrained(folder, **keywords)
        return
    wanted = output_of(model)
    loaded = from_pretrained(folder, **keywords)
    assert (loaded.moekit is None) == (family in PACKED_AFTER_LOADING)
    assert not [
        name for name in loaded.state_dict() if name.endswith((".experts.down_proj", ".w2"))
    ]
    assert_agrees(loaded, wanted)
    if family not in ONLY_FROM_PRETRAINED:
        model.set_experts_implementation("moekit")
        users = [module for module in model.modules() if hasattr(module, "is_concatenated")]
        assert {module.config._experts_implementation for module in users} == {"moekit"}
        assert_agrees(model, wanted)
