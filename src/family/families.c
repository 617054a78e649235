#include "family/families.h"

#include "base/numbers.h"

// clang-format off

/* Tensor names in safetensors, as the models are published. */

#define W123(stem) {.gate = stem "w1", .up = stem "w3", .down = stem "w2"}
#define FUSED(gate_up, down_stem) {.up = (gate_up), .down = (down_stem), .fused = true}
#define INTERLEAVED(gate_up, down_stem) \
    {.up = (gate_up), .down = (down_stem), .fused = true, .interleaved = true}
#define TRANSPOSED(stem) \
    {.up = stem "up_proj", .down = stem "down_proj", .up_transposed = true, .down_transposed = true}
#define GRANITE_MLP FUSED("input_linear", "output_linear")

#define MLP_GATE "mlp.", "gate"
#define V3_BIAS "gate.e_score_correction_bias"
#define PROJ .experts = MK_PROJ_NAMES("experts.#.")
#define W .experts = W123("experts.#.")
#define STACKED .experts = FUSED("experts.gate_up_proj", "experts.down_proj")
#define SHARED(block) .shared_block = (block), .shared = MK_PROJ_NAMES("")
#define SHARED_EXPERTS SHARED("shared_experts.")
#define SHARED_W .shared_block = "shared_experts.", .shared = W123("")

static const struct mk_hf_names
    mixtral = {"block_sparse_moe.", "gate", W},
    minimax_m2 = {"block_sparse_moe.", "gate", "e_score_correction_bias", W},
    minimax_m3 = {"block_sparse_moe.", "gate", "e_score_correction_bias", W, SHARED_EXPERTS},
    granite = {"block_sparse_moe.", "router.layer", .experts = GRANITE_MLP,
               .shared_block = "../shared_mlp.", .shared = GRANITE_MLP},
    jetmoe = {"mlp.", "router.layer", .experts = GRANITE_MLP, .output_bias = "bias"},
    qwen = {MLP_GATE, PROJ},
    qwen_shared = {MLP_GATE, PROJ, SHARED("shared_expert."), .shared_router = "shared_expert_gate"},
    flint = {MLP_GATE, PROJ, SHARED("shared_expert.")},
    deepseek_v2 = {MLP_GATE, PROJ, SHARED_EXPERTS},
    deepseek_v3 = {MLP_GATE, V3_BIAS, PROJ, SHARED_EXPERTS},
    deepseek_v4 = {"ffn.", "gate", "gate.bias", W, SHARED_W},
    mimo = {MLP_GATE, V3_BIAS, PROJ},
    ling = {MLP_GATE, "gate.expert_bias", PROJ, SHARED_EXPERTS},
    exaone = {MLP_GATE, "e_score_correction_bias", PROJ, SHARED_EXPERTS},
    ernie = {MLP_GATE, "moe_statics.e_score_correction_bias", PROJ, SHARED_EXPERTS},
    laguna = {MLP_GATE, "experts.e_score_correction_bias", PROJ, SHARED("shared_expert.")},
    kolibri = {MLP_GATE, "../moe.router.expert_bias", PROJ, SHARED_EXPERTS},
    axk1 = {MLP_GATE, V3_BIAS, PROJ, SHARED_EXPERTS,
            .optional.norms[MK_FINAL_NORM] = "../post_mlp_layernorm.weight"},
    afmoe = {"mlp.", "router.gate", "expert_bias", PROJ, SHARED_EXPERTS},
    hunyuan = {"mlp.", "gate.wg", PROJ, SHARED("shared_mlp.")},
    hy_v3 = {"mlp.", "router.gate", "expert_bias", PROJ, SHARED("shared_mlp.")},
    longcat = {"mlp.", "router.classifier", "router.e_score_correction_bias", PROJ},
    aria = {"mlp.", "router", .experts = FUSED("experts.fc1", "experts.fc2"), SHARED_EXPERTS},
    gpt_oss = {"mlp.", "router", .experts = INTERLEAVED("experts.gate_up_proj", "experts.down_proj")},
    privacy_filter = {"mlp.", "router", STACKED},
    jamba = {"feed_forward.", "router", PROJ},
    lfm2 = {"feed_forward.", "gate", "expert_bias", W},
    llama4 = {"feed_forward.", "router", STACKED, SHARED("shared_expert.")},
    mistral_large4 = {"", "gate", W, SHARED_W},
    step = {"moe.", "gate", "router_bias", MK_PROJ_NAMES(""), SHARED("../share_expert.")},
    dbrx = {"ffn.", "router.layer",
            .experts = {"experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2",
                        .down_transposed = true, .flattened = true}},
    nemotron = {"mixer.", "gate", V3_BIAS, PROJ, SHARED_EXPERTS,
                .optional = {.latent_in = "fc1_latent_proj", .latent_out = "fc2_latent_proj"}},
    kimi_linear = {"block_sparse_moe.", "gate", V3_BIAS, W, SHARED_EXPERTS},
    kimi_k3 = {"block_sparse_moe.", "gate", V3_BIAS, W, SHARED_EXPERTS,
               .optional = {"routed_expert_down_proj", "routed_expert_up_proj",
                            {[MK_SUM_NORM] = "routed_expert_norm.weight"}}},
    muse = {MLP_GATE, V3_BIAS, STACKED,
            .optional = {"pre_expert_proj", "post_expert_proj",
                         {[MK_INPUT_NORM] = "pre_expert_norm.weight",
                          [MK_OUTPUT_NORM] = "experts.post_expert_norm.weight"}}},
    gemma = {"", "router.proj", STACKED, .expert_scales = "router.per_expert_scale",
             .optional.norms = {[MK_ROUTER_NORM] = "router.scale",
                                [MK_INPUT_NORM] = "pre_feedforward_layernorm_2.weight"},
             .dense_mlp_beside = true},
    inkling = {MLP_GATE, "gate.bias", INTERLEAVED("experts.w13_weight", "experts.w2_weight"),
               "shared_experts.", INTERLEAVED("shared_w13_weight", "shared_w2_weight"),
               .weights_scale = "gate.global_scale"},
    inkling2 = {MLP_GATE, "gate.bias",
                .experts = INTERLEAVED("experts.w13_weight", "experts.w2_weight")},
    new_ergo = {"mlp.", "gate.linear", V3_BIAS, TRANSPOSED("experts."), SHARED_EXPERTS,
                .optional.norms = {[MK_OUTPUT_NORM] = "experts.post_expert_norm.weight",
                                   [MK_SHARED_OUTPUT_NORM] = "shared_experts.norm.weight"}},
    ergo = {"feed_forward.", "gate_kernel", "router_bias", TRANSPOSED(""), "shared_", TRANSPOSED(""),
            .optional.norms = {[MK_OUTPUT_NORM] = "expert_output_norm.scale",
                               [MK_SHARED_OUTPUT_NORM] = "shared_expert_output_norm.scale"},
            .router_transposed = true, .renamed = &new_ergo};

