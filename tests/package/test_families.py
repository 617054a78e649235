"""Whole models give the logits and the greedy text of plain transformers."""

import json

import hf_layouts
import numpy as np
import pytest
import tiny_models
import torch
import transformers
from containers import Tensor, write_safetensors
from safetensors.torch import load_file
from tiny_models import FAMILIES, assert_same_model, logits_of, plain, save, worst_token_error

import moekit
from moekit.transformers import from_pretrained

# The worst token's error in percent, as measured with int8 experts and with bfloat16 activations.
# These are whole models with large weights, so later layers amplify a layer's error.
MEASURED = {
    "mixtral": (1.6, 1.3),
    "minimax_m2": (2.2, 1.2),
    "olmoe": (1.1, 1.0),
    "granitemoe": (7.1, 3.9),
    "granitemoeshared": (1.8, 3.6),
    "qwen2_moe": (0.8, 1.1),
    "qwen3_moe": (0.7, 0.9),
    "qwen3_next": (2.0, 7.7),
    "qwen3_5_moe_text": (2.8, 2.8),
    "qwen4_exp_text": (1.3, 2.7),
    "deepseek_v2": (1.2, 2.4),
    "deepseek_v3": (2.3, 1.4),
    "glm4_moe": (1.3, 1.5),
    "glm_moe_dsa": (2.9, 2.2),
    "deepseek_v4": (2.5, 2.4),
    "gpt_oss": (2.7, 1.5),
    "nemotron_h": (1.2, 1.0),
}


def load_cleanly(folder, **keywords):
    model, report = from_pretrained(folder, output_loading_info=True, **keywords)
    assert not any(report.values()), report
    assert not [name for name in model.state_dict() if ".experts." in name]
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_family(tmp_path, family):
    wanted = plain(save(tmp_path, family))
    assert_same_model(load_cleanly(tmp_path, precision="f32"), wanted)
    # A decoding step reaches the experts alike in every family, so one generates in all ways.
    compare = assert_same_model if family == "qwen2_moe" else tiny_models.assert_same_logits
    compare(load_cleanly(tmp_path, dense="torch"), wanted)
    compare(plain(tmp_path, experts_implementation="moekit"), wanted)

    # Rounded experts move the logits, which shows that the comparisons above can fail.
    int8, bfloat16 = (percent / 100 for percent in MEASURED[family])
    assert 1e-3 < worst_token_error(load_cleanly(tmp_path, quantize="int8"), wanted) < 1.25 * int8
    # torch rounds bfloat16 sums in another order on each kind of CPU, so this gets more room.
    assert worst_token_error(load_cleanly(tmp_path, dtype=torch.bfloat16), wanted) < 2 * bfloat16


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_multimodal_checkpoints(tmp_path, family):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = tiny_models.SIZES | tiny_models.QWEN | {"head_dim": 16, "rope_parameters": rope}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | FAMILIES.get(family + "_text", {}),
        vision_config=tiny_models.VISION,
    )
    whole = transformers.AutoModelForImageTextToText
    tiny_models.build(config, whole).bfloat16().save_pretrained(tmp_path)
    assert_same_model(load_cleanly(tmp_path, auto_class=whole), plain(tmp_path, whole))
    if family == "qwen3_5_moe":
        assert_same_model(load_cleanly(tmp_path), plain(tmp_path))


