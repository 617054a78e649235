/* From config.json and safetensors names to a description. */
#include "base/numbers.h"
#include "family/hf_layouts.h"
#include "family/hf_names.h"
#include "family/layer_keys.h"

static int64_t count_layers(struct mk_keys keys, const struct mk_hf_family *family) {
    if (family->layers != MK_BLOCK_TYPES || mk_key(keys, "num_hidden_layers"))
        return mk_key_size(keys, "num_hidden_layers", MK_MAX_LAYERS);
    const char *pattern = mk_key_string(keys, "hybrid_override_pattern");
    json_object *types = mk_key_list(keys, "layers_block_type");
    int64_t count = pattern && !types ? (int64_t)strlen(pattern) : mk_json_length(types);
    if (count >= 1 && count <= MK_MAX_LAYERS) return count;
    mk_refuse(keys.scope, MOEKIT_ERR_LIMIT,
              "key 'layers_block_type' must list from 1 layer to the limit of %d", MK_MAX_LAYERS);
    return 1;
}

static void identify(struct mk_scope *scope, struct mk_catalog *catalog) {
    const char *outer_type = mk_key_string(mk_keys_of(scope), "model_type");
    struct mk_keys text = mk_key_object(mk_keys_of(scope), "text_config");
    if (text.object) catalog->keys = text.object;
    const char *type = mk_key_string(mk_keys_of(scope), "model_type");
    if (!type) type = outer_type;
    const struct mk_hf_family *family = type ? mk_hf_family_find(type) : NULL;
    if (!type) mk_refuse(scope, MOEKIT_ERR_FORMAT, "key 'model_type' is missing from config.json");
    if (type && !strcmp(type, MK_MLP_MODEL_TYPE))
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "model_type '%s' is an MLP model, which only these take: 'moekit run', 'moekit "
                  "inspect', moekit_mlp_open() in C and moekit.Mlp.open() in Python",
                  type);
    if (!family) {
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "model_type '%.100s' is not supported: it is a dense model, or an MoE family "
                  "that moekit does not know",
                  type ? type : "");
        return;
    }
    catalog->family = family;
    catalog->family_name = family->model_type;
    struct mk_name prefix = mk_find_layer_prefix(&catalog->checkpoint.tensors);
    memcpy(catalog->layer_prefix, prefix.text, strlen(prefix.text) + 1);
    catalog->layer_count = count_layers(mk_keys_of(scope), family);
    catalog->quantization = mk_read_quantization(scope);
    mk_read_layer_keys(scope, catalog);
}

/* Returns this layer's entry in a list of strings, or NULL if there is no such list. */
static const char *layer_type(struct mk_keys keys, const char *name) {
    json_object *list = mk_key_list(keys, name);
    if (!list) return NULL;
    const char *type = mk_json_string(json_object_array_get_idx(list, keys.scope->layer));
    if (!type)
        mk_refuse(keys.scope, MOEKIT_ERR_FORMAT, "key '%s' has no word for layer %" PRId64, name,
                  keys.scope->layer);
    return type;
}

static bool is_on_sparse_step(struct mk_keys keys) {
    json_object *dense = mk_key_list(keys, "mlp_only_layers");
    if (mk_json_length(dense) > MK_MAX_LAYERS)
        mk_refuse(keys.scope, MOEKIT_ERR_LIMIT,
                  "key 'mlp_only_layers' is longer than the limit of %d", MK_MAX_LAYERS);
    for (int64_t i = 0; i < mk_json_length(dense); i++)
        if (json_object_get_int64(json_object_array_get_idx(dense, i)) == keys.scope->layer)
            return false;
    return (keys.scope->layer + 1) % mk_key_integer(keys, "decoder_sparse_step", 1, 1, INT32_MAX) ==
           0;
}

static bool is_after_dense(struct mk_keys keys, const struct mk_hf_family *family) {
    const char *type = layer_type(keys, "mlp_layer_types");
    if (type) return strcmp(type, "sparse") == 0;
    int64_t first =
        mk_key_integer(keys, "first_k_dense_replace", family->dense_layers, 0, INT32_MAX);
    int64_t period = mk_key_integer(keys, "moe_layer_freq", 1, 1, INT32_MAX);
    return keys.scope->layer >= first && keys.scope->layer % period == 0;
}

static bool is_moe_block(struct mk_keys keys) {
    const char *type = layer_type(keys, "layers_block_type");
    if (type) return strcmp(type, "moe") == 0;
    const char *pattern = mk_key_string(keys, "hybrid_override_pattern");
    size_t layer = keys.scope->layer;
    if (pattern && strnlen(pattern, layer + 1) > layer) return pattern[layer] == 'E';
    mk_refuse(keys.scope, MOEKIT_ERR_FORMAT,
              "neither 'layers_block_type' nor 'hybrid_override_pattern' covers layer %zu", layer);
    return false;
}

