#include "family/hf_families.h"

#include "base/numbers.h"

#define W123(stem)                                                                                 \
    { stem "w1", stem "w3", stem "w2", false }
#define GRANITE_MLP                                                                                \
    { NULL, "input_linear", "output_linear", true }

static const struct mk_hf_names new_mixtral = {.block = "mlp.", .router = "gate"};

static const struct mk_hf_names new_granite = {.block = "block_sparse_moe.", .router = "router"};

static const struct mk_hf_names new_deepseek_v4 = {.block = "mlp.",
                                                   .router = "gate",
                                                   .correction_bias =
                                                       "gate.e_score_correction_bias",
                                                   .shared_block = "mlp.shared_experts.",
                                                   .shared = MK_PROJ_NAMES("")};

static const struct mk_hf_names mixtral = {.block = "block_sparse_moe.",
                                           .router = "gate",
                                           .experts = W123("experts.#."),
                                           .renamed = &new_mixtral};

static const struct mk_hf_names minimax = {.block = "block_sparse_moe.",
                                           .router = "gate",
                                           .correction_bias = "e_score_correction_bias",
                                           .experts = W123("experts.#."),
                                           .renamed = &new_mixtral};

static const struct mk_hf_names granite = {.block = "block_sparse_moe.",
                                           .router = "router.layer",
                                           .experts = GRANITE_MLP,
                                           .shared_block = "shared_mlp.",
                                           .shared = GRANITE_MLP,
                                           .renamed = &new_granite};

static const struct mk_hf_names qwen = {
    .block = "mlp.", .router = "gate", .experts = MK_PROJ_NAMES("experts.#.")};

static const struct mk_hf_names qwen_shared = {.block = "mlp.",
                                               .router = "gate",
                                               .experts = MK_PROJ_NAMES("experts.#."),
                                               .shared_block = "mlp.shared_expert.",
                                               .shared = MK_PROJ_NAMES(""),
                                               .shared_router = "shared_expert_gate"};

static const struct mk_hf_names deepseek_v2 = {.block = "mlp.",
                                               .router = "gate",
                                               .experts = MK_PROJ_NAMES("experts.#."),
                                               .shared_block = "mlp.shared_experts.",
                                               .shared = MK_PROJ_NAMES("")};

static const struct mk_hf_names deepseek_v3 = {.block = "mlp.",
                                               .router = "gate",
                                               .correction_bias = "gate.e_score_correction_bias",
                                               .experts = MK_PROJ_NAMES("experts.#."),
                                               .shared_block = "mlp.shared_experts.",
                                               .shared = MK_PROJ_NAMES("")};

static const struct mk_hf_names deepseek_v4 = {.block = "ffn.",
                                               .router = "gate",
                                               .correction_bias = "gate.bias",
                                               .experts = W123("experts.#."),
                                               .shared_block = "ffn.shared_experts.",
                                               .shared = W123(""),
                                               .renamed = &new_deepseek_v4};

static const struct mk_hf_names gpt_oss = {
    .block = "mlp.",
    .router = "router",
    .experts = {NULL, "experts.gate_up_proj", "experts.down_proj", true}};

static const struct mk_hf_names nemotron = {.block = "mixer.",
                                            .router = "gate",
                                            .correction_bias = "gate.e_score_correction_bias",
                                            .experts = MK_PROJ_NAMES("experts.#."),
                                            .shared_block = "mixer.shared_experts.",
                                            .shared = MK_PROJ_NAMES("")};

#define ONE_SIZE .intermediate_key = "intermediate_size"
#define QWEN_SHARED                                                                                \
    .names = &qwen_shared, .shared_intermediate_key = "shared_expert_intermediate_size",           \
    .shared_experts = 1
#define V3_ROUTING                                                                                 \
    .score = MOEKIT_SCORE_SIGMOID, .renormalize = MK_BY_KEY_ELSE_YES,                              \
    .group_rule = MK_GROUPS_BY_KEYS
