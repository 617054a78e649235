#include "family/layer_keys.h"

#include "base/numbers.h"
#include <ctype.h>
#include <stdlib.h>

static const char KEY[] = "per_layer_config";

void mk_read_layer_keys(struct mk_scope *scope, struct mk_catalog *catalog) {
    struct mk_keys top = {scope, catalog->checkpoint.keys, .prefix = ""};
    if (top.object != catalog->keys && mk_json_is_set(mk_key(top, KEY)))
        mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                  "key '%s' lies outside text_config, so it is unclear whose layers it means", KEY);
    struct mk_keys layers = mk_key_object(mk_keys_of(scope), KEY);
    if (!layers.object) return;
    json_object_iter entry;
    json_object_object_foreachC(layers.object, entry) {
        char *end;
        int64_t layer = strtoll(entry.key, &end, 10);
        if (!isdigit((unsigned char)entry.key[0]) || *end || layer >= catalog->layer_count)
            mk_refuse(scope, MOEKIT_ERR_FORMAT,
                      "key '%s' has an entry '%.100s', but the layers are 0 to %" PRId64, KEY,
                      entry.key, catalog->layer_count - 1);
        else if (catalog->layer_keys[layer])
            mk_refuse(scope, MOEKIT_ERR_FORMAT, "key '%s' has two entries for layer %" PRId64, KEY,
                      layer);
        else if (entry.val && !json_object_is_type(entry.val, json_type_object))
            mk_refuse(scope, MOEKIT_ERR_FORMAT,
                      "key '%s' has an entry for layer %" PRId64 " that is not an object", KEY,
                      layer);
        else catalog->layer_keys[layer] = entry.val;
    }
}

void mk_check_layer_keys(struct mk_scope *scope) {
    static const char *const read_once[] = {"model_type", "quantization", "quantization_config"};
    struct mk_keys own = {scope, scope->catalog->layer_keys[scope->layer], .prefix = ""};
    for (int64_t i = 0; i < MK_COUNT(read_once); i++)
        if (mk_key(own, read_once[i]))
            mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                      "key '%s' overrides '%s', which must be the same for all layers", KEY,
                      read_once[i]);
    json_object *skipped = mk_key_list(own, "skip");
    for (int64_t i = 0; i < mk_json_length(skipped); i++) {
        const char *part = mk_json_string(json_object_array_get_idx(skipped, i));
        if (!part || (strcmp(part, "attention") != 0 && strcmp(part, "self_attn") != 0))
            mk_refuse(scope, MOEKIT_ERR_UNSUPPORTED,
                      "key '%s' skips '%.100s' in this layer, which may be its MoE block", KEY,
                      part ? part : "");
    }
}