/* Shared experts in GGUF that do not have the usual names. */

static const struct mk_ffn_names
    fused_shared = FUSED("up_shexp", "down_shexp"),
    dense_as_shared = {.gate = "gate", .up = "up", .down = "down"};

/* What many rows have in common. */

#define SIGMOID .score = MOEKIT_SCORE_SIGMOID
#define ONE_SIZE .hf.intermediate_key = "intermediate_size"
#define SHARED_SIZE(key) .hf.shared_size_key = (key), .hf.shared_experts = 1
#define AFTER_DENSE(count) .hf.layers = MK_AFTER_DENSE, .hf.dense_layers = (count)
#define GROUPS(count, used) \
    .hf.group_rule = MK_GROUPS_BY_KEYS, .hf.groups = (count), .hf.groups_used = (used)
#define BY_KEY_ELSE(choice) .hf.renormalize = MK_BY_KEY_ELSE_##choice
#define QWEN_SHARED .hf.names = &qwen_shared, SHARED_SIZE("shared_expert_intermediate_size")
#define LIKE_V2(dense) \
    .hf.names = &deepseek_v2, .hf.shared_experts = 2, AFTER_DENSE(dense), \
    .hf.renormalize = MK_NEVER, .hf.group_rule = MK_GROUPS_BY_METHOD, .hf.scale = 1
#define V3_ROUTING(groups, used, routed_scale) \
    SIGMOID, BY_KEY_ELSE(YES), GROUPS(groups, used), .hf.scale = (routed_scale)
