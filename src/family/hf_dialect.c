/* From config.json and safetensors names to a description. */
#include "base/numbers.h"
#include "family/hf_layers.h"
#include "family/hf_layouts.h"
#include "family/hf_names.h"
#include "family/hf_rules.h"
#include "family/layer_keys.h"
#include "family/optional_parts.h"

/* Moves the catalog's keys to the language model of a multimodal config, and returns its type. A
 * wrapper that has a row of its own decides, since it may extend the model whose type it states. */
static const char *find_language_model(struct mk_scope *scope, struct mk_catalog *catalog) {
    static const char *const inner_configs[] = {"thinker_config", "text_config", "llm_config"};
    const char *type = mk_key_string(mk_keys_of(scope), "model_type");
    for (int64_t i = 0; i < MK_COUNT(inner_configs); i++) {
        struct mk_keys inner = mk_key_object(mk_keys_of(scope), inner_configs[i]);
        if (!inner.object) continue;
        catalog->keys = inner.object;
        const char *inner_type = mk_key_string(inner, "model_type");
        if (inner_type && !(type && mk_family_find(MK_SAFETENSORS, type) &&
                            mk_family_find(MK_SAFETENSORS, inner_type)))
            type = inner_type;
    }
    return type;
}

static void identify(struct mk_scope *scope, struct mk_catalog *catalog) {
    const char *type = find_language_model(scope, catalog);
    if (!type) {
        mk_refuse(scope, MOEKIT_ERR_FORMAT, "key 'model_type' is missing from config.json");
        return;
    }
    if (!strcmp(type, MK_MLP_MODEL_TYPE))
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "model_type '%s' is an MLP model, which only these take: 'moekit run', 'moekit "
                  "inspect', moekit_mlp_open() in C and moekit.Mlp.open() in Python",
                  type);
    mk_family_choose(scope, catalog, type);
    if (!catalog->family) return;
    struct mk_name prefix = mk_find_layer_prefix(&catalog->checkpoint.tensors);
    memcpy(catalog->layer_prefix, prefix.text, strlen(prefix.text) + 1);
    catalog->layer_count = mk_hf_count_layers(scope);
    catalog->quantization = mk_read_quantization(scope);
    mk_read_layer_keys(scope, catalog);
}

/* A layer that is being described. */
struct layer {
    struct mk_scope *scope;
    const struct mk_hf_family *family;
    struct mk_keys keys; /* those of the experts */
    struct mk_hf_names names;
    int64_t hidden, intermediate_size;
    struct mk_description *description;
};

static const struct mk_tensor *require(const struct layer *layer, const char *name) {
    struct mk_name whole = mk_in_block(layer->names.block, name);
    return mk_require(layer->scope, whole.text, "");
}

static int64_t read_size(struct mk_keys keys, const char *names, const char *usual) {
    struct mk_name key = mk_key_spelling(keys, names, usual);
    return mk_key_size(keys, key.text, MOEKIT_MAX_DIMENSION);
}

/* transformers may know a block by another name than its files do, so all are tried. */
static void refuse_adapted(const struct layer *layer) {
    struct mk_scope *scope = layer->scope;
    if (scope->catalog->host_applies_adapter) return;
    mk_refuse_adapted(scope,
                      MK_CHOICES("block_sparse_moe.", "shared_mlp.", "ffn.", "mixer.",
                                 "feed_forward.", "moe.", "share_expert.", "router.", "gate.",
                                 "experts.", "shared_experts.", "pre_feedforward_layernorm_2."));
    if (!layer->names.dense_mlp_beside) mk_refuse_adapted(scope, MK_CHOICES("mlp."));
}

/* Multiplies the routed scale by a number that the checkpoint stores. */
static void read_weights_scale(const struct layer *layer) {
    const struct mk_tensor *tensor = require(layer, layer->names.weights_scale);
    if (!mk_check_shape(layer->scope, tensor, MK_AXES(1))) return;
    float *scale = &layer->description->routing.scale;
    *scale *= mk_read_number(layer->scope, tensor, 0);
    if (!isnormal(*scale))
        mk_refuse(layer->scope, MOEKIT_ERR_FORMAT, "tensor '%s' makes the routed scale %g",
                  tensor->name, *scale);
}

