"""transformers applies an adapter that lies beside the weights, except to the routed experts."""

import copy

import peft
import pytest
import torch
import transformers

import moekit

PROMPT = torch.tensor([[1, 2, 3]])


def save_with_adapter(folder, targets):
    """Gives the logits without the adapter."""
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
    peft.get_peft_model(model, lora).save_pretrained(folder)
    return logits


def test_one_on_the_rest_of_the_block_is_applied(tmp_path):
    plain = save_with_adapter(tmp_path, ".*shared_expert_gate")
    wanted = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(PROMPT).logits
    model = moekit.transformers.from_pretrained(tmp_path, precision="f32")
    assert (model(PROMPT).logits - wanted).abs().max() < 1e-4 < (plain - wanted).abs().max()
    assert torch.equal(copy.deepcopy(model)(PROMPT).logits, model(PROMPT).logits)
    with pytest.raises(moekit.UnsupportedError, match="adapter"):
        moekit.open(tmp_path).layer(0)


def test_one_on_the_routed_experts_is_refused(tmp_path):
    save_with_adapter(tmp_path, "all-linear")
    with pytest.raises(moekit.UnsupportedError, match="adapter"):
        moekit.transformers.from_pretrained(tmp_path)
