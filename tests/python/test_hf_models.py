"""Every safetensors family and layout computes the layer that was written."""

import json

import pytest
from conftest import EXACT, INT8_BY_32
from hf_models import FAMILIES, QUANTIZED, QWEN3, Model


@pytest.mark.parametrize("name", FAMILIES)
def test_family(moekit, tmp_path, name):
    model = Model(FAMILIES[name])
    moekit.check_all_precisions(model.save(tmp_path), model.layer)


@pytest.mark.parametrize("name", QUANTIZED)
def test_layout_with_its_parts_in_different_shards(moekit, tmp_path, name):
    model, fast = Model(QUANTIZED[name]), EXACT if name.startswith("fp8") else INT8_BY_32
    moekit.check_all_precisions(model.save(tmp_path, shards=3), model.layer, fast)


def test_draft_heads_and_vision_towers_are_passed_over(moekit, tmp_path):
    model = Model(FAMILIES["qwen3_5_moe"])
    for name, tensor in Model(QWEN3).tensors.items():
        for prefix in ("mtp.layers.1.", "model.visual.layers.1.", "model.layers.2.", "layers.1."):
            model.tensors[name.replace("model.layers.1.", prefix)] = tensor
    moekit.check(model.save(tmp_path), model.layer)


def test_image_bias_is_not_used_for_text(moekit, tmp_path):
    model = Model(FAMILIES["deepseek_v41"])
    bias = model.tensors[model.block + "gate.bias"]
    model.tensors[model.block + "gate.bias_vl"] = type(bias)(bias.dtype, -bias.data)
    moekit.check(model.save(tmp_path), model.layer)


def test_colibri_stamps_that_agree(moekit, tmp_path):
    model = Model(QUANTIZED["colibri-int8"])
    stamps = {name: "int8-row" for name, tensor in model.tensors.items() if tensor.dtype == "U8"}
    path = model.save(tmp_path, shards=2, index=False, metadata={"colibri.fmt": json.dumps(stamps)})
    moekit.check(path, model.layer)
