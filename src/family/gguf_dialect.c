/* From GGUF keys and tensor names to a description. */
#include "base/numbers.h"
#include "family/block.h"
#include <stdio.h>

enum presence { ABSENT, OPTIONAL, REQUIRED };
enum renormalize { BY_KEY, YES, NO };

/* The facts that follow from an architecture's name alone. */
static const struct architecture {
    const char *name;
    moekit_score score;
    bool score_key; /* expert_gating_func overrides `score` */
    enum renormalize renormalize;
    enum presence correction_bias, shared;
    bool shared_router;
    moekit_activation activation;
    float limit;
} architectures[] = {
    {"llama", .renormalize = YES},
    {"granitemoe", .renormalize = YES, .shared = OPTIONAL},
    {"olmoe", .renormalize = NO},
    {"qwen2moe", .renormalize = NO, .shared = REQUIRED, .shared_router = true},
    {"qwen3moe", .renormalize = YES},
    {"qwen3vlmoe", .renormalize = YES},
    {"qwen3next", .renormalize = YES, .shared = REQUIRED, .shared_router = true},
    {"qwen35moe", .renormalize = YES, .shared = REQUIRED, .shared_router = true},
    {"qwen4exp", .renormalize = YES, .shared = REQUIRED, .shared_router = true},
    {"deepseek2", .score_key = true, .correction_bias = OPTIONAL, .shared = OPTIONAL},
    {"glm4moe", .score = MOEKIT_SCORE_SIGMOID, .score_key = true, .correction_bias = REQUIRED,
     .shared = OPTIONAL},
    {"glm-dsa", .score = MOEKIT_SCORE_SIGMOID, .score_key = true, .correction_bias = REQUIRED,
     .shared = OPTIONAL},
    {"minimax-m2", .score = MOEKIT_SCORE_SIGMOID, .score_key = true, .renormalize = YES,
     .correction_bias = REQUIRED},
    {"nemotron_h_moe", .score = MOEKIT_SCORE_SIGMOID, .correction_bias = REQUIRED,
     .shared = OPTIONAL, .activation = MOEKIT_RELU_SQUARED},
    {"gpt-oss", .score = MOEKIT_SCORE_WINNERS_SOFTMAX, .renormalize = NO,
     .activation = MOEKIT_GPT_OSS_GLU, .limit = 7},
    {"deepseek4", .score = MOEKIT_SCORE_SQRT_SOFTPLUS, .score_key = true,
     .correction_bias = REQUIRED, .shared = OPTIONAL},
};

static const struct mk_ffn_names stacked = {"gate_exps", "up_exps", "down_exps", false};
static const struct mk_ffn_names merged = {NULL, "gate_up_exps", "down_exps", true};
static const struct mk_ffn_names one_by_one = {"gate.#", "up.#", "down.#", false};
static const struct mk_ffn_names shared = {"gate_shexp", "up_shexp", "down_shexp", false};
static const char BLOCK[] = "ffn_";

/* Such files keep their architecture's name and tensors, so only their keys tell. */
static void refuse_other_meanings(struct mk_scope *scope) {
    static const char ROTATION[] = "prism.hadamard.";
    const char *type = mk_json_string(mk_json_member(scope->catalog->keys, "general.type"));
    if (type && strcmp(type, "adapter") == 0)
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "key 'general.type' says that this is an adapter: merge it into its model");
    json_object_iter entry;
    json_object_object_foreachC(scope->catalog->keys, entry) {
        if (strncmp(entry.key, ROTATION, strlen(ROTATION)) == 0)
            mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                      "key '%s' is set: rotated weights are not supported", entry.key);
    }
}

static void identify(struct mk_scope *scope, struct mk_catalog *catalog) {
    refuse_other_meanings(scope);
    const char *name = mk_key_string(mk_keys_of(scope), "general.architecture");
    if (!name) {
        mk_refuse(scope, MOEKIT_ERR_FORMAT, "key 'general.architecture' is missing");
        return;
    }
    for (int64_t i = 0; i < MK_COUNT(architectures); i++)
        if (strcmp(name, architectures[i].name) == 0) catalog->family = &architectures[i];
    if (!catalog->family) {
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "architecture '%s' is not supported: it is a dense model, or an MoE family that "
                  "moekit does not know",
                  name);
        return;
    }
    catalog->family_name = name;
    snprintf(catalog->layer_prefix, sizeof catalog->layer_prefix, "blk.");
    snprintf(catalog->key_prefix, sizeof catalog->key_prefix, "%s.", name);
    struct mk_keys keys = mk_keys_of(scope);
    int64_t blocks = mk_key_size(keys, "block_count", MK_MAX_LAYERS);
    catalog->layer_count = blocks - mk_key_integer(keys, "nextn_predict_layers", 0, 0, blocks - 1);
}