#define LIKE_V3(name_set, dense, groups, used, routed_scale) \
    .hf.names = &(name_set), .hf.shared_experts = 1, AFTER_DENSE(dense), \
    V3_ROUTING(groups, used, routed_scale)
#define V4_RULES .score = MOEKIT_SCORE_SQRT_SOFTPLUS, .limits = MK_LIMIT_FOR_ALL
#define LIKE_V4 \
    V4_RULES, .hf.names = &deepseek_v4, .hf.shared_experts = 1, .hf.score_key = MK_SCORING_FUNC, \
    .hf.scale = 1.5F, .hf.limit = 10
#define GPT_OSS_GLU \
    .activation = MOEKIT_GPT_OSS_GLU, .limits = MK_LIMIT_FOR_ALL, .hf.limit = 7, .gguf.limit = 7
#define LIKE_GPT_OSS \
    GPT_OSS_GLU, .score = MOEKIT_SCORE_WINNERS_SOFTMAX, .router_bias = true, \
    .expert_biases = true, ONE_SIZE, .hf.renormalize = MK_NEVER
#define LIMITS_AFTER_SILU(routed_key, shared_key) \
    .limits = MK_LIMIT_FOR_EACH, .limit_after_activation = true, .hf.limit_key = (routed_key), \
    .hf.shared_limit_key = (shared_key)
#define LIKE_GEMMA \
    .activation = MOEKIT_GELU_TANH, .router_gain_over_root = true, .hf.names = &gemma, \
    .hf.activation_key = "hidden_activation", .hf.epsilon = 1e-6F
#define LIKE_KOLIBRI \
    SIGMOID, .bias_on_logits = true, .hf.names = &kolibri, BY_KEY_ELSE(NO), \
    SHARED_SIZE("shared_expert_intermediate_size")

#define GGUF_PARTS(bias, shared_expert) \
    .gguf.correction_bias = MK_##bias, .gguf.shared = MK_##shared_expert
#define GGUF_BY_KEYS(bias, shared_expert) \
    GGUF_PARTS(bias, shared_expert), .gguf.score_key = true, .gguf.renormalize = MK_BY_KEY_ELSE_NO
#define GGUF_QWEN_SHARED .gguf.shared = MK_REQUIRED, .gguf.shared_router = true
#define GGUF_LATENT \
    .gguf.latent_key = "moe_latent_size", .gguf.optional.latent_in = "ffn_latent_down", \
    .gguf.optional.latent_out = "ffn_latent_up"
#define GGUF_NORM(place, tensor) .gguf.optional.norms[MK_##place##_NORM] = (tensor)
#define GGUF_DENSE "ffn_gate. ffn_up. ffn_down."