static bool is_moe(struct mk_scope *scope) {
    const struct mk_hf_family *family = scope->catalog->family;
    switch (family->layers) {
    case MK_SPARSE_STEP: return is_on_sparse_step(mk_keys_of(scope));
    case MK_AFTER_DENSE: return is_after_dense(mk_keys_of(scope), family);
    case MK_BLOCK_TYPES: return is_moe_block(mk_keys_of(scope));
    case MK_ALL_LAYERS: break;
    }
    return true;
}

/* These are one key to transformers, so a layer may override it under another of its names. */
static const char *experts_key(struct mk_keys keys) {
    static const char *const names[] = {"n_routed_experts", "num_local_experts", "num_experts"};
    for (int64_t i = 0; i < MK_COUNT(names); i++)
        if (mk_json_member(keys.scope->catalog->layer_keys[keys.scope->layer], names[i]))
            return names[i];
    for (int64_t i = 0; i < MK_COUNT(names); i++)
        if (mk_key(keys, names[i])) return names[i];
    return "num_experts";
}

static moekit_score read_score(struct mk_keys keys, const struct mk_hf_family *family) {
    static const char *const names[] = {[MOEKIT_SCORE_SOFTMAX] = "softmax",
                                        [MOEKIT_SCORE_SIGMOID] = "sigmoid",
                                        [MOEKIT_SCORE_SQRT_SOFTPLUS] = "sqrtsoftplus",
                                        [MOEKIT_SCORE_WINNERS_SOFTMAX] = "softmax",
                                        NULL};
    if (family->score_key && mk_key(keys, "scoring_func"))
        return (moekit_score)mk_key_choice(keys, "scoring_func", names);
    mk_key_choice(keys, "scoring_func", MK_CHOICES(names[family->score]));
    return family->score;
}

static bool read_renormalize(struct mk_keys keys, enum mk_renormalize rule, int64_t top_k) {
    if (rule == MK_ALWAYS || rule == MK_NEVER) return rule == MK_ALWAYS;
    /* The models' code tests the value itself, so a null is false and not the default. */
    if (mk_key_is_null(keys, "norm_topk_prob")) return false;
    bool wanted = mk_key_flag(keys, "norm_topk_prob", rule != MK_BY_KEY_ELSE_NO);
    return wanted && (rule != MK_BY_KEY_UNLESS_TOP_1 || top_k > 1);
}

static void read_groups(struct mk_keys keys, const struct mk_hf_family *family,
                        moekit_routing *routing) {
    if (family->group_rule == MK_GROUPS_BY_METHOD) {
        if (mk_key_choice(keys, "topk_method", MK_CHOICES("greedy", "group_limited_greedy")) == 0)
            return;
        routing->group_score = MOEKIT_GROUP_BEST;
        mk_read_groups(keys, "n_group", MK_NO_FALLBACK, "topk_group", MK_NO_FALLBACK, routing);
        return;
    }
    mk_key_choice(keys, "topk_method",
                  MK_CHOICES(family->names->correction_bias ? "noaux_tc" : "greedy"));
    if (family->group_rule == MK_GROUPS_BY_KEYS)
        mk_read_groups(keys, "n_group", family->groups, "topk_group", family->groups_used, routing);
}

static void read_routing(struct mk_keys keys, const struct mk_hf_family *family,
                         moekit_routing *routing) {
    mk_read_counts(keys, experts_key(keys), "num_experts_per_tok", routing);
    routing->score = read_score(keys, family);
    routing->renormalize = read_renormalize(keys, family->renormalize, routing->top_k);
    read_groups(keys, family, routing);
    if (family->scale > 0)
        routing->scale = mk_key_positive(keys, "routed_scaling_factor", family->scale);
    if (family->temperature > 0)
        routing->temperature = mk_key_positive(keys, "gate_temp", family->temperature);
}

static void read_activation(struct mk_keys keys, const struct mk_hf_family *family,
                            struct mk_description *description) {
    description->activation = family->activation;
    if (family->activation == MOEKIT_RELU_SQUARED)
        mk_key_choice(keys, "mlp_hidden_act", MK_CHOICES("relu2"));
    else mk_key_choice(keys, "hidden_act", MK_CHOICES("silu", "swish"));
    if (family->activation == MOEKIT_GPT_OSS_GLU &&
        mk_key_positive(keys, "swiglu_alpha", MK_GPT_OSS_SLOPE) != MK_GPT_OSS_SLOPE)
        mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED, "key 'swiglu_alpha' must be %g",
                  MK_GPT_OSS_SLOPE);
    if (family->limit > 0)
        description->limit = mk_key_nonnegative(keys, "swiglu_limit", family->limit);
}

static bool is_hash_layer(struct mk_keys keys, const struct mk_hf_family *family) {
    const char *type = layer_type(keys, "mlp_layer_types");
    if (type) return strcmp(type, "hash_moe") == 0;
    return keys.scope->layer <
           mk_key_integer(keys, "num_hash_layers", family->hash_layers, 0, INT32_MAX);
}

