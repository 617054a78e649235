#include "family/catalog.h"

#include "family/families.h"
#include <stdlib.h>

/* Returns -1 for a tensor that belongs to no layer. */
static int64_t layer_of(const struct mk_catalog *catalog, const char *name) {
    size_t length = strlen(catalog->layer_prefix);
    if (strncmp(name, catalog->layer_prefix, length) != 0) return -1;
    char *end;
    int64_t layer = strtoll(name + length, &end, 10);
    return end > name + length && *end == '.' && layer < catalog->layer_count ? layer : -1;
}

static moekit_status chain_layers(struct mk_catalog *catalog, moekit_error *error) {
    const struct mk_tensors *tensors = &catalog->checkpoint.tensors;
    catalog->next_in_layer = calloc(tensors->count + 1, sizeof *catalog->next_in_layer);
    if (!catalog->next_in_layer) return mk_fail_memory(error, "the tensor table");
    for (int64_t i = tensors->count - 1; i >= 0; i--) {
        int64_t layer = layer_of(catalog, tensors->items[i].name);
        if (layer < 0) continue;
        catalog->next_in_layer[i] = catalog->first_in_layer[layer];
        catalog->first_in_layer[layer] = (int32_t)(i + 1);
    }
    return MOEKIT_OK;
}

static moekit_status survey(struct mk_catalog *catalog, moekit_error *error) {
    struct mk_scope scope = {.catalog = catalog, .error = error};
    catalog->dialect = catalog->checkpoint.container == MK_GGUF ? &mk_gguf_dialect : &mk_hf_dialect;
    catalog->keys = catalog->checkpoint.keys;
    catalog->dialect->identify(&scope, catalog);
    bool any_moe = false;
    for (; scope.layer < catalog->layer_count && mk_scope_ok(&scope); scope.layer++) {
        catalog->is_moe[scope.layer] = catalog->dialect->is_moe(&scope);
        any_moe |= catalog->is_moe[scope.layer];
    }
    if (!any_moe)
        mk_refuse(&scope, MOEKIT_ERR_UNSUPPORTED,
                  "not an MoE model: all of its layers are dense, with no experts");
    MK_TRY(scope.status);
    return chain_layers(catalog, error);
}

moekit_status mk_catalog_open(struct mk_catalog *catalog, const char *path, moekit_error *error) {
    MK_TRY(mk_checkpoint_open(&catalog->checkpoint, path, error));
    moekit_status status = survey(catalog, error);
    if (status != MOEKIT_OK) mk_add_context(error, "%s", path);
    return status;
}

moekit_status mk_catalog_describe(const struct mk_catalog *catalog, int64_t layer,
                                  struct mk_description *description, moekit_error *error) {
    struct mk_scope scope;
    const struct mk_family *family = catalog->family;
    *description = (struct mk_description){
        .routing = {.size = sizeof description->routing,
                    .score = family->score,
                    .bias_on_logits = family->bias_on_logits},
        .activation = family->activation,
        .limit_after_activation = family->limit_after_activation,
        .weight_on_input = family->weight_on_input,
    };
    MK_TRY(mk_scope_open(&scope, catalog, layer, error));
    catalog->dialect->describe(&scope, description);
    moekit_status status = mk_scope_close(&scope);
    if (status != MOEKIT_OK) {
        free(description->experts);
        description->experts = NULL;
    } else if (!mk_source_exists(
                   &description->experts[description->routing.experts].projections[MOEKIT_UP])) {
        description->shared_limit = 0;
    }
    return status;
}

void mk_catalog_close(struct mk_catalog *catalog) {
    free(catalog->next_in_layer);
    mk_checkpoint_close(&catalog->checkpoint);
}
