"""Finds every MoE family in the installed transformers, and builds a whole tiny model of each."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

HIDDEN, EXPERTS, TOP_K, LAYERS = 64, 16, 2, 4
PROMPT = torch.tensor([[5, 9, 33, 17, 60, 3, 41, 8, 22], [7, 7, 12, 50, 4, 19, 28, 63, 11]])
COUNTS_EXPERTS = re.compile(r"^    (moe_num|num|num_local|n_routed)_experts:", re.M)
# Its experts are chosen by the data set that an image comes from: there is no router.
NO_ROUTER = {"vitpose_backbone"}


def discover():
    """The model types whose configs count experts. Wrappers of another family do not."""
    folder = Path(transformers.__file__).parent / "models"
    found = {
        file.parent.name
        for file in folder.glob("*/configuration_*.py")
        if COUNTS_EXPERTS.search(file.read_text())
    }
    types = {"inkling": "inkling_mm_model", "nllb_moe": "nllb-moe"}
    return sorted(types.get(name, name) for name in found - NO_ROUTER)


FAMILIES = discover()


def each(value, names):
    return dict.fromkeys(names.split(), value)


def mrope(*sections):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sections]}
    }


# A config and the configs within it get those of these that they have.
SIZES = (
    each(HIDDEN, "hidden_size d_model out_hidden_size text_hidden_size")
    | each(EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts")
    | each(TOP_K, "num_experts_per_tok top_k_experts moe_k moe_topk moe_top_k")
    | each(LAYERS, "num_hidden_layers n_layers")
    | each(96, "moe_intermediate_size expert_ffn_hidden_size")
    | each(32, "intermediate_size ffn_hidden_size intermediate_size_mlp dense_intermediate_size")
    | each(32, "first_dense_intermediate_size mlp_only_intermediate_size moe_hidden_size")
    | each(48, "shared_expert_intermediate_size shared_intermediate_size share_expert_dim")
    | each(48, "shared_experts_intermediate_size moe_shared_expert_intermediate_size")
    | each(2, "num_attention_heads num_key_value_heads num_heads n_heads kv_n_heads")
    | each(2, "index_n_heads indexer_n_heads linear_num_heads linear_num_value_heads")
    | each(1, "linear_num_key_heads indexer_kv_heads depth")
    | each(32, "head_dim global_head_dim kv_channels index_head_dim indexer_head_dim")
    | each(8, "linear_head_dim linear_key_head_dim linear_value_head_dim")
    | each(16, "qk_nope_head_dim qk_rope_head_dim v_head_dim")
    | each(16, "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank")
    | each(64, "vocab_size vocab_size_per_layer_input max_position_embeddings")
    | each(HIDDEN, "adapter_in_dim adapter_input_size adapter_out_dim")
    | each(64, "unpadded_vocab_size position_embedding_size")
    | each(32, "d_ff mlp_dim encoder_ffn_dim decoder_ffn_dim swa_head_dim projection_hidden_dim")
    | each(32, "vision_output_dim projector_input_dim projector_output_dim projector_hidden_size")
    | each(32, "output_channels output_dim downsample_hidden_size")
    | each(2, "encoder_attention_heads decoder_attention_heads encoder_layers decoder_layers")
    | each(2, "swa_num_attention_heads swa_num_key_value_heads")
    | each(8, "mamba_n_heads mamba_num_heads mamba_d_state mamba_chunk_size ssm_state_size")
    | {"mamba_head_dim": 16, "chunk_size": 8, "downsample_channels": [32, 64]}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
)
# What a family's text model needs besides.
SPARSE_AFTER_ONE = {"mlp_layer_types": ["dense"] + ["sparse"] * (LAYERS - 1)}
OWN_SIZES = {
    "deepseek_ocr2": SPARSE_AFTER_ONE,
    "deepseek_v4": {"num_key_value_heads": 1, "o_groups": 2},
    "doge": {"is_moe": True},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": each(2, "swa_num_attention_heads swa_num_key_value_heads")
    | each(16, "swa_q_lora_rank swa_kv_lora_rank swa_qk_nope_head_dim swa_v_head_dim")
    | {"swa_head_dim": 32},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [96, 32]} | mrope(6, 6, 4),
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": mrope(4, 2, 2),
    "glm5_next": {"qk_rope_head_dim": 0},
    "hy_v4_vl": mrope(4, 2, 2),
    "inkling2_loop": {"n_layers_per_attn_res_block": 1}
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": LAYERS, "zero_expert_num": 8, "head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
    "qwen4_exp": {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "step3p7": {"sliding_window": 8},
    "switch_transformers": {"num_layers": 2, "num_decoder_layers": 2}
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "zaya": {"num_experts_per_tok": 1},
}
# The same for the other parts of a multimodal model, by their place in its config.
OWN_PARTS = {
    "dots3_note": {"vision_config": {"pyramid_num_routed": [-1]}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "diffusion_gemma": {"": {"canvas_length": 8}},
    "inkling_mm_model": {
        "vision_config": {"patch_size": 2, "temporal_patch_size": 2, "num_hidden_layers": 3}
    },
    "muse_spark": {"audio_config": {"patch_sizes": [2], "hidden_sizes": [32], "depths": [1]}},
    "qwen3_omni_moe": {"": {"enable_audio_output": False}},
}


def shrunk(config_class, family, changes, part=""):
    """The keywords that make a config tiny."""
    fields = {field.name: field for field in dataclasses.fields(config_class)}
    keywords = {name: size for name, size in SIZES.items() if name in fields}
    if COUNTS_EXPERTS.search("\n".join(f"    {name}:" for name in fields)) and (
        part in ("", "text_config", "ffn_config")
    ):
        keywords |= OWN_SIZES.get(family, {}) | changes
    elif part and "num_hidden_layers" in fields:
        keywords["num_hidden_layers"] = 1
    for name, inner in config_class.sub_configs.items():
        if inner is transformers.AutoConfig:
            inner = type(getattr(config_class(), name))
        if inner is not type(None):
            keywords[name] = shrunk(inner, family, changes, name)
            if inner.model_type:
                keywords[name]["model_type"] = inner.model_type
    return keywords | OWN_PARTS.get(family, {}).get(part, {})


def keys_of(family, **changes):
    """`changes` apply to the config that has the experts. All else is left to its default."""
    return shrunk(configuration_auto.CONFIG_MAPPING[family], family, changes)


def config_of(family, **changes):
    return configuration_auto.CONFIG_MAPPING[family](**keys_of(family, **changes))


def auto_class_of(family):
    """The class that loads the family's whole checkpoint."""
    for auto_class, names in (
        (
            transformers.AutoModelForImageTextToText,
            modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        ),
        (
            transformers.AutoModelForMultimodalLM,
            modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        ),
        (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ):
        if family in names:
            return auto_class
    return transformers.AutoModel


def build(family, **changes):
    """With weights large enough for the experts, their biases, norms and limits to matter."""
    torch.manual_seed(0)
    model = auto_class_of(family).from_config(
        config_of(family, **changes), dtype=torch.float32, experts_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if "tid2eid" in name:
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, : tensor.shape[1]])
        elif not tensor.is_floating_point() or "dt_" in name:
            continue
        elif name.endswith("bias"):
            tensor.normal_(std=0.2)
        elif "norm" in name or name.endswith("scale"):
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
        elif tensor.ndim >= 2:
            tensor.normal_(std=0.12)
    return model.eval()


def output_of(model):
    """The logits for the prompt, or the last hidden states of a model that has no head."""
    inputs = {"decoder_input_ids": PROMPT} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return getattr(model, "thinker", model)(input_ids=PROMPT, use_cache=False, **inputs)[0]