def quantized_pair(folder, family, rewrite, config):
    """A quantised checkpoint, and plain transformers on the floats that it stands for."""
    tiny_models.build(tiny_models.config_of(family)).save_pretrained(folder / "floats")
    rng, stored, floats = np.random.default_rng(0), {}, {}
    for key, tensor in load_file(folder / "floats/model.safetensors").items():
        tensors, values = rewrite(rng, key, tensor) or (None, tensor.numpy().copy())
        is_index = values.dtype.kind == "i"
        floats[key] = Tensor("I64", values) if is_index else Tensor("F32", values.astype("f4"))
        stored |= tensors or {key: floats[key]}
    write_safetensors(folder / "floats/model.safetensors", floats)
    write_safetensors(folder / "model.safetensors", stored)
    stated = json.loads((folder / "floats/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | config))
    return plain(folder / "floats")


def matrices_in(layout, experts_layout=None, where=""):
    def rewrite(rng, key, tensor):
        is_router = key.endswith(".gate.weight")
        if not key.endswith(".weight") or tensor.ndim != 2 or is_router or where not in key:
            return None
        write = experts_layout if experts_layout and ".experts." in key else layout
        tensors, values = write(rng, tuple(tensor.shape))
        return {key.removesuffix(".weight") + end: part for end, part in tensors.items()}, values

    return rewrite


def gpt_oss_mxfp4(rng, key, tensor):
    if not key.endswith(("gate_up_proj", "down_proj")):
        return None
    ends, shape = ("_blocks", "_scales"), tuple(tensor.mT.shape[1:])
    parts, values = zip(
        *(hf_layouts.mxfp4(rng, shape, ends, ("U8", "U8")) for _ in tensor), strict=True
    )
    stacked = {key + end: Tensor("U8", np.stack([p[end].data for p in parts])) for end in ends}
    return stacked, np.stack(values).transpose(0, 2, 1)


def case(family, layout, **keywords):
    write, config = hf_layouts.LAYOUTS[layout]
    return family, matrices_in(write, **keywords), config


def v4_fp8(rng, shape):
    return hf_layouts.fp8(rng, shape, (32, 32), ".scale", "F8_E8M0")


def v4_fp4(rng, shape):
    return hf_layouts.mxfp4(rng, shape, (".weight", ".scale"), ("I8", "F8_E8M0"))


def fp8_ngrams(rng, key, tensor):
    """All the parts of the table share one scale."""
    if ".ngram_embedding." not in key:
        return matrices_in(hf_layouts.LAYOUTS["fp8-block"][0], where="_proj")(rng, key, tensor)
    codes = rng.integers(0, 127, tuple(tensor.shape)).astype(np.uint8)
    scale = {key.partition("shard_")[0] + "weight_scale": Tensor("F32", np.float32([2**-9]))}
    return {key: Tensor("F8_E4M3", codes)} | scale, hf_layouts.e4m3(codes) * 2**-9


QUANTIZED = {
    "fp8-ngrams": ("qwen4_exp_text", fp8_ngrams, hf_layouts.FP8_CONFIG),
    "mxfp4": ("gpt_oss", gpt_oss_mxfp4, hf_layouts.method("mxfp4")),
    "fp8-block": case("qwen3_moe", "fp8-block"),
    "fp8-block-v3": case("deepseek_v3", "fp8-block", where="layers"),
    "fp8-block-dsa": case("glm_moe_dsa", "fp8-block-bf16", where="layers"),
    "fp8-channel": case("glm4_moe", "fp8-channel"),
    "fp8-compressed-block": case("mixtral", "fp8-compressed-block"),
    "fp8-tensor": ("olmoe", case("olmoe", "fp8-tensor")[1], hf_layouts.method("fp8")),
    "fp8-and-fp4": (
        "deepseek_v4",
        matrices_in(v4_fp8, v4_fp4, where="layers"),
        hf_layouts.method("fp8", weight_block_size=[32, 32]),
    ),
    "int4-experts": case("deepseek_v3", "int4", where=".experts."),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_checkpoint(tmp_path, name):
    wanted = quantized_pair(tmp_path, *QUANTIZED[name])
    assert_same_model(load_cleanly(tmp_path, precision="f32"), wanted)
    tiny_models.assert_same_logits(load_cleanly(tmp_path, precision="f32", dense="torch"), wanted)
    # `fast` rounds the activations only for experts of 4 bits, which measures 1.8% to 2.0%.
    bound = 0.025 if "4" in name else 1e-5
    assert worst_token_error(load_cleanly(tmp_path), wanted) < bound


@pytest.mark.parametrize(
    ("layout", "phrase"),
    [("awq", "quant_method is 'awq'"), ("int4", "weight_packed"), ("int8", "holds I8")],
)
def test_other_quantized_checkpoints_are_refused(tmp_path, layout, phrase):
    quantized_pair(tmp_path, *case("olmoe", layout, where="layers"))
    with pytest.raises(moekit.UnsupportedError, match=phrase):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["llama", "deepseek_v41"])
def test_other_families_are_refused(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(moekit.UnsupportedError, match=f"model type '{family}'"):
        from_pretrained(tmp_path)


def test_other_activations_are_refused():
    model = tiny_models.build(tiny_models.config_of("mixtral", hidden_act="gelu"))
    model.set_experts_implementation("moekit")
    with pytest.raises(moekit.UnsupportedError, match=r"MixtralExperts: its activation \(GELU"):
        logits_of(model)