static void read_router(const struct layer *layer) {
    struct mk_scope *scope = layer->scope;
    const struct mk_hf_names *names = &layer->names;
    struct mk_description *description = layer->description;
    const moekit_routing *routing = &description->routing;
    struct mk_name router = mk_in_block(names->block, names->router);
    /* This comes first, because DeepSeek-V4 names its correction bias like the router's own
     * bias. */
    if (mk_hf_is_hash_layer(scope)) {
        mk_read_token_experts(scope, mk_require(scope, router.text, ".tid2eid"), description);
        if (names->correction_bias) mk_take(scope, names->block, names->correction_bias);
        mk_take(scope, router.text, ".bias");
    } else if (names->correction_bias && mk_hf_uses_correction_bias(layer->keys)) {
        description->correction_bias = mk_read_vector(scope, require(layer, names->correction_bias),
                                                      routing->experts - routing->fixed_experts);
    } else if (names->correction_bias) {
        struct mk_name unused = mk_in_block(names->block, names->correction_bias);
        mk_refuse_untaken(scope, unused.text);
    }
    mk_take(scope, router.text, ".bias_vl"); /* for image tokens only */
    struct mk_stack stack = mk_stack_start(router, 0, routing->experts, layer->hidden);
    stack.transposed = names->router_transposed;
    mk_hf_read_matrix(scope, &stack);
    description->router = stack.first;
    mk_check_router_bias(scope, router.text, &description->router);
    if (names->weights_scale) read_weights_scale(layer);
}

/* Returns the width that the routed experts work in. */
static int64_t read_optional_parts(const struct layer *layer) {
    const struct mk_hf_family *family = layer->family;
    struct mk_optional_parts parts = {layer->names.block, layer->names.optional, layer->hidden,
                                      family->latent_key, .gain_offset = family->gain_offset};
    if (family->epsilon > 0)
        parts.epsilon = mk_key_nonnegative(layer->keys, "rms_norm_eps", family->epsilon);
    parts.output_epsilon =
        family->output_epsilon > 0
            ? mk_key_nonnegative(layer->keys, "post_norm_eps", family->output_epsilon)
            : parts.epsilon;
    if (!mk_key_flag(layer->keys, "latent_moe_use_norm", false))
        parts.names.norms[MK_SUM_NORM] = NULL;
    return mk_read_optional_parts(layer->scope, &parts, layer->description);
}

static const struct mk_tensor *peek_floats(const struct mk_scope *scope, const char *block,
                                           const char *name) {
    struct mk_name stem = mk_in_block(block, name);
    const struct mk_tensor *bare = mk_peek(scope, stem.text, "");
    return bare ? bare : mk_peek(scope, stem.text, ".weight");
}

/* One of a fused pair of tensors may be square, but never both, so the shapes always tell. */
static bool is_transposed(const struct mk_scope *scope, const struct mk_ffn *ffn, int64_t experts) {
    const struct mk_tensor *up = peek_floats(scope, ffn->block, ffn->names.up);
    const struct mk_tensor *down = peek_floats(scope, ffn->block, ffn->names.down);
    /* Packed codes are narrower than their matrix, so their shape could mislead. */
    if (!up || !mk_has_type(up, MK_FLOAT_TYPES " or F8_E4M3")) return false;
    if (ffn->hidden == 2 * ffn->intermediate_size)
        return mk_has_shape(down, MK_AXES(experts, ffn->intermediate_size, ffn->hidden));
    return mk_has_shape(up, MK_AXES(experts, ffn->hidden, 2 * ffn->intermediate_size));
}

static void read_routed(const struct layer *layer, int64_t width) {
    struct mk_description *description = layer->description;
    struct mk_ffn ffn = {layer->names.block, layer->names.experts, width, layer->intermediate_size};
    int64_t count = description->routing.experts - description->routing.fixed_experts -
                    description->identity_experts;
    if (ffn.names.fused)
        ffn.names.up_transposed = ffn.names.down_transposed =
            is_transposed(layer->scope, &ffn, count);
    mk_read_experts(layer->scope, &ffn, description);
}