#define LIKE_V3 .names = &deepseek_v3, .shared_experts = 1, .layers = MK_AFTER_DENSE, V3_ROUTING
#define LIKE_V4                                                                                    \
    .names = &deepseek_v4, .shared_experts = 1, .score = MOEKIT_SCORE_SQRT_SOFTPLUS,               \
    .score_key = true, .scale = 1.5F, .limit = 10

static const struct mk_hf_family families[] = {
    {"mixtral", .names = &mixtral, ONE_SIZE},
    {"minimax_m2", .names = &minimax, ONE_SIZE, .score = MOEKIT_SCORE_SIGMOID},
    {"olmoe", .names = &qwen, ONE_SIZE, .renormalize = MK_BY_KEY_ELSE_NO},
    {"granitemoe", .names = &granite, ONE_SIZE},
    {"granitemoeshared", .names = &granite, ONE_SIZE,
     .shared_intermediate_key = "shared_intermediate_size"},
    {"qwen2_moe", QWEN_SHARED, .layers = MK_SPARSE_STEP, .renormalize = MK_BY_KEY_ELSE_NO},
    {"qwen3_moe", .names = &qwen, .layers = MK_SPARSE_STEP, .renormalize = MK_BY_KEY_ELSE_NO},
    {"qwen3_vl_moe", .names = &qwen, .layers = MK_SPARSE_STEP},
    {"qwen3_next", QWEN_SHARED, .layers = MK_SPARSE_STEP, .renormalize = MK_BY_KEY_ELSE_YES},
    {"qwen3_5_moe", QWEN_SHARED},
    {"qwen4_exp", QWEN_SHARED, .renormalize = MK_BY_KEY_ELSE_YES},
    {"deepseek_v2", .names = &deepseek_v2, .shared_experts = 2, .layers = MK_AFTER_DENSE,
     .renormalize = MK_NEVER, .group_rule = MK_GROUPS_BY_METHOD, .scale = 1},
    {"deepseek_v3", LIKE_V3, .dense_layers = 3, .groups = 8, .groups_used = 4, .scale = 2.5F},
    {"deepseek_v32", LIKE_V3, .dense_layers = 3, .groups = 8, .groups_used = 4, .scale = 2.5F},
    {"kimi_k2", LIKE_V3, .dense_layers = 3, .groups = 8, .groups_used = 4, .scale = 2.5F},
    {"glm4_moe", LIKE_V3, .dense_layers = 1, .groups = 1, .groups_used = 1, .scale = 1},
    {"glm4_moe_lite", LIKE_V3, .dense_layers = 1, .groups = 1, .groups_used = 1, .scale = 1.8F},
    {"glm_moe_dsa", LIKE_V3, .dense_layers = 3, .groups = 1, .groups_used = 1, .scale = 2.5F,
     .colibri = true},
    {"deepseek_v4", LIKE_V4, .hash_layers = 3},
    {"deepseek_v41", LIKE_V4, .renormalize = MK_BY_KEY_UNLESS_TOP_1, .temperature = 1,
     .fp8_block = 32},
    {"gpt_oss", .names = &gpt_oss, ONE_SIZE, .score = MOEKIT_SCORE_WINNERS_SOFTMAX,
     .renormalize = MK_NEVER, .activation = MOEKIT_GPT_OSS_GLU, .limit = 7},
    {"nemotron_h", .names = &nemotron,
     .shared_intermediate_key = "moe_shared_expert_intermediate_size", .shared_experts = 1,
     .layers = MK_BLOCK_TYPES, V3_ROUTING, .groups = 1, .groups_used = 1, .scale = 1,
     .activation = MOEKIT_RELU_SQUARED},
};

const struct mk_hf_family *mk_hf_family_find(const char *model_type) {
    for (int64_t i = 0; i < MK_COUNT(families); i++) {
        size_t length = strlen(families[i].model_type);
        if (strncmp(model_type, families[i].model_type, length) != 0) continue;
        if (!model_type[length] || strcmp(model_type + length, "_text") == 0) return &families[i];
    }
    return NULL;
}
