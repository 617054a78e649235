#include "checkpoint/adapter.h"

#include "base/numbers.h"
#include "checkpoint/paths.h"
#include "checkpoint/safetensors.h"
#include <stdio.h>
#include <stdlib.h>

moekit_status mk_adapter_open(struct mk_checkpoint *checkpoint, const char *folder,
                              moekit_error *error) {
    if (!mk_folder_holds(folder, MK_ADAPTER_CONFIG)) return MOEKIT_OK;
    checkpoint->adapter = calloc(1, sizeof *checkpoint->adapter);
    if (!checkpoint->adapter) return mk_fail_memory(error, "an adapter");
    struct mk_path path;
    MK_TRY(mk_path_format(&path, error, "%s" MK_ADAPTER_CONFIG, folder));
    MK_TRY(mk_json_read_config(path.text, &checkpoint->adapter->keys, error));
    if (!mk_folder_holds(folder, MK_ADAPTER_WEIGHTS)) return MOEKIT_OK;
    MK_TRY(mk_path_format(&path, error, "%s" MK_ADAPTER_WEIGHTS, folder));
    return mk_safetensors_add(checkpoint->adapter, path.text, error);
}

static bool is_outside_moe_blocks(const char *target) {
    static const char *const modules[] = {
        "q_proj",   "k_proj",   "v_proj",      "o_proj",    "qkv_proj",
        "q_a_proj", "q_b_proj", "lm_head",     "kv_b_proj", "kv_a_proj_with_mqa",
        "in_proj",  "out_proj", "embed_tokens"};
    if (!target) return false;
    const char *dot = strrchr(target, '.');
    for (int64_t i = 0; i < MK_COUNT(modules); i++)
        if (strcmp(dot ? dot + 1 : target, modules[i]) == 0) return true;
    return false;
}

/* A pickled adapter's tensors cannot be listed, so its config must show that it is harmless.
 * Without a list, the targets are a regular expression or peft's own choice. */
static const char *doubtful_key(const json_object *config) {
    static const char *const keys[] = {"target_modules", "target_parameters", "modules_to_save"};
    for (int64_t i = 0; i < MK_COUNT(keys); i++) {
        json_object *targets = mk_json_member(config, keys[i]);
        if ((i == 0 || targets) && !json_object_is_type(targets, json_type_array)) return keys[i];
        for (int64_t t = 0; t < mk_json_length(targets); t++)
            if (!is_outside_moe_blocks(mk_json_string(json_object_array_get_idx(targets, t))))
                return keys[i];
    }
    return NULL;
}

/* An adapter has the names of the model in memory, whose prefix need not be the checkpoint's. */
static bool lies_in(const char *name, const char *layer, const char *const *modules) {
    const char *at = strstr(name, layer);
    if (!at || strstr(name, "visual.") || strstr(name, "vision_") || strstr(name, "mtp."))
        return false;
    for (; *modules; modules++)
        if (strncmp(at + strlen(layer), *modules, strlen(*modules)) == 0) return true;
    return false;
}

const char *mk_adapter_touches(const struct mk_checkpoint *adapter, int64_t layer,
                               const char *const *modules) {
    if (!adapter) return NULL;
    /* This one renumbers the layers. */
    if (mk_json_is_set(mk_json_member(adapter->keys, "layer_replication")))
        return "layer_replication";
    if (adapter->file_count == 0) return doubtful_key(adapter->keys);
    static const char *const lists[] = {"layers", "transformer.blocks"};
    for (int64_t list = 0; list < MK_COUNT(lists); list++) {
        char stem[48];
        snprintf(stem, sizeof stem, "%s.%" PRId64 ".", lists[list], layer);
        for (int64_t i = 0; i < adapter->tensors.count; i++)
            if (lies_in(adapter->tensors.items[i].name, stem, modules))
                return adapter->tensors.items[i].name;
    }
    return NULL;
}
