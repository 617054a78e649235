#include "family/hf_layers.h"

#include "family/families.h"
#include "family/hf_rules.h"
#include <stdlib.h>

int64_t mk_hf_count_layers(struct mk_scope *scope) {
    const struct mk_hf_family *family = &scope->catalog->family->hf;
    struct mk_keys keys = mk_keys_of(scope);
    struct mk_name key = mk_key_spelling(keys, family->layers_key, "num_hidden_layers");
    if (family->layers != MK_BLOCK_TYPES || mk_key(keys, key.text))
        return mk_key_size(keys, key.text, MK_MAX_LAYERS);
    const char *pattern = mk_key_string(keys, "hybrid_override_pattern");
    json_object *types = mk_key_list(keys, "layers_block_type");
    int64_t count = pattern && !types ? (int64_t)strlen(pattern) : mk_json_length(types);
    if (count >= 1 && count <= MK_MAX_LAYERS) return count;
    mk_refuse(keys.scope, MOEKIT_ERR_LIMIT,
              "key 'layers_block_type' must list from 1 layer to the limit of %d", MK_MAX_LAYERS);
    return 1;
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

/* Says whether a list of layer numbers has this layer's. */
static bool is_listed(struct mk_keys keys, const char *name) {
    json_object *list = mk_key_list(keys, name);
    if (mk_json_length(list) > MK_MAX_LAYERS)
        mk_refuse(keys.scope, MOEKIT_ERR_LIMIT, "key '%s' is longer than the limit of %d", name,
                  MK_MAX_LAYERS);
    for (int64_t i = 0; i < mk_json_length(list); i++)
        if (json_object_get_int64(json_object_array_get_idx(list, i)) == keys.scope->layer)
            return true;
    return false;
}

/* The same for a key that may also be a text such as "3,4,5". */
static bool is_enumerated(struct mk_keys keys, const char *name) {
    const char *text = mk_json_string(mk_key(keys, name));
    if (!text) return is_listed(keys, name);
    if (text[strspn(text, "0123456789, ")]) {
        mk_refuse(keys.scope, MOEKIT_ERR_FORMAT,
                  "key '%s' is \"%.100s\", but must be layer numbers with commas between them",
                  name, text);
        return false;
    }
    for (char *end = NULL; *(text += strspn(text, ", ")); text = end)
        if (strtoll(text, &end, 10) == keys.scope->layer) return true;
    return false;
}

/* Says whether this layer is the last of a run of as many layers as the key says. */
static bool ends_step(struct mk_keys keys, const char *name) {
    return (keys.scope->layer + 1) % mk_key_integer(keys, name, 1, 1, INT32_MAX) == 0;
}

static bool is_on_sparse_step(struct mk_keys keys, const struct mk_hf_family *family) {
    bool dense = mk_key(keys, "mlp_only_layers") ? is_listed(keys, "mlp_only_layers")
                                                 : keys.scope->layer < family->dense_layers;
    return !dense && ends_step(keys, "decoder_sparse_step");
}

static bool is_after_dense(struct mk_keys keys, const struct mk_hf_family *family) {
    const char *type = layer_type(keys, "mlp_layer_types");
    if (type) return strcmp(type, "sparse") == 0;
    if (family->layers == MK_ENUMERATED && mk_key(keys, "moe_layers_enum"))
        return is_enumerated(keys, "moe_layers_enum");
    /* moe_layer_freq is a period, or a flag for each layer, which then replaces the default. */
    bool flags = json_object_is_type(mk_key(keys, "moe_layer_freq"), json_type_array);
    struct mk_name key = mk_key_spelling(keys, family->dense_key, "first_k_dense_replace");
    int64_t first = mk_key_integer(keys, key.text, flags ? 0 : family->dense_layers, 0, INT32_MAX);
    bool chosen =
        flags ? mk_key_flag(mk_keys_by_layer(keys), "moe_layer_freq", false)
              : keys.scope->layer % mk_key_integer(keys, "moe_layer_freq", 1, 1, INT32_MAX) == 0;
    return keys.scope->layer >= first && chosen;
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

static bool is_interleaved(struct mk_keys keys) {
    return mk_key(keys, "moe_layers") ? is_listed(keys, "moe_layers")
                                      : ends_step(keys, "interleave_moe_layer_step");
}

static bool is_in_range(struct mk_keys keys) {
    int64_t layer = keys.scope->layer;
    int64_t first = mk_key_integer(keys, "moe_layer_start_index", 1, 0, INT32_MAX);
    int64_t last = mk_key_integer(keys, "moe_layer_end_index", -1, -1, INT32_MAX);
    return layer >= first && (last < 0 || layer <= last) && ends_step(keys, "moe_layer_interval");
}

static bool is_periodic(struct mk_keys keys) {
    int64_t period = mk_key_integer(keys, "expert_layer_period", 2, 1, INT32_MAX);
    int64_t offset = mk_key_integer(keys, "expert_layer_offset", 1, 0, INT32_MAX);
    return keys.scope->layer % period == offset;
}

/* Some model types have dense members too, which count no experts. */
static bool counts_no_experts(struct mk_keys keys) {
    struct mk_name key = mk_hf_experts_key(keys);
    json_object *count = mk_key(keys, key.text);
    return json_object_is_type(count, json_type_int) && json_object_get_int64(count) == 0;
}

bool mk_hf_is_moe(struct mk_scope *scope) {
    const struct mk_hf_family *family = &scope->catalog->family->hf;
    struct mk_keys keys = mk_keys_of(scope);
    switch (family->layers) {
    case MK_IF_ENABLED: return mk_key_flag(keys, "enable_moe_block", false);
    case MK_SPARSE_STEP: return is_on_sparse_step(keys, family);
    case MK_AFTER_DENSE:
    case MK_ENUMERATED: return is_after_dense(keys, family);
    case MK_BLOCK_TYPES: return is_moe_block(keys);
    case MK_INTERLEAVED: return is_interleaved(keys);
    case MK_RANGE_OF_LAYERS: return is_in_range(keys);
    case MK_PERIODIC: return is_periodic(keys);
    case MK_ALL_LAYERS: break;
    }
    return !counts_no_experts(keys);
}

bool mk_hf_is_hash_layer(struct mk_scope *scope) {
    struct mk_keys keys = mk_keys_of(scope);
    const char *type = layer_type(keys, "mlp_layer_types");
    if (type) return strcmp(type, "hash_moe") == 0;
    return scope->layer < mk_key_integer(keys, "num_hash_layers",
                                         scope->catalog->family->hf.hash_layers, 0, INT32_MAX);
}
