"""The keys of a tiny model of each MoE architecture in llama.cpp.

Which keys and sizes an architecture insists on was learnt from llama.cpp's loaders and from its
tests/test-llama-archs.cpp."""

HIDDEN, HEADS, HEAD, WIDTH, LATENT, VOCABULARY = 64, 2, 32, 32, 48, 32

# An architecture reads what it needs of these, and passes over the rest.
COMMON = {
    "block_count": 2,
    "leading_dense_block_count": 0,
    "interleave_moe_layer_step": 1,
    "context_length": 256,
    "vocab_size": VOCABULARY,
    "embedding_length": HIDDEN,
    "feed_forward_length": WIDTH,
    "expert_feed_forward_length": WIDTH,
    "expert_shared_feed_forward_length": 2 * WIDTH,
    "expert_shared_count": 2,
    "expert_count": 8,
    "expert_used_count": 3,
    "attention.head_count": HEADS,
    "attention.head_count_kv": HEADS,
    "attention.layer_norm_epsilon": 0.05,
    "attention.layer_norm_rms_epsilon": 0.05,  # large enough for a wrong one to show
    "attention.sliding_window": 8,
    "logit_scale": 1.0,
    "final_logit_softcapping": 30.0,
    "rope.freq_base_swa": 1e4,
    "rope.dimension_sections": [HEAD // 4, HEAD // 8, HEAD // 8, 0],
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 2 * HIDDEN,
    "ssm.state_size": HEAD,
    "ssm.time_step_rank": HEADS,
    "ssm.group_count": 2,
    "kda.head_dim": HEAD,
    "kda.safe_gate": True,
    "kda.gate_lower_bound": -5.0,
}

# The keys that choose a layer's arithmetic. The limits and caps are low enough for many units to
# reach them.
SOFTMAX, SIGMOID = {"expert_gating_func": 1}, {"expert_gating_func": 2}
NORM, NO_NORM = {"expert_weights_norm": True}, {"expert_weights_norm": False}
SCALE = {"expert_weights_scale": 2.5}
LIMIT = {"swiglu_clamp_exp": 0.75}
LIMITS = LIMIT | {"swiglu_clamp_shexp": 0.5}
GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
CAPS = {"activation.situ_beta": 0.8, "activation.situ_linear_beta": 1.25}

# A model of "defaults" has only those of these that its architecture insists on.
IF_REQUIRED = SIGMOID | NORM | SCALE | LIMIT | CAPS | {"post_norm_epsilon": 0.02}

# It also lacks the tensors whose names contain one of these, unless the architecture insists.
OPTIONAL = ["exps.scale", "shexp.scale", "input_scale", "exp_probs_b", "ffn_gate_up_exps"]
OPTIONAL += ["ffn_routed_norm", "ffn_gate_inp.bias"]

# A "top-1" model is one of defaults with one expert a token, for which the graph has no sum.

# llama.cpp runs GLM-5 without its correction bias, but moekit takes such a file as damaged.
KEPT = {"glm-dsa": "exp_probs_b"}

# A "stated" model has every tensor, groups, and every such key that its architecture reads, at
# another value.
STATED = {
    name: keys
    for names, keys in {
        "afmoe bailingmoe2 cohere2moe deepseek32 dots1 dots3note": SOFTMAX | NORM | SCALE,
        "exaone-moe glm-dsa glm4moe hy_v3 k2-horizon laguna": SOFTMAX | NORM | SCALE,
        "minimax-m3 mistral-large4 kimi-k3": SOFTMAX | NORM | SCALE,
        "kimi-k31": SOFTMAX | NORM | SCALE | {"activation.situ_linear_beta": 0.0},
        "deepseek2 deepseek2-ocr mistral4 xing4_0": SIGMOID | NORM | SCALE,
        "beam flint muse-spark": SOFTMAX | NO_NORM | SCALE,
        "bailingmoe3 glm5-next step35": SOFTMAX | NORM | SCALE | LIMITS,
        "hy_v4": SOFTMAX | NORM | SCALE | LIMIT,
        "deepseek4 deepseek41 dflash": NO_NORM | LIMITS,
        "bailingmoe nemotron_h_moe": NORM | SCALE,
        "deepseek inkling2 inkling2_loop": SCALE,
        "kimi-linear": SOFTMAX | SCALE,
        "kolibri1": SOFTMAX | NO_NORM,
        "mellum": SIGMOID | NO_NORM,
        "lfm2moe minimax-m2 smallthinker": SOFTMAX,
    }.items()
    for name in names.split()
}

WINDOWS = {"attention.sliding_window_pattern": [True, False]}
RECURRENT = {"attention.head_count_kv": [HEADS, 0]}
LINEAR = {"full_attention_interval": 2, "ssm.inner_size": HIDDEN}
MLA = {
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.key_length": 48,
    "attention.value_length": 32,
    "attention.key_length_mla": 48,
    "attention.value_length_mla": 32,
    "rope.dimension_count": 16,
}
KDA = MLA | {"attention.head_count_kv": [1, 0]}
KIMI_K3 = KDA | {"expert_latent_length": LATENT, "attn_res.block_size": 2}
INDEXER = {
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 4096,
    "attention.indexer.block_size": 4,
    "attention.indexer.local_blocks": 1,
    "attention.indexer.kpool": 4,
    "attention.indexer.kpool_select_tail": True,
}
STREAMS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
    "hyper_connection.magnitude": 2.0,
    "hyper_connection.low_rank": 8,
}
DEEPSEEK4 = {
    **INDEXER,
    **STREAMS,
    "expert_gating_func": 4,
    "hash_layer_count": 0,
    "attention.indexer.key_length": 128,
    "attention.head_count_kv": 1,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.q_lora_rank": 32,
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 32,
    "attention.compress_ratios": [0, 0],
    "attention.compress_rope_freq_base": 1e5,
    "rope.dimension_count": 32,
}
GRANITE = {"residual_scale": 1.0}
INKLING = WINDOWS | {
    "attention.relative_length": 4,
    "attention.relative_extent": 16,
    "attention.qk_clip": 4.0,
    "attention.relative_clip": 4.0,
    "attention.log_scale_floor": 4,
    "attention.log_scale_alpha": 0.1,
    "attn_res.block_size": 1,
    "shortconv.l_cache": 4,
    "vocab_size_unpadded": VOCABULARY,
}

