"""What users do with a model: cast it, copy it, save it, and change its weights."""

import copy
import ctypes
import gc
import json
import pickle
import re
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import (
    PROMPT,
    assert_same_logits,
    build,
    config_of,
    logits_of,
    plain,
    save,
    worst_token_error,
)

import moekit
from moekit.transformers import from_pretrained


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("qwen2_moe"), "qwen2_moe")


@pytest.fixture(scope="module")
def wanted(folder):
    return plain(folder)


def memory(name):
    return 1024 * int(re.search(name + r":\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_torch_never_holds_the_experts(tmp_path):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 64}
    config = config_of("qwen3_moe", num_hidden_layers=1, mlp_only_layers=[], **sizes)
    build(config).save_pretrained(tmp_path)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier tests freed could hide the growth
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    from_pretrained(tmp_path, "int4").generate(torch.tensor([[1]]), max_new_tokens=2)
    stored = 64 * 3 * 512 * 512 * 4
    assert stored * 4.5 / 32 < memory("VmHWM") - before < stored / 2


def test_it_is_a_transformers_model(folder, wanted):
    model = from_pretrained(folder)
    assert type(model) is type(wanted)
    assert (model.dtype, model.device, model.training) == (torch.float32, wanted.device, False)
    assert model.config.to_dict() == wanted.config.to_dict()
    assert model.moekit.moe_layers == (0, 2)
    got, expected = (m(PROMPT, labels=PROMPT, output_router_logits=True) for m in (model, wanted))
    torch.testing.assert_close(got.router_logits, expected.router_logits)
    torch.testing.assert_close(got.loss, expected.loss)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3},
        {"do_sample": True},
        {"cache_implementation": "static"},
        {"attention_mask": torch.tensor([[0] * 3 + [1] * 6, [1] * 9])},
    ],
)
def test_generate(folder, wanted, settings):
    def generate(model):
        torch.manual_seed(1)
        with torch.inference_mode():
            return model.generate(PROMPT, max_new_tokens=6, **settings)

    assert torch.equal(generate(from_pretrained(folder)), generate(wanted))


@pytest.mark.parametrize("dense", ["moekit", "torch"])
def test_casting(folder, wanted, dense):
    model = from_pretrained(folder, dense=dense)
    narrow = logits_of(model.to(torch.bfloat16))
    assert narrow.dtype == model.dtype == torch.bfloat16
    assert worst_token_error(model, wanted) < 0.015  # measured: 0.009
    assert_same_logits(model.float(), copy.deepcopy(wanted).bfloat16().float())
    assert from_pretrained(folder, dtype="auto", dense=dense).dtype == torch.bfloat16


@pytest.mark.parametrize("dense", ["moekit", "torch"])
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen4_exp_text"])
def test_packed_weights_are_counted(tmp_path, family, dense):
    """These have tied embeddings, biases in the experts, and a table of n-grams."""
    wanted, model = plain(save(tmp_path, family)), from_pretrained(tmp_path, dense=dense)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert model.num_parameters() == twin.num_parameters() == wanted.num_parameters()
    assert model.model.num_parameters() == wanted.model.num_parameters()
    assert model.num_parameters(False, True) == wanted.num_parameters(False, True)
    assert model.num_parameters(True) == sum(each.numel() for each in model.parameters())
    stored = wanted.get_memory_footprint() / 2
    assert stored < model.get_memory_footprint() < 1.4 * stored
    model.lm_head.weight.sum()  # which makes it a parameter
    assert model.num_parameters() == wanted.num_parameters()
    assert from_pretrained(tmp_path, "int4").get_memory_footprint() < 0.6 * stored


def test_a_model_goes_with_its_last_reference(folder):
    model = from_pretrained(folder)
    gc.collect()
    layer = weakref.ref(model.model.layers[0].mlp.experts.layer)
    del model
    assert layer() is None


def test_dense_says_what_torch_keeps(folder):
    assert isinstance(from_pretrained(folder, dense="torch").lm_head, torch.nn.Linear)
    assert not list(from_pretrained(folder).lm_head.parameters())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(folder, duplicate):
    model = from_pretrained(folder, "int4")
    twin, logits = duplicate(model), logits_of(model)
    del model
    assert torch.equal(logits_of(twin), logits)
    assert twin.moekit.family == "qwen2_moe"


def test_saving_is_refused(folder, tmp_path):
    model = from_pretrained(folder)
    for part in (model, model.model):
        with pytest.raises(ValueError, match="moekit and is not serializable"):
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_overrides_of_the_config(folder):
    changes = {"num_experts_per_tok": 3, "attn_implementation": "eager"}
    model = from_pretrained(folder, **changes)
    assert_same_logits(model, plain(folder, **changes))
    assert model.config._attn_implementation == "eager"
    config = transformers.AutoConfig.from_pretrained(folder, num_experts_per_tok=3)
    assert_same_logits(from_pretrained(folder, config=config, device_map="cpu"), model)