/* A layer with experts and no router is an MoE layer with a missing tensor, not a dense layer. */
static bool is_moe(struct mk_scope *scope) {
    return mk_peek(scope, "ffn_gate_inp", ".weight") || mk_peek(scope, "ffn_down_exps", ".weight");
}

/* The format needs scales, but GGUF has only the optional factor that any type may have. */
static void set_unit_scale(moekit_matrix *matrix) {
    static const float one = 1;
    matrix->scales = (moekit_strided_view){.data = &one, .format = MOEKIT_F32};
    matrix->group_rows = matrix->rows;
}

static void read_matrix(struct mk_scope *scope, struct mk_stack *stack) {
    const char *stem = stack->stem.text;
    const moekit_matrix *matrix = &stack->first.matrix;
    const struct mk_tensor *weights = mk_require(scope, stem, ".weight");
    if (!weights) return;
    if (weights->format == MK_NO_FORMAT || mk_has_type(weights, "I32 or I64"))
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "tensor '%s' has type %s, which is not supported for weights", weights->name,
                  weights->type);
    mk_attach(scope, stack, MK_WEIGHTS, weights, (moekit_format)weights->format, matrix->rows,
              matrix->columns);
    if (weights->format == MOEKIT_FP8_E4M3) set_unit_scale(&stack->first.matrix);
    mk_attach_floats(scope, stack, MK_FACTOR, mk_take(scope, stem, ".scale"), 1);
    mk_attach_floats(scope, stack, MK_BIAS, mk_take(scope, stem, ".bias"), matrix->rows);
    mk_take(scope, stem, ".input_scale"); /* only for engines with 4-bit activations */
}

static moekit_score read_score(struct mk_scope *scope, const struct architecture *architecture) {
    static const moekit_score by_key[] = {[1] = MOEKIT_SCORE_SOFTMAX,
                                          [2] = MOEKIT_SCORE_SIGMOID,
                                          [3] = MOEKIT_SCORE_WINNERS_SOFTMAX,
                                          [4] = MOEKIT_SCORE_SQRT_SOFTPLUS};
    if (!architecture->score_key) return architecture->score;
    int64_t key =
        mk_key_integer(mk_keys_of(scope), "expert_gating_func", 0, 0, MK_COUNT(by_key) - 1);
    if (key > 0) return by_key[key];
    /* GLM-4.7-Flash has DeepSeek-V2's architecture and lacks the key, but this bias tells it
     * apart. */
    if (architecture->correction_bias == OPTIONAL && mk_peek(scope, "exp_probs_b", ".bias"))
        return MOEKIT_SCORE_SIGMOID;
    return architecture->score;
}

static void read_routing(struct mk_scope *scope, const struct architecture *architecture,
                         moekit_routing *routing) {
    struct mk_keys keys = mk_keys_of(scope);
    mk_read_counts(keys, "expert_count", "expert_used_count", routing);
    routing->score = read_score(scope, architecture);
    routing->renormalize = architecture->renormalize == BY_KEY
                               ? mk_key_flag(keys, "expert_weights_norm", false)
                               : architecture->renormalize == YES;
    routing->scale = mk_key_nonnegative(keys, "expert_weights_scale", 0);
    mk_read_groups(keys, "expert_group_count", 0, "expert_group_used_count", MK_NO_FALLBACK,
                   routing);
    /* A group scores as its best expert, as in DeepSeek-V2's own code. llama.cpp sums the best two
     * for every model. */
    if (routing->groups && routing->score == MOEKIT_SCORE_SOFTMAX)
        routing->group_score = MOEKIT_GROUP_BEST;
}

static void read_router(struct mk_scope *scope, const struct architecture *architecture,
                        int64_t hidden, struct mk_description *description) {
    int64_t experts = description->routing.experts;
    description->router = mk_read_matrix(scope, mk_name("ffn_gate_inp"), experts, hidden);
    if (architecture->activation == MOEKIT_GPT_OSS_GLU && !description->router.places[MK_BIAS].file)
        mk_require(scope, "ffn_gate_inp", ".bias");
    if (scope->layer < mk_key_integer(mk_keys_of(scope), "hash_layer_count", 0, 0, INT32_MAX)) {
        mk_read_token_experts(scope, mk_require(scope, "ffn_gate_tid2eid", ".weight"), description);
        mk_take(scope, "exp_probs_b", ".bias");
    } else if (architecture->correction_bias != ABSENT) {
        const struct mk_tensor *bias = architecture->correction_bias == REQUIRED
                                           ? mk_require(scope, "exp_probs_b", ".bias")
                                           : mk_take(scope, "exp_probs_b", ".bias");
        description->correction_bias = mk_read_vector(scope, bias, experts);
    }
}