const struct mk_family mk_families[] = {
    {"Arctic", NULL, "arctic", .gguf.outside = GGUF_DENSE " ffn_norm_exps."},
    {"Aria", "aria", .score = MOEKIT_SCORE_WINNERS_SOFTMAX, .hf.names = &aria, ONE_SIZE,
     .hf.shared_experts = 2, .hf.renormalize = MK_NEVER},
    {"A.X K1", "axk1", LIKE_V3(axk1, 1, 8, 4, 2.5F), .hf.epsilon = 1e-6F},
    {"A.X K2", "axk2", LIKE_V3(deepseek_v3, 1, 1, 1, 2.5F)},
    {"Beam", "beam", "beam", .hf.names = &mimo, AFTER_DENSE(3), V3_ROUTING(8, 4, 2.5F),
     GGUF_BY_KEYS(REQUIRED, ABSENT)},
    {"Clover", NULL, "clover_moe", GGUF_QWEN_SHARED},
    {"Command A+", "cohere2_moe", "cohere2moe", SIGMOID, .blend = MK_AVERAGE,
     .hf.names = &deepseek_v2, ONE_SIZE, AFTER_DENSE(0), .hf.score_key = MK_EXPERT_SELECTION_FN,
     BY_KEY_ELSE(YES), GGUF_BY_KEYS(ABSENT, OPTIONAL)},
    {"DBRX", "dbrx", "dbrx", .hf.names = &dbrx, .hf.layers_key = "n_layers num_hidden_layers",
     .hf.hidden_key = "d_model hidden_size", .hf.experts_config = "ffn_config",
     .hf.intermediate_key = "ffn_hidden_size"},
    {"DeepSeekMoE", NULL, "deepseek", .gguf.renormalize = MK_NEVER, .gguf.shared = MK_OPTIONAL},
    {"DeepSeek-V2", "deepseek_v2", "deepseek2", LIKE_V2(0), GGUF_BY_KEYS(OPTIONAL, OPTIONAL),
     .gguf.guesses = true},
    {"DeepSeek-V3, R1, Kimi K2", "deepseek_v3 kimi_k2", "deepseek2",
     LIKE_V3(deepseek_v3, 3, 8, 4, 2.5F)},
    {"DeepSeek-V3.2", "deepseek_v32", "deepseek32", LIKE_V3(deepseek_v3, 3, 8, 4, 2.5F),
     GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"DeepSeek-V4", "deepseek_v4", "deepseek4", LIKE_V4, .hf.hash_layers = 3,
     GGUF_BY_KEYS(REQUIRED, OPTIONAL), .gguf.hash_layers = true},
    {"DeepSeek-V4.1", "deepseek_v41", "deepseek41", LIKE_V4, .hf.temperature = 1,
     .hf.renormalize = MK_BY_KEY_UNLESS_TOP_1, .hf.fp8_block = 32, GGUF_PARTS(REQUIRED, OPTIONAL),
     .gguf.score_key = true, .gguf.renormalize = MK_BY_KEY_UNLESS_TOP_1},
    {"DFlash (a draft model)", NULL, "dflash", V4_RULES, GGUF_BY_KEYS(OPTIONAL, OPTIONAL),
     .gguf.outside = "ffn_conv_"},
    {"DeepSeek-OCR", "deepseek_ocr2", "deepseek2-ocr", LIKE_V2(0), GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"DiffusionGemma", "diffusion_gemma", LIKE_GEMMA},
    {"dots1", "dots1", "dots1", SIGMOID, .hf.names = &deepseek_v3, .hf.shared_experts = 1,
     AFTER_DENSE(0), BY_KEY_ELSE(NO), GROUPS(1, 1), .hf.scale = 1, GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"dots3", "dots3_note", "dots3note", LIKE_V3(deepseek_v3, 1, 1, 1, 1),
     .hf.shared_size_key = "moe_shared_expert_intermediate_size shared_experts_intermediate_size",
     .hf.shared_size_is_each = true, GGUF_BY_KEYS(REQUIRED, OPTIONAL)},
    {"Ergo", "ergo", SIGMOID, .activation = MOEKIT_RELU_SQUARED, .ungated = true, .hf.names = &ergo,
     SHARED_SIZE("shared_intermediate_size"), AFTER_DENSE(1), .hf.dense_key = "num_dense_blocks",
     .hf.scale_key = "moe_routed_scaling_factor", .hf.scale = 2.82842712F, .hf.activation_key = "",
     .hf.epsilon = 1e-12F},
    {"ERNIE 4.5", "ernie4_5_moe", "ernie4_5-moe", .hf.names = &ernie, .hf.shared_experts = 2,
     .hf.layers = MK_RANGE_OF_LAYERS, GGUF_PARTS(OPTIONAL, OPTIONAL)},
    {"FlexOlmo", "flex_olmo", .hf.names = &qwen, ONE_SIZE, BY_KEY_ELSE(NO)},
    {"Flint", "flint", "flint", SIGMOID, .hf.names = &flint,
     SHARED_SIZE("shared_expert_intermediate_size"), .hf.layers = MK_SPARSE_STEP,
     .hf.dense_layers = 2, BY_KEY_ELSE(YES), GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"Gemma 4", "gemma4", "gemma4", LIKE_GEMMA, .hf.layers = MK_IF_ENABLED,
     GGUF_NORM(ROUTER, "ffn_gate_inp.scale"), GGUF_NORM(INPUT, "pre_ffw_norm_2.weight"),
     .gguf.outside = GGUF_DENSE},
    {"GLM-4.5 to 4.7, GLM-4.5V", "glm4_moe glm4v_moe", "glm4moe", LIKE_V3(deepseek_v3, 1, 1, 1, 1),
     GGUF_BY_KEYS(REQUIRED, OPTIONAL)},
    {"GLM-4.7-Flash", "glm4_moe_lite", "deepseek2", LIKE_V3(deepseek_v3, 1, 1, 1, 1.8F)},
    {"GLM-5", "glm_moe_dsa", "glm-dsa", LIKE_V3(deepseek_v3, 3, 1, 1, 2.5F), .hf.colibri = true,
     GGUF_BY_KEYS(REQUIRED, OPTIONAL)},
    {"GLM-5.3-Flash", "glm5_next", "glm5-next", LIKE_V3(deepseek_v3, 3, 1, 1, 2.5F),
     .limits = MK_LIMIT_FOR_ALL, .hf.limit = 10, GGUF_BY_KEYS(REQUIRED, OPTIONAL)},
    {"gpt-oss", "gpt_oss", "gpt-oss", LIKE_GPT_OSS, .hf.names = &gpt_oss,
     .gguf.renormalize = MK_NEVER},
    {"Granite", "granitemoe granitemoeshared granitemoehybrid", "granitemoe granitehybrid",
     .hf.names = &granite, ONE_SIZE, .hf.shared_size_key = "shared_intermediate_size",
     .gguf.shared = MK_OPTIONAL},
    {"Granite SWA", "granitemoe_swa", "granite_swa", .hf.names = &granite, ONE_SIZE,
     .hf.shared_size_key = "shared_intermediate_size", .gguf.shared = MK_OPTIONAL,
     .gguf.shared_names = &fused_shared},
    {"Grok", NULL, "grok", .activation = MOEKIT_GELU_TANH, .blend = MK_SUM_OVER_ROOT_TWO,
     .gguf.shared = MK_OPTIONAL, .gguf.shared_names = &dense_as_shared},
    {"Hunyuan-A13B", "hunyuan_v1_moe", "hunyuan-moe", .hf.names = &hunyuan, ONE_SIZE,
     SHARED_SIZE("intermediate_size"), .gguf.shared = MK_OPTIONAL},
    {"Hy3", "hy_v3", "hy_v3", SIGMOID, .hf.names = &hy_v3, .hf.shared_experts = 1, AFTER_DENSE(1),
     .hf.scale_key = "router_scaling_factor", .hf.scale = 2.826F, GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"Hy4", "hy_v4 hy_v4_vl", "hy_v4", LIKE_V3(deepseek_v3, 1, 1, 1, 2.827F),
     .limits = MK_LIMIT_FOR_ROUTED, .hf.limit = 10, GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"Inkling", "inkling_mm_model inkling", SIGMOID, .hf.names = &inkling,
     .hf.intermediate_key = "moe_intermediate_size intermediate_size", .hf.shared_experts = 2,
     .hf.shared_are_routed = true, AFTER_DENSE(0), .hf.dense_key = "dense_mlp_idx",
     .hf.scale_key = "route_scale", .hf.scale = 8},
    {"Inkling 2", "inkling2 inkling2_loop", "inkling2 inkling2_loop", SIGMOID,
     .activation = MOEKIT_SITU, .hf.names = &inkling2,
     .hf.intermediate_key = "moe_intermediate_size intermediate_size",
     .hf.score_key = MK_SCORING_FUNC, .hf.scale_key = "route_scale routed_scaling_factor",
     .hf.scale = 8, .hf.activation_key = "", .hf.gate_cap_key = "mlp_gate_softcap", .hf.gate_cap = 4,
     .hf.up_cap_key = "mlp_up_softcap", .hf.up_cap = 25, GGUF_PARTS(OPTIONAL, ABSENT),
     .gguf.outside = "ffn_post_conv ffn_res_query"},
    {"Jamba", "jamba", "jamba", .hf.names = &jamba, ONE_SIZE, .hf.layers = MK_PERIODIC,
     .hf.renormalize = MK_NEVER, .gguf.renormalize = MK_NEVER},
    {"JetMoE", "jetmoe", .hf.names = &jetmoe, ONE_SIZE, .hf.activation_key = "activation_function"},
    {"K-EXAONE", "exaone_moe", "exaone-moe", LIKE_V3(exaone, 1, 1, 1, 2.5F),
     GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"K2 Horizon", NULL, "k2-horizon", SIGMOID, GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"Kimi K3, K3.1", "kimi_k3 kimi_k31", "kimi-k3 kimi-k31", .activation = MOEKIT_SITU,
     LIKE_V3(kimi_k3, 1, 1, 1, MK_NO_DEFAULT), .hf.latent_key = "routed_expert_hidden_size",
     .hf.gate_cap_key = "activation_situ_beta", .hf.gate_cap = MK_NO_DEFAULT,
     .hf.up_cap_key = "activation_situ_linear_beta", .hf.up_cap = MK_NO_DEFAULT, .hf.epsilon = 1e-5F,
     GGUF_BY_KEYS(REQUIRED, OPTIONAL), .gguf.latent_key = "expert_latent_length",
     .gguf.optional = {"ffn_routed_down", "ffn_routed_up", {[MK_SUM_NORM] = "ffn_routed_norm.weight"}},
     .gguf.outside = "ffn_res_score"},
    {"Kimi Linear", "kimi_linear", "kimi-linear", LIKE_V3(kimi_linear, 1, 1, 1, 2.446F),
     GGUF_PARTS(REQUIRED, OPTIONAL), .gguf.score_key = true},
    {"Kolibri 1", "kolibri1", "kolibri1", LIKE_KOLIBRI, GGUF_BY_KEYS(REQUIRED, REQUIRED),
     .gguf.ignores_groups = true},
    {"Kolibri 1.1", "kolibri1_1", LIKE_KOLIBRI, .hf.layers = MK_SPARSE_STEP, .hf.dense_layers = 2},
    {"Laguna", "laguna", "laguna", SIGMOID, .hf.names = &laguna,
     SHARED_SIZE("shared_expert_intermediate_size"), AFTER_DENSE(1),
     .hf.scale_key = "moe_routed_scaling_factor", .hf.scale = 1, .hf.has_logit_cap = true,
     GGUF_BY_KEYS(REQUIRED, OPTIONAL)},
    {"Lara Mini", "lara_mini", .hf.names = &flint, SHARED_SIZE("shared_expert_intermediate_size"),
     BY_KEY_ELSE(YES)},
    {"LFM2", "lfm2_moe", "lfm2moe", SIGMOID, .hf.names = &lfm2, AFTER_DENSE(2),
     .hf.dense_key = "num_dense_layers", BY_KEY_ELSE(YES), .hf.scale = 1,
     .hf.renormalize_epsilon = 1e-6F, GGUF_PARTS(REQUIRED, ABSENT), .gguf.score_key = true},
    {"Ling", NULL, "bailingmoe", .gguf.renormalize = MK_BY_KEY_ELSE_NO, .gguf.shared = MK_OPTIONAL},
    {"Ling 2", NULL, "bailingmoe2", SIGMOID, GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"Ling 3", "bailing_hybrid", "bailingmoe3", LIKE_V3(ling, 2, 8, 4, 2.5F),
     LIMITS_AFTER_SILU("expert_swiglu_limit_list swiglu_limits",
                       "share_expert_swiglu_limit_list swiglu_limits_shared"),
     GGUF_BY_KEYS(REQUIRED, OPTIONAL)},
    {"LLaDA-MoE", NULL, "llada-moe", .gguf.renormalize = MK_NEVER},
    {"Llama 4", "llama4", "llama4", SIGMOID, .bias_on_logits = true, .weight_on_input = true,
     .hf.names = &llama4, ONE_SIZE, SHARED_SIZE("intermediate_size"), .hf.layers = MK_INTERLEAVED,
     .hf.renormalize = MK_NEVER, .gguf.renormalize = MK_NEVER, .gguf.shared = MK_REQUIRED},
    {"LongCat-Flash", "longcat_flash", .hf.names = &longcat, .hf.layers_key = "num_layers",
     .hf.intermediate_key = "expert_ffn_hidden_size moe_intermediate_size",
     .hf.identity_experts = 256, .hf.renormalize = MK_NEVER, .hf.scale = 6},
    {"Maion Coder", NULL, "maion-coder", GGUF_LATENT},
    {"Maple", NULL, "maple", .limits = MK_LIMIT_FOR_ROUTED},
    {"Mellum 2", "mellum", "mellum", .hf.names = &qwen, AFTER_DENSE(0), BY_KEY_ELSE(YES),
     .gguf.score_key = true, .gguf.renormalize = MK_BY_KEY_ELSE_YES},
    {"MiMo-V2", "mimo_v2_flash mimo_v2", "mimo2", .hf.names = &mimo, AFTER_DENSE(1),
     V3_ROUTING(1, 1, 1), GGUF_PARTS(OPTIONAL, ABSENT)},
    {"MiniCPM-MoE", NULL, "minicpm", .gguf.shared = MK_OPTIONAL},
    {"MiniCPM5", "minicpm5_moe", LIKE_V3(deepseek_v3, 1, 1, 1, 3.66F)},
    {"MiniMax-01", "minimax", "minimax-01", .hf.names = &mixtral, ONE_SIZE},
    {"MiniMax-M2", "minimax_m2", "minimax-m2", SIGMOID, .hf.names = &minimax_m2, ONE_SIZE,
     GGUF_PARTS(REQUIRED, ABSENT), .gguf.score_key = true},
    {"MiniMax-M3", "minimax_m3_vl minimax_m3", "minimax-m3", SIGMOID, GPT_OSS_GLU,
     .hf.names = &minimax_m3, ONE_SIZE, SHARED_SIZE("shared_intermediate_size"), AFTER_DENSE(0),
     .hf.scale = 2, GGUF_BY_KEYS(REQUIRED, OPTIONAL)},
    {"Mistral Large 4", "mistral_large4", "mistral-large4", .hf.names = &mistral_large4,
     .hf.shared_experts = 1, AFTER_DENSE(1), GROUPS(1, 1), .hf.scale = 1,
     GGUF_BY_KEYS(ABSENT, OPTIONAL)},
    {"Mistral Small 4", "mistral4", "mistral4", .hf.names = &deepseek_v2, .hf.shared_experts = 1,
     AFTER_DENSE(0), BY_KEY_ELSE(YES), GROUPS(1, 1), .hf.scale = 1, GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"Mixtral", "mixtral", "llama", .hf.names = &mixtral, ONE_SIZE},
    {"Muse Spark", "muse_spark", "muse-spark", SIGMOID, .output_gain_first = true, .hf.names = &muse,
     .hf.latent_key = "moe_hidden_size", AFTER_DENSE(0), .hf.scale = 1,
     .hf.logit_factor = 0.176776695F, .hf.renormalize_epsilon = 1e-15F, .hf.epsilon = 1e-5F,
     .hf.output_epsilon = 1e-8F, .hf.gain_offset = 1, GGUF_BY_KEYS(REQUIRED, ABSENT), GGUF_LATENT,
     GGUF_NORM(INPUT, "ffn_pre_exp_norm.weight"), GGUF_NORM(OUTPUT, "ffn_post_exp_norm.weight"),
     .gguf.output_epsilon_key = "post_norm_epsilon", .gguf.outside = "ffn_resid_"},
    {"Nemotron-H, Nemotron 3", "nemotron_h", "nemotron_h_moe", .activation = MOEKIT_RELU_SQUARED,
     .ungated = true, .hf.names = &nemotron, SHARED_SIZE("moe_shared_expert_intermediate_size"),
     .hf.latent_key = "moe_latent_size", .hf.layers = MK_BLOCK_TYPES, V3_ROUTING(1, 1, 1),
     .hf.activation_key = "mlp_hidden_act", GGUF_PARTS(REQUIRED, OPTIONAL),
     .gguf.renormalize = MK_BY_KEY_ELSE_NO, GGUF_LATENT, .gguf.pruned = true},
    {"Nomic Embed v2", NULL, "nomic-bert-moe", .activation = MOEKIT_GELU_TANH, .ungated = true,
     .gguf.renormalize = MK_NEVER},
    {"OLMoE", "olmoe", "olmoe", .hf.names = &qwen, ONE_SIZE, BY_KEY_ELSE(NO),
     .gguf.renormalize = MK_NEVER},
    {"OpenAI privacy filter", "openai_privacy_filter", LIKE_GPT_OSS, .hf.names = &privacy_filter},
    {"Param 2", "param2moe", .hf.names = &ling, .hf.shared_experts = 2, AFTER_DENSE(1),
     V3_ROUTING(1, 1, 2.5F)},
    {"Phi-3.5-MoE", "phimoe", .score = MOEKIT_SCORE_SPARSEMIXER, .hf.names = &mixtral, ONE_SIZE,
     .hf.renormalize = MK_NEVER, .hf.jitter = 0.01F},
    {"Phi-3.5-MoE, as llama.cpp routes it", NULL, "phimoe", .score = MOEKIT_SCORE_SOFTMAX},
    {"Qwen1.5, Qwen2", "qwen2_moe", "qwen2moe", QWEN_SHARED, .hf.layers = MK_SPARSE_STEP,
     BY_KEY_ELSE(NO), GGUF_QWEN_SHARED, .gguf.renormalize = MK_NEVER},
    {"Qwen3", "qwen3_moe", "qwen3moe", .hf.names = &qwen, .hf.layers = MK_SPARSE_STEP,
     BY_KEY_ELSE(NO)},
    {"Qwen3-Next", "qwen3_next", "qwen3next", QWEN_SHARED, .hf.layers = MK_SPARSE_STEP,
     BY_KEY_ELSE(YES), GGUF_QWEN_SHARED},
    {"Qwen3-Omni's thinker", "qwen3_omni_moe qwen3_omni_moe_thinker", .hf.names = &qwen,
     .hf.layers = MK_SPARSE_STEP, BY_KEY_ELSE(YES)},
    {"Qwen3-VL", "qwen3_vl_moe", "qwen3vlmoe", .hf.names = &qwen, .hf.layers = MK_SPARSE_STEP},
    {"Qwen3.5", "qwen3_5_moe", "qwen35moe", QWEN_SHARED, GGUF_QWEN_SHARED},
    {"Qwen4", "qwen4_exp qwen4_moe", "qwen4exp", QWEN_SHARED, BY_KEY_ELSE(YES), GGUF_QWEN_SHARED},
    {"RND1", NULL, "rnd1", .score = MOEKIT_SCORE_SOFTMAX},
    {"Sarvam 30B", "sarvam_moe", LIKE_V3(ling, 1, 1, 1, 2.5F)},
    {"Sarvam 105B", "sarvam_mla", LIKE_V3(deepseek_v3, 1, 1, 1, 2.5F)},
    {"Solar Open", "solar_open", LIKE_V3(deepseek_v3, 0, 1, 1, 1)},
    {"Step-3.5, 3.7", "step3p5 step3p7", "step35", SIGMOID,
     LIMITS_AFTER_SILU("swiglu_limits", "swiglu_limits_shared"), .hf.names = &step,
     SHARED_SIZE("share_expert_dim share_expert_dims"), .hf.layers = MK_ENUMERATED,
     .hf.dense_layers = 3, .hf.scale_key = "moe_router_scaling_factor", .hf.scale = 1,
     GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"Trinity", "afmoe", "afmoe", SIGMOID, .hf.names = &afmoe, .hf.shared_experts = 2, AFTER_DENSE(1),
     .hf.dense_key = "num_dense_layers", .hf.scale_key = "route_scale", .hf.scale = 1,
     GGUF_BY_KEYS(REQUIRED, OPTIONAL)},
    {"Unlimited OCR", "unlimited_ocr", LIKE_V2(1), .hf.groups = 1, .hf.groups_used = 1},
    {"Xing 4", NULL, "xing4_0", GGUF_BY_KEYS(OPTIONAL, OPTIONAL)},
    {"Zonos 3", NULL, "zonos3", .score = MOEKIT_SCORE_WINNERS_SOFTMAX, .gguf.renormalize = MK_NEVER,
     GGUF_PARTS(REQUIRED, ABSENT), GGUF_LATENT, GGUF_NORM(ROUTER, ""),
     .gguf.outside = "ffn_res_score"},

    {"Doge", "doge", .refusal = "its experts are single neurons, found by product keys"},
    {"ERNIE 4.5 VL", "ernie4_5_vl_moe ernie4_5_moe_vl",
     .refusal = "a token's modality chooses between two routers and two sets of experts"},
    {"GroveMoE", NULL, "grovemoe", .refusal = "each chosen expert also runs one of a second set"},
    {"Metis 16", NULL, "metis16", .refusal = "its router also reads features of earlier layers"},
    {"SmallThinker", NULL, "smallthinker",
     .refusal = "its router reads a second input, from before the attention"},
    {"Switch Transformers, NLLB-MoE", "switch_transformers nllb-moe",
     .refusal = "its experts have a capacity, so a token's result depends on the other tokens"},
    {"ZAYA1", "zaya", "zaya1",
     .refusal = "its router is an MLP that also reads the state of the previous layer's router"},
};
// clang-format on

const int64_t mk_family_count = MK_COUNT(mk_families);