ARCHITECTURES = {
    "afmoe": {},
    "arctic": {},
    "bailingmoe": {},
    "bailingmoe2": {},
    "bailingmoe3": KDA | {"rope.dimension_sections": [4, 2, 2, 0]},
    "beam": WINDOWS,
    "clover_moe": LINEAR,
    "cohere2moe": WINDOWS,
    "dbrx": {"attention.clamp_kqv": 8.0},
    "deepseek": {},
    "deepseek2": MLA,
    "deepseek2-ocr": {},
    "deepseek32": MLA | INDEXER,
    "deepseek4": DEEPSEEK4 | {"block_count": 3, "attention.compress_ratios": [0, 4, 128]},
    "deepseek41": DEEPSEEK4
    | {
        "attention.compress_ratios": [0, 2],
        "attention.kv_source_layers": [1],
        "attention.indexer.source_layers": [1],
    },
    "dflash": DEEPSEEK4 | {"target_layers": [0], "rope.dimension_sections": [0] * 4},
    "dots1": SIGMOID,
    "dots3note": {
        **MLA,
        **INDEXER,
        **WINDOWS,
        **{f"{key}_swa": size for key, size in MLA.items() if "length" in key or "kv_lora" in key},
        "attention.indexer.types": [0, 1],
    },
    "ernie4_5-moe": {},
    "exaone-moe": {},
    "flint": WINDOWS | {"attention.rope_pattern": [1, 0]},
    "gemma4": WINDOWS
    | {
        "embedding_length_per_layer_input": 0,
        "attention.key_length_swa": HEAD,
        "attention.value_length_swa": HEAD,
    },
    "glm-dsa": MLA | INDEXER,
    "glm4moe": {},
    "glm5-next": KDA | INDEXER | STREAMS | {"attention.key_length": 32, "rope.dimension_count": 0},
    "gpt-oss": {},
    "granite_swa": GRANITE | WINDOWS,
    "granitehybrid": GRANITE | RECURRENT,
    "granitemoe": GRANITE,
    "grok": {},
    "grovemoe": {
        "expert_chunk_feed_forward_length": WIDTH,
        "expert_group_scale": 0.5,
        "experts_per_group": 2,
        "expert_group_count": 0,
    },
    "hunyuan-moe": {},
    "hy_v3": {},
    "hy_v4": SIGMOID | MLA | INDEXER | STREAMS | {"attention.indexer.types": [1, 0]},
    "inkling2": INKLING,
    "inkling2_loop": INKLING
    | {
        "block_count": 3,
        "attention.sliding_window_pattern": [True, False, True],
        "loop.start": 1,
        "loop.end": 2,
        "loop.count": 2,
        "loop.gate_rank": 8,
        "loop.varying": False,
    },
    "jamba": RECURRENT,
    "k2-horizon": {"attention.value_expert_count": 2, "attention.value_expert_used_count": 2},
    "kimi-k3": KIMI_K3,
    "kimi-k31": KIMI_K3 | INDEXER,
    "kimi-linear": KDA,
    "kolibri1": WINDOWS | {"expert_shared_count": 1},
    "laguna": {},
    "lfm2moe": RECURRENT | {"shortconv.l_cache": 3},
    "llada-moe": {},
    "llama": {},
    "llama4": {"block_count": 4, "interleave_moe_layer_step": 2},
    "maion-coder": WINDOWS | {"moe_latent_size": LATENT},
    "maple": WINDOWS,
    "mellum": WINDOWS,
    "metis16": STREAMS
    | {
        "block_count": 4,
        "attention.head_count_kv": [HEADS, 0] * 2,
        "attention.pass_lora_rank": 8,
        "metis.pass_count": 2,
        "metis.memory_length": 32,
        "metis.route_length": 32,
        "metis.continuation_logit_limit": 4.0,
        "moe_latent_size": LATENT,
        "ssm.norm_epsilon": 1e-5,
    },
    "mimo2": WINDOWS,
    "minicpm": GRANITE | {"expert_shared_count": 0},
    "minimax-01": {"full_attention_interval": 2, "residual_scale": 1.0},
    "minimax-m2": SIGMOID,
    "minimax-m3": INDEXER,
    "mistral-large4": MLA
    | INDEXER
    | {
        "attention.rope_pattern": [1, 0],
        "attention.indexer.types": [1, 1],
        "attention.kv_source_map": [0, 1],
    },
    "mistral4": MLA,
    "muse-spark": WINDOWS | {"moe_latent_size": LATENT},
    "nemotron_h_moe": {
        "block_count": 3,
        "attention.head_count_kv": [HEADS, 0, 0],
        "feed_forward_length": [0, 0, WIDTH],
        "moe_latent_size": LATENT,
    },
    "nomic-bert-moe": {"moe_every_n_layers": 2, "attention.causal": False},
    "olmoe": {},
    "phimoe": {},
    "qwen2moe": {},
    "qwen35moe": LINEAR,
    "qwen3moe": {},
    "qwen3next": LINEAR,
    "qwen3vlmoe": {},
    "qwen4exp": LINEAR | STREAMS | INDEXER | {"attention.compress_ratios": [4, 4]},
    "rnd1": {},
    "smallthinker": SIGMOID,
    "step35": WINDOWS,
    "xing4_0": MLA | STREAMS,
    "zaya1": {
        "expert_used_count": 1,
        "expert_group_count": 0,
        "router_hidden_size": HIDDEN,
        "ssm.conv_kernel": 2,
    },
    "zonos3": LINEAR | {"moe_latent_size": LATENT},
}

# Dense architectures, whose loaders can make experts only because they share code with an MoE one.
DENSE = {"ernie4_5", "granite", "lfm2", "llama-embed", "mistral3", "nemotron_h", "paddleocr"}
DENSE |= {"refact"}