def test_a_variant(tmp_path):
    model = build(config_of("mixtral"))
    save(tmp_path, "mixtral")
    model.half().save_pretrained(tmp_path, variant="fp16", max_shard_size="300KB")
    assert_same_logits(from_pretrained(tmp_path, variant="fp16"), plain(tmp_path, variant="fp16"))


@pytest.mark.parametrize(
    ("keywords", "exception", "phrase"),
    [
        ({"quantize": "int-4"}, ValueError, "quantize must be one of None, 'int8', 'int4'"),
        ({"quantise": "int4"}, TypeError, "quantise"),
        ({"dense": "fast"}, ValueError, "dense must be one of"),
        ({"device": "tpu"}, moekit.UnsupportedError, "tpu"),
        ({"device_map": {"": "disk"}}, moekit.UnsupportedError, "device_map"),
        ({"quantization_config": {}}, moekit.UnsupportedError, "quantization_config"),
        ({"hidden_act": "gelu"}, moekit.UnsupportedError, "GELU"),
        ({"num_experts": 4}, moekit.UnsupportedError, r"sizes \(4, 64, 96\)"),
    ],
)
def test_wrong_keywords(folder, keywords, exception, phrase):
    with pytest.raises(exception, match=phrase):
        from_pretrained(folder, **keywords)


def test_wrong_paths(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        from_pretrained(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        from_pretrained(tmp_path)
    with pytest.raises(moekit.UnsupportedError, match="is a file"):
        from_pretrained(folder / "config.json")


def test_a_missing_expert_is_an_error(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    key = "model.layers.2.mlp.experts.5.up_proj.weight"
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shard = index["weight_map"].pop(key)
    save_file({k: v for k, v in load_file(folder / shard).items() if k != key}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"experts\.5\.up_proj"):
        from_pretrained(tmp_path)


def assign(experts):
    experts.down_proj = torch.nn.Parameter(experts.down_proj.flip(0))


def swap(experts):
    experts.down_proj.data = experts.down_proj.data.flip(0)


CHANGES = {
    "in place": lambda experts: experts.down_proj.mul_(2),
    "through data": lambda experts: experts.gate_up_proj.data[:, 3, 5].fill_(9),
    "through numpy": lambda experts: experts.down_proj.detach().numpy()[:, 0].fill(1),
    "bias": lambda experts: experts.down_proj_bias.data.neg_(),
    "limit": lambda experts: setattr(experts, "limit", 0.5),
    "state": lambda experts: experts.load_state_dict(
        {k: -v for k, v in experts.state_dict().items()}
    ),
    "rounding": lambda experts: experts.bfloat16().float(),
    "assignment": assign,
    "swap": swap,
}


@pytest.fixture(scope="module")
def mapped_folder(tmp_path_factory):
    """transformers leaves these experts in the mapped file."""
    return save(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss", torch.float32)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CHANGES)
def test_changed_weights_are_packed_again(mapped_folder, name, mode):
    with mode():
        model, wanted = plain(mapped_folder, experts_implementation="moekit"), plain(mapped_folder)
        before = logits_of(model)
        for each in (model, wanted):
            CHANGES[name](each.model.layers[0].mlp.experts)
        assert not torch.allclose(logits_of(wanted), before, rtol=0, atol=1e-3)
        assert_same_logits(model, wanted)


def test_shared_weights_are_packed_once_for_each_change(mapped_folder, monkeypatch):
    model, wanted = plain(mapped_folder, experts_implementation="moekit"), plain(mapped_folder)
    module, packs = moekit.transformers._implementation, []
    pack = module._pack
    monkeypatch.setattr(module, "_pack", lambda *given: packs.append(1) or pack(*given))
    for step in (1, 2):
        for each in (model, wanted):
            first, second = (layer.mlp.experts for layer in each.model.layers)
            second.down_proj = first.down_proj
            first.down_proj.data.mul_(2)
        for _ in range(3):
            assert_same_logits(model, wanted)
        assert len(packs) == 2 * step


def test_a_model_loaded_the_usual_way_still_saves_and_copies(folder, wanted, tmp_path):
    model = plain(folder, experts_implementation="moekit")
    logits_of(model)
    model.save_pretrained(tmp_path)
    assert_same_logits(plain(tmp_path), wanted)
    assert_same_logits(pickle.loads(pickle.dumps(model)), wanted)
    assert_same_logits(copy.deepcopy(model), wanted)