static void read_router(struct mk_scope *scope, const struct mk_hf_family *family,
                        const struct mk_hf_names *names, int64_t hidden,
                        struct mk_description *description) {
    struct mk_name router = mk_name("%s%s", names->block, names->router);
    int64_t experts = description->routing.experts;
    /* This comes first, because DeepSeek-V4 names its correction bias like the router's own
     * bias. */
    if (is_hash_layer(mk_keys_of(scope), family)) {
        mk_read_token_experts(scope, mk_require(scope, router.text, ".tid2eid"), description);
        if (names->correction_bias) mk_take(scope, names->block, names->correction_bias);
        mk_take(scope, router.text, ".bias");
    } else if (names->correction_bias) {
        description->correction_bias =
            mk_read_vector(scope, mk_require(scope, names->block, names->correction_bias), experts);
    }
    mk_take(scope, router.text, ".bias_vl"); /* for image tokens only */
    description->router = mk_read_matrix(scope, router, experts, hidden);
    if (family->activation == MOEKIT_GPT_OSS_GLU && !description->router.places[MK_BIAS].file)
        mk_require(scope, router.text, ".bias");
}

/* One of the two tensors may be square, but never both, so the shapes always tell. */
static bool is_transposed(const struct mk_scope *scope, const struct mk_ffn *ffn, int64_t experts) {
    const struct mk_tensor *up = mk_peek(scope, ffn->block, ffn->names->up);
    const struct mk_tensor *down = mk_peek(scope, ffn->block, ffn->names->down);
    if (ffn->hidden == 2 * ffn->intermediate_size)
        return mk_has_shape(down, MK_AXES(experts, ffn->intermediate_size, ffn->hidden));
    return mk_has_shape(up, MK_AXES(experts, ffn->hidden, 2 * ffn->intermediate_size));
}

static int64_t read_shared_size(struct mk_keys keys, const struct mk_hf_family *family,
                                int64_t intermediate_size) {
    if (family->shared_intermediate_key)
        return mk_key_integer(keys, family->shared_intermediate_key,
                              family->shared_experts ? MK_NO_FALLBACK : 0, 0, MOEKIT_MAX_DIMENSION);
    if (!family->shared_experts) return 0;
    return intermediate_size * mk_key_integer(keys, "n_shared_experts", family->shared_experts, 0,
                                              MOEKIT_MAX_DIMENSION / intermediate_size);
}

static void read_shared(struct mk_scope *scope, const struct mk_hf_family *family,
                        const struct mk_hf_names *names, const struct mk_ffn *routed,
                        struct mk_description *description) {
    struct mk_ffn ffn = {.block = names->shared_block,
                         .names = &names->shared,
                         .hidden = routed->hidden,
                         .intermediate_size = read_shared_size(mk_keys_of(scope), family,
                                                               routed->intermediate_size)};
    if (ffn.intermediate_size > 0) {
        mk_read_shared_expert(scope, &ffn, description);
        description->shared_limit = description->limit;
        if (names->shared_router)
            description->shared_router = mk_read_matrix(
                scope, mk_name("%s%s", names->block, names->shared_router), 1, ffn.hidden);
    }
    mk_refuse_untaken(scope, names->shared_block);
}

static void describe(struct mk_scope *scope, struct mk_description *description) {
    const struct mk_hf_family *family = scope->catalog->family;
    struct mk_keys keys = mk_keys_of(scope);
    const char *intermediate_key =
        family->intermediate_key ? family->intermediate_key : "moe_intermediate_size";
    struct mk_hf_names names = mk_find_names(scope, family);
    struct mk_ffn ffn = {.block = names.block,
                         .names = &names.experts,
                         .interleaved = family->activation == MOEKIT_GPT_OSS_GLU};
    ffn.hidden = mk_key_size(keys, "hidden_size", MOEKIT_MAX_DIMENSION);
    ffn.intermediate_size = mk_key_size(keys, intermediate_key, MOEKIT_MAX_DIMENSION);
    mk_check_layer_keys(scope);
    /* transformers may know a block by another name than its files do, so all are tried. */
    if (scope->catalog->host_applies_adapter)
        mk_refuse_adapted(scope, MK_CHOICES("mlp.experts.", "block_sparse_moe.experts.",
                                            "block_sparse_moe.input_linear.",
                                            "block_sparse_moe.output_linear.", "ffn.experts.",
                                            "mixer.experts."));
    else
        mk_refuse_adapted(scope,
                          MK_CHOICES("mlp.", "block_sparse_moe.", "shared_mlp.", "ffn.", "mixer."));
    mk_refuse_latent_experts(keys);
    read_routing(keys, family, &description->routing);
    read_activation(keys, family, description);
    read_router(scope, family, &names, ffn.hidden, description);
    ffn.transposed = ffn.names->fused && is_transposed(scope, &ffn, description->routing.experts);
    mk_read_experts(scope, &ffn, description);
    if (names.shared_block) read_shared(scope, family, &names, &ffn, description);
    mk_refuse_untaken(scope, family->names->block);
    if (names.renamed) mk_refuse_untaken(scope, names.renamed->block);
}

const struct mk_dialect mk_hf_dialect = {"safetensors", identify, is_moe, describe,
                                         mk_hf_read_matrix};
