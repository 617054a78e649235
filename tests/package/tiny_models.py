"""A whole tiny model of each family, built and saved by transformers."""

import copy

import torch
import transformers

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ONE_WIDTH = {"intermediate_size": 96, "num_local_experts": 8}
QWEN = {"moe_intermediate_size": 96, "num_experts": 8}
QWEN_SHARED = QWEN | {"shared_expert_intermediate_size": 48}
SOME_DENSE = {"intermediate_size": 32, "num_hidden_layers": 3, "mlp_only_layers": [1]}
HYBRID = QWEN_SHARED | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
ROUTED = {"moe_intermediate_size": 96, "n_routed_experts": 8}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2, "intermediate_size": 32}
AFTER_DENSE = GROUPED | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
LATENT = AFTER_DENSE | {"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
INDEXER = {"index_head_dim": 8, "index_n_heads": 2}
# The oldest release that is supported reads no limit from the config.
GPT_OSS_LIMIT = 7.0 if transformers.__version__.startswith("5.17.") else 1.5

FAMILIES = {
    "mixtral": ONE_WIDTH,
    "minimax_m2": ONE_WIDTH | {"head_dim": 16},
    "olmoe": {"intermediate_size": 96, "num_experts": 8},
    "granitemoe": ONE_WIDTH | {"tie_word_embeddings": True},
    "granitemoeshared": ONE_WIDTH | {"shared_intermediate_size": 48},
    "qwen2_moe": QWEN_SHARED | SOME_DENSE,
    "qwen3_moe": QWEN | SOME_DENSE,
    "qwen3_next": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "qwen4_exp_text": HYBRID
    | {
        "hc_lowrank": 16,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [1],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "split_ngram_parts": 4,
    },
    "deepseek_v2": LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT,
    "glm4_moe": AFTER_DENSE | {"head_dim": 16},
    "glm_moe_dsa": LATENT | INDEXER,
    "deepseek_v4": ROUTED
    | INDEXER
    | {
        "mlp_layer_types": ["hash_moe", "moe"],
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "swiglu_limit": 1.5,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "q_lora_rank": 8,
        "o_lora_rank": 8,
        "o_groups": 2,
    },
    "gpt_oss": ONE_WIDTH | {"head_dim": 16, "swiglu_limit": GPT_OSS_LIMIT},
    "nemotron_h": GROUPED
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
        "num_hidden_layers": 4,
        "moe_shared_expert_intermediate_size": 48,
        "head_dim": 16,
        "mamba_head_dim": 16,
        "mamba_num_heads": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
VISION |= {"out_hidden_size": 64, "num_position_embeddings": 16}
PROMPT = torch.tensor([[5, 9, 33, 17, 60, 3, 41, 8, 22], [7, 7, 12, 50, 4, 19, 28, 63, 11]])


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)


def build(config, auto_class=transformers.AutoModelForCausalLM):
    """With weights large enough for the experts, their biases and their limits to matter."""
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    for name, tensor in model.state_dict().items():
        if "tid2eid" in name:
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, :2])
        elif name.endswith("bias") and "dt_" not in name:
            tensor.normal_(std=0.2)
        elif tensor.ndim >= 2 and tensor.is_floating_point():
            tensor.normal_(std=0.12)
    return model


def save(folder, family, dtype=torch.bfloat16, **changes):
    build(config_of(family, **changes)).to(dtype).save_pretrained(folder, max_shard_size="300KB")
    return folder


def plain(folder, auto_class=transformers.AutoModelForCausalLM, **keywords):
    keywords = {"dtype": torch.float32, "experts_implementation": "eager"} | keywords
    return auto_class.from_pretrained(folder, **keywords)


def logits_of(model):
    with torch.no_grad():
        return model(PROMPT).logits


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def routed_as(reference, *models):
    """Makes the models use the experts and routing weights that `reference` picks for the prompt.

    Rounding can flip a close choice of expert, after which no bound holds for that token.
    """
    routes = []
    hooks = [
        experts.register_forward_pre_hook(lambda _, inputs: routes.append(inputs[1:]))
        for experts in experts_of(reference)
    ]
    logits_of(reference)
    for hook in hooks:
        hook.remove()
    for model in models:
        for experts, route in zip(experts_of(model), routes, strict=True):
            experts.register_forward_pre_hook(lambda _, inputs, route=route: (inputs[0], *route))


def worst_token_error(model, reference):
    """The largest relative L2 error of any token's logits, with the reference's routing."""
    routed_as(reference, model := copy.deepcopy(model))
    got, wanted = logits_of(model).float(), logits_of(reference)
    return ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max().item()


def assert_same_logits(model, wanted):
    torch.testing.assert_close(logits_of(model), logits_of(wanted), rtol=0, atol=1e-4)


def assert_same_model(model, wanted):
    assert_same_logits(model, wanted)
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(PROMPT, **settings), wanted.generate(PROMPT, **settings))