static int64_t read_shared_size(const struct layer *layer) {
    const struct mk_hf_family *family = layer->family;
    int64_t size = layer->intermediate_size;
    if (family->shared_size_key) {
        struct mk_name key = mk_key_spelling(layer->keys, family->shared_size_key, NULL);
        size = mk_key_integer(layer->keys, key.text, family->shared_experts ? MK_NO_FALLBACK : 0, 0,
                              MOEKIT_MAX_DIMENSION);
        if (!family->shared_size_is_each || size == 0) return size;
    }
    return size * mk_hf_count_shared(layer->keys, MOEKIT_MAX_DIMENSION / size);
}

static void read_shared(const struct layer *layer) {
    struct mk_scope *scope = layer->scope;
    const struct mk_hf_names *names = &layer->names;
    struct mk_description *description = layer->description;
    struct mk_name block = mk_in_block(names->block, names->shared_block);
    struct mk_ffn ffn = {block.text, names->shared, layer->hidden, layer->intermediate_size};
    if (description->routing.fixed_experts) {
        mk_read_fixed_experts(scope, &ffn, description);
        return;
    }
    ffn.intermediate_size = read_shared_size(layer);
    if (ffn.intermediate_size == 0) return;
    mk_read_shared_expert(scope, &ffn, description);
    if (names->shared_router)
        description->shared_router =
            mk_read_matrix(scope, mk_in_block(names->block, names->shared_router), 1, ffn.hidden);
}

static void fold_into_down_matrices(const struct layer *layer) {
    struct mk_scope *scope = layer->scope;
    const struct mk_hf_names *names = &layer->names;
    enum mk_shared_blend blend = scope->catalog->family->blend;
    if (blend == MK_AVERAGE && mk_key_choice(layer->keys, "shared_expert_combination_strategy",
                                             MK_CHOICES("average", "sum")) == 1)
        blend = MK_SUM;
    mk_blend_with_shared(scope, blend, layer->description);
    if (names->expert_scales)
        mk_scale_experts(scope, require(layer, names->expert_scales), layer->description);
    if (names->output_bias)
        mk_add_output_bias(scope, require(layer, names->output_bias), layer->description);
}

/* Parts may lie beside the block, and some families have no block. */
static void refuse_untaken(struct mk_scope *scope, const struct mk_hf_names *names) {
    if (*names->block) mk_refuse_untaken(scope, names->block);
    if (!names->dense_mlp_beside) mk_refuse_untaken(scope, "mlp.");
    const char *parts[] = {"experts.", "switch_mlp.",       "gate.",
                           "router.",  names->shared_block, names->correction_bias};
    for (int64_t i = 0; i < MK_COUNT(parts); i++) {
        if (!parts[i]) continue;
        struct mk_name start = mk_in_block(names->block, parts[i]);
        mk_refuse_untaken(scope, start.text);
    }
}

static void describe(struct mk_scope *scope, struct mk_description *description) {
    const struct mk_hf_family *family = &scope->catalog->family->hf;
    struct layer layer = {scope, family, mk_keys_of(scope), mk_find_names(scope),
                          .description = description};
    layer.hidden = read_size(layer.keys, family->hidden_key, "hidden_size");
    if (family->experts_config) layer.keys = mk_key_object(layer.keys, family->experts_config);
    layer.intermediate_size =
        read_size(layer.keys, family->intermediate_key, "moe_intermediate_size");
    mk_check_layer_keys(scope);
    refuse_adapted(&layer);
    mk_hf_read_routing(layer.keys, description);
    mk_hf_read_activation(layer.keys, description);
    read_router(&layer);
    read_routed(&layer, read_optional_parts(&layer));
    if (layer.names.shared_block) read_shared(&layer);
    fold_into_down_matrices(&layer);
    refuse_untaken(scope, family->names);
}

const struct mk_dialect mk_hf_dialect = {"safetensors", identify, mk_hf_is_moe, describe,
                                         mk_hf_read_matrix};
