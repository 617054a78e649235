/* From GGUF keys and tensor names to a description. */
#include "base/numbers.h"
#include "family/optional_parts.h"
#include <stdio.h>

static const struct mk_ffn_names stacked = {"gate_exps", "up_exps", .down = "down_exps"};
static const struct mk_ffn_names merged = {NULL, "gate_up_exps", "down_exps", .fused = true};
static const struct mk_ffn_names one_by_one = {"gate.#", "up.#", .down = "down.#"};
static const struct mk_ffn_names usual_shared = {"gate_shexp", "up_shexp", .down = "down_shexp"};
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
    mk_family_choose(scope, catalog, name);
    if (!catalog->family) return;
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

static moekit_score read_score(struct mk_scope *scope) {
    static const moekit_score by_key[] = {[1] = MOEKIT_SCORE_SOFTMAX,
                                          [2] = MOEKIT_SCORE_SIGMOID,
                                          [3] = MOEKIT_SCORE_WINNERS_SOFTMAX,
                                          [4] = MOEKIT_SCORE_SQRT_SOFTPLUS};
    const struct mk_family *family = scope->catalog->family;
    if (!family->gguf.score_key) return family->score;
    int64_t key =
        mk_key_integer(mk_keys_of(scope), "expert_gating_func", 0, 0, MK_COUNT(by_key) - 1);
    if (key > 0) return by_key[key];
    /* GLM-4.7-Flash has DeepSeek-V2's architecture and lacks the key, but this bias tells it
     * apart. */
    if (family->gguf.guesses && mk_peek(scope, "exp_probs_b", ".bias")) return MOEKIT_SCORE_SIGMOID;
    return family->score;
}

/* A pruned layer has as many experts as its router has rows. */
static void count_remaining_experts(const struct mk_scope *scope, moekit_routing *routing) {
    const struct mk_tensor *router = mk_peek(scope, "ffn_gate_inp", ".weight");
    if (router && router->ndim == 2 && router->shape[0] >= routing->top_k)
        routing->experts = mk_min(routing->experts, router->shape[0]);
}

static void read_routing(struct mk_scope *scope, moekit_routing *routing) {
    const struct mk_gguf_family *family = &scope->catalog->family->gguf;
    struct mk_keys keys = mk_keys_of(scope);
    mk_read_counts(keys, "expert_count", "expert_used_count", 0, routing);
    if (family->pruned) count_remaining_experts(scope, routing);
    routing->score = read_score(scope);
    routing->renormalize =
        mk_read_renormalize(keys, "expert_weights_norm", family->renormalize, routing->top_k);
    routing->scale = mk_key_nonnegative(keys, "expert_weights_scale", 0);
    if (family->ignores_groups) return;
    mk_read_groups(keys, "expert_group_count", 0, "expert_group_used_count", MK_NO_FALLBACK,
                   routing);
    /* A group scores as its best expert, as in DeepSeek-V2's own code. llama.cpp sums the best two
     * for every model. */
    if (family->guesses && routing->groups && routing->score == MOEKIT_SCORE_SOFTMAX)
        routing->group_score = MOEKIT_GROUP_BEST;
}

/* What a limit means depends on the family, so one that the family lacks is refused. */
static float read_limit(struct mk_scope *scope, const char *key, bool known, float fallback) {
    struct mk_keys keys = mk_keys_of(scope);
    float limit = mk_key_nonnegative(keys, key, known ? fallback : 0);
    if (limit > 0 && !known)
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "key '%s%s' is set, but moekit knows no such limit in %s models", keys.prefix,
                  key, scope->catalog->family_name);
    return limit;
}

static void read_activation(struct mk_scope *scope, struct mk_description *description) {
    const struct mk_family *family = scope->catalog->family;
    struct mk_keys keys = mk_keys_of(scope);
    bool for_all = family->limits == MK_LIMIT_FOR_ALL;
    description->limit =
        read_limit(scope, "swiglu_clamp_exp", family->limits != MK_NO_LIMIT, family->gguf.limit);
    description->shared_limit =
        read_limit(scope, "swiglu_clamp_shexp", for_all || family->limits == MK_LIMIT_FOR_EACH,
                   for_all ? description->limit : 0);
    if (family->activation != MOEKIT_SITU) return;
    description->gate_cap = mk_key_positive(keys, "activation.situ_beta", MK_NO_DEFAULT);
    description->up_cap = mk_key_nonnegative(keys, "activation.situ_linear_beta", MK_NO_DEFAULT);
}