static const struct mk_tensor *peek_down(const struct mk_scope *scope,
                                         const struct mk_ffn_names *names) {
    struct mk_name stem = mk_ffn_stem(BLOCK, names->down, 0);
    return mk_peek(scope, stem.text, ".weight");
}

/* The intermediate size comes from the tensors, since architectures keep it under different
 * keys. */
static struct mk_ffn find_ffn(struct mk_scope *scope, const struct mk_ffn_names *names,
                              int64_t hidden) {
    struct mk_ffn ffn = {.block = BLOCK, .names = names, .hidden = hidden, .intermediate_size = 1};
    const struct mk_tensor *down = peek_down(scope, names);
    if (!down) {
        struct mk_name stem = mk_ffn_stem(BLOCK, names->down, 0);
        mk_require(scope, stem.text, ".weight");
        return ffn;
    }
    int64_t intermediate_size = down->ndim ? down->shape[down->ndim - 1] : 1;
    if (intermediate_size >= 1 && intermediate_size <= MOEKIT_MAX_DIMENSION)
        ffn.intermediate_size = intermediate_size;
    else
        mk_refuse(scope, MOEKIT_ERR_LIMIT,
                  "tensor '%s' has rows of %" PRId64 " weights: none, or past the limit of %d",
                  down->name, intermediate_size, MOEKIT_MAX_DIMENSION);
    return ffn;
}

static const struct mk_ffn_names *find_arrangement(const struct mk_scope *scope,
                                                   const struct architecture *architecture) {
    bool gated = architecture->activation != MOEKIT_RELU_SQUARED;
    if (gated && mk_peek(scope, "ffn_gate_up_exps", ".weight")) return &merged;
    return peek_down(scope, &one_by_one) ? &one_by_one : &stacked;
}

static bool has_shared_expert(struct mk_scope *scope, const struct architecture *architecture) {
    if (architecture->shared != OPTIONAL) return architecture->shared == REQUIRED;
    struct mk_keys keys = mk_keys_of(scope);
    return peek_down(scope, &shared) || mk_peek(scope, "ffn_up_shexp", ".weight") ||
           mk_key_integer(keys, "expert_shared_count", 0, 0, INT32_MAX) > 0 ||
           mk_key_integer(keys, "expert_shared_feed_forward_length", 0, 0, INT32_MAX) > 0;
}

static void read_shared(struct mk_scope *scope, const struct architecture *architecture,
                        int64_t hidden, struct mk_description *description) {
    struct mk_ffn ffn = find_ffn(scope, &shared, hidden);
    mk_read_shared_expert(scope, &ffn, description);
    description->shared_limit =
        mk_key_nonnegative(mk_keys_of(scope), "swiglu_clamp_shexp", description->limit);
    if (architecture->shared_router)
        description->shared_router =
            mk_read_matrix(scope, mk_name("ffn_gate_inp_shexp"), 1, hidden);
}

static void describe(struct mk_scope *scope, struct mk_description *description) {
    const struct architecture *architecture = scope->catalog->family;
    struct mk_keys keys = mk_keys_of(scope);
    int64_t hidden = mk_key_size(keys, "embedding_length", MOEKIT_MAX_DIMENSION);
    mk_refuse_latent_experts(keys);
    read_routing(scope, architecture, &description->routing);
    description->activation = architecture->activation;
    description->limit = mk_key_nonnegative(keys, "swiglu_clamp_exp", architecture->limit);
    read_router(scope, architecture, hidden, description);
    struct mk_ffn ffn = find_ffn(scope, find_arrangement(scope, architecture), hidden);
    mk_read_experts(scope, &ffn, description);
    if (has_shared_expert(scope, architecture))
        read_shared(scope, architecture, hidden, description);
    /* The norm is named like a part of the block, but is applied before it, so it is ignored. */
    mk_take(scope, "ffn_norm", ".weight");
    mk_take(scope, "ffn_norm", ".bias");
    mk_refuse_untaken(scope, BLOCK);
    mk_refuse_untaken(scope, "exp_probs_b.");
}

const struct mk_dialect mk_gguf_dialect = {"gguf", identify, is_moe, describe, read_matrix};
