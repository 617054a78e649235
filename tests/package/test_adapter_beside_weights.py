"""transformers applies an adapter that lies beside the weights, except to the routed experts."""

import copy

import peft
import pytest
import torch
import transformers

import moekit

PROMPT = torch.tensor([[1, 2, 3]])
either_form = pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "pickle"])


def save_with_adapter(folder, targets, safe, apart=None):
    """Gives the logits without the adapter, and with it."""
    torch.manual_seed(0)
    config = transformers.Qwen2MoeConfig(
        hidden_size=64,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
        num_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        vocab_size=50,
        initializer_range=0.2,
    )
    model = transformers.Qwen2MoeForCausalLM(config)
    model.save_pretrained(folder)
    logits = model(PROMPT).logits
    lora = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(model, lora)
    adapted.peft_config["default"].base_model_name_or_path = str(folder)
    adapted.save_pretrained(apart or folder, safe_serialization=safe)
    return logits, adapted(PROMPT).logits


@either_form
def test_one_on_the_rest_of_the_block_is_applied(tmp_path, safe):
    plain, wanted = save_with_adapter(tmp_path, ".*shared_expert_gate", safe)
    model = moekit.transformers.from_pretrained(tmp_path, precision="f32")
    assert (model(PROMPT).logits - wanted).abs().max() < 1e-4 < (plain - wanted).abs().max()
    assert torch.equal(copy.deepcopy(model)(PROMPT).logits, model(PROMPT).logits)
    with pytest.raises(moekit.UnsupportedError, match="adapter"):
        moekit.open(tmp_path).layer(0)


@either_form
def test_one_on_the_routed_experts_is_refused(tmp_path, safe):
    save_with_adapter(tmp_path, "all-linear", safe)
    with pytest.raises(moekit.UnsupportedError, match=r"adapter .*layers\.0\.mlp\.experts"):
        moekit.transformers.from_pretrained(tmp_path)


def test_a_folder_with_only_an_adapter(tmp_path):
    _, wanted = save_with_adapter(tmp_path / "base", ["q_proj"], True, tmp_path / "adapter")
    model = moekit.transformers.from_pretrained(tmp_path / "adapter", precision="f32")
    assert (model(PROMPT).logits - wanted).abs().max() < 1e-4
    assert model.moekit.path.parent == tmp_path / "base"
    save_with_adapter(tmp_path / "base", "all-linear", True, tmp_path / "adapter")
    with pytest.raises(moekit.UnsupportedError, match=r"adapter .*layers\.0\.mlp\.experts"):
        moekit.transformers.from_pretrained(tmp_path / "adapter")


def test_without_peft_it_is_left_out_with_a_warning(tmp_path, monkeypatch):
    plain, _ = save_with_adapter(tmp_path, ".*shared_expert_gate", safe=False)
    for module in transformers.integrations.peft, transformers.models.auto.auto_factory:
        monkeypatch.setattr(module, "is_peft_available", lambda: False)
    with pytest.warns(UserWarning, match="adapter is not applied"):
        model = moekit.transformers.from_pretrained(tmp_path, precision="f32")
    assert (model(PROMPT).logits - plain).abs().max() < 1e-4