static void read_router(struct mk_scope *scope, int64_t hidden,
                        struct mk_description *description) {
    const struct mk_gguf_family *family = &scope->catalog->family->gguf;
    int64_t experts = description->routing.experts;
    description->router = mk_read_matrix(scope, mk_name("ffn_gate_inp"), experts, hidden);
    mk_check_router_bias(scope, "ffn_gate_inp", &description->router);
    const char *suffix = mk_peek(scope, "exp_probs_b", "") ? "" : ".bias"; /* Hy3's has none */
    if (family->hash_layers &&
        scope->layer < mk_key_integer(mk_keys_of(scope), "hash_layer_count", 0, 0, INT32_MAX)) {
        mk_read_token_experts(scope, mk_require(scope, "ffn_gate_tid2eid", ".weight"), description);
        mk_take(scope, "exp_probs_b", suffix);
    } else if (family->correction_bias != MK_ABSENT) {
        const struct mk_tensor *bias =
            (family->correction_bias == MK_REQUIRED ? mk_require : mk_take)(scope, "exp_probs_b",
                                                                            suffix);
        description->correction_bias = mk_read_vector(scope, bias, experts);
    }
}

/* Returns the width that the routed experts work in. */
static int64_t read_optional_parts(struct mk_scope *scope, int64_t hidden,
                                   struct mk_description *description) {
    const struct mk_gguf_family *family = &scope->catalog->family->gguf;
    struct mk_keys keys = mk_keys_of(scope);
    struct mk_optional_parts parts = {"", family->optional, hidden,
                                      .latent_key = family->latent_key};
    const char **norms = parts.names.norms;
    if (norms[MK_SUM_NORM] && !mk_peek(scope, norms[MK_SUM_NORM], "")) norms[MK_SUM_NORM] = NULL;
    for (int place = 0; place < MK_NORM_PLACES; place++)
        if (norms[place])
            parts.epsilon =
                mk_key_nonnegative(keys, "attention.layer_norm_rms_epsilon", MK_NO_DEFAULT);
    parts.output_epsilon = family->output_epsilon_key
                               ? mk_key_nonnegative(keys, family->output_epsilon_key, MK_NO_DEFAULT)
                               : parts.epsilon;
    return mk_read_optional_parts(scope, &parts, description);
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
    struct mk_ffn ffn = {.block = BLOCK, .names = *names, .hidden = hidden, .intermediate_size = 1};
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

static const struct mk_ffn_names *find_arrangement(const struct mk_scope *scope) {
    if (!scope->catalog->family->ungated && mk_peek(scope, "ffn_gate_up_exps", ".weight"))
        return &merged;
    return peek_down(scope, &one_by_one) ? &one_by_one : &stacked;
}

static bool has_shared_expert(struct mk_scope *scope, const struct mk_ffn_names *names) {
    enum mk_presence presence = scope->catalog->family->gguf.shared;
    if (presence != MK_OPTIONAL) return presence == MK_REQUIRED;
    struct mk_keys keys = mk_keys_of(scope);
    struct mk_name up = mk_ffn_stem(BLOCK, names->up, 0);
    if (peek_down(scope, names) || mk_peek(scope, up.text, ".weight")) return true;
    /* Converters write a shared expert's size for some models whose count of them is 0. */
    int64_t count = mk_key_integer(keys, "expert_shared_count", -1, 0, INT32_MAX);
    return count > 0 || (count < 0 && mk_key_integer(keys, "expert_shared_feed_forward_length", 0,
                                                     0, INT32_MAX) > 0);
}

static void read_shared(struct mk_scope *scope, int64_t hidden,
                        struct mk_description *description) {
    const struct mk_family *family = scope->catalog->family;
    const struct mk_ffn_names *names =
        family->gguf.shared_names ? family->gguf.shared_names : &usual_shared;
    if (!has_shared_expert(scope, names)) return;
    struct mk_ffn ffn = find_ffn(scope, names, hidden);
    mk_read_shared_expert(scope, &ffn, description);
    if (family->gguf.shared_router)
        description->shared_router =
            mk_read_matrix(scope, mk_name("ffn_gate_inp_shexp"), 1, hidden);
    mk_blend_with_shared(scope, family->blend, description);
}

static void refuse_untaken(struct mk_scope *scope) {
    /* The norm is named like a part of the block, but is applied before it. */
    mk_pass_over(scope, "ffn_norm.");
    mk_pass_over(scope, "exp_probs_b_vl."); /* for image tokens only */
    const char *outside = scope->catalog->family->gguf.outside;
    for (struct mk_name start; mk_next_word(&outside, &start);) mk_pass_over(scope, start.text);
    mk_refuse_untaken(scope, BLOCK);
    mk_refuse_untaken(scope, "exp_probs_b");
}

static void describe(struct mk_scope *scope, struct mk_description *description) {
    int64_t hidden = mk_key_size(mk_keys_of(scope), "embedding_length", MOEKIT_MAX_DIMENSION);
    read_routing(scope, &description->routing);
    read_activation(scope, description);
    /* This comes first, because Gemma names its router's norm like the router's own factor. */
    int64_t width = read_optional_parts(scope, hidden, description);
    read_router(scope, hidden, description);
    struct mk_ffn ffn = find_ffn(scope, find_arrangement(scope), width);
    mk_read_experts(scope, &ffn, description);
    read_shared(scope, hidden, description);
    refuse_untaken(scope);
}

const struct mk_dialect mk_gguf_dialect = {"gguf", identify, is_moe, describe, read_matrix};
