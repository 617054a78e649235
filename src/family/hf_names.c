#include "family/hf_names.h"

#include "base/numbers.h"
#include "family/hf_layouts.h"

static bool starts_with(const char *name, const char *start) {
    return strncmp(name, start, strlen(start)) == 0;
}

/* Returns the length of a prefix that is "layers." within any wrappers, or 0. Other words do not
 * count, since draft heads and vision towers have numbered layers too. */
static size_t wrapped_prefix(const char *name) {
    static const char *const wrappers[] = {"model.",    "language_model.", "text_model.",
                                           "backbone.", "base_model.",     "module.",
                                           "_orig_mod."};
    const char *rest = name;
    for (int64_t i = 0; i < MK_COUNT(wrappers);) {
        if (!starts_with(rest, wrappers[i++])) continue;
        rest = strchr(rest, '.') + 1;
        i = 0;
    }
    return starts_with(rest, "layers.") ? rest - name + strlen("layers.") : 0;
}

struct mk_name mk_find_layer_prefix(const struct mk_tensors *tensors) {
    static const char *const usual[] = {"model.layers.", "model.language_model.layers.",
                                        "language_model.model.layers.", "backbone.layers.",
                                        "layers."};
    for (int64_t i = 0; i < MK_COUNT(usual); i++)
        for (int64_t t = 0; t < tensors->count; t++)
            if (starts_with(tensors->items[t].name, usual[i])) return mk_name("%s", usual[i]);
    for (int64_t t = 0; t < tensors->count; t++) {
        size_t length = wrapped_prefix(tensors->items[t].name);
        if (length) return mk_name("%.*s", (int)length, tensors->items[t].name);
    }
    return mk_name("%s", usual[0]);
}

static bool has_matrix(const struct mk_scope *scope, const char *block, const char *pattern) {
    struct mk_name stem = mk_ffn_stem(block, pattern, 0);
    return mk_hf_has_matrix(scope, stem.text);
}

/* Tools may save any family's experts in one of these arrangements instead of its own. */
static struct mk_ffn_names find_arrangement(const struct mk_scope *scope,
                                            const struct mk_hf_names *names, bool gated) {
    static const struct mk_ffn_names others[] = {
        {NULL, "experts.gate_up_proj", "experts.down_proj", true},
        MK_PROJ_NAMES("switch_mlp."),
        MK_PROJ_NAMES("experts."),
        MK_PROJ_NAMES("experts.#."),
        MK_PROJ_NAMES("experts.switch_mlp."),
        {NULL, "switch_mlp.fc1", "switch_mlp.fc2", false},
    };
    if (has_matrix(scope, names->block, names->experts.up)) return names->experts;
    for (const struct mk_ffn_names *other = others; other < others + MK_COUNT(others); other++) {
        bool suits = gated ? other->gate || other->fused : !other->fused;
        if (suits && has_matrix(scope, names->block, other->up)) return *other;
    }
    return names->experts;
}

static bool has_router(const struct mk_scope *scope, const char *block,
                       const struct mk_hf_names *own) {
    return has_matrix(scope, block, own->router) || has_matrix(scope, block, own->renamed->router);
}

/* Each name is chosen by itself, since converters take over some of the new ones only. */
static void take_new_names(const struct mk_scope *scope, const struct mk_hf_names *own,
                           struct mk_hf_names *names) {
    const struct mk_hf_names *renamed = own->renamed;
    if (!has_router(scope, own->block, own) && has_router(scope, renamed->block, own)) {
        names->block = renamed->block;
        if (renamed->shared_block) names->shared_block = renamed->shared_block;
    }
    if (has_matrix(scope, names->block, renamed->router)) names->router = renamed->router;
    if (renamed->correction_bias && !mk_peek(scope, names->block, own->correction_bias) &&
        mk_peek(scope, names->block, renamed->correction_bias))
        names->correction_bias = renamed->correction_bias;
    if (renamed->shared.up && has_matrix(scope, names->shared_block, renamed->shared.up))
        names->shared = renamed->shared;
}

struct mk_hf_names mk_find_names(const struct mk_scope *scope, const struct mk_hf_family *family) {
    struct mk_hf_names names = *family->names;
    if (names.renamed) take_new_names(scope, family->names, &names);
    names.experts = find_arrangement(scope, &names, family->activation != MOEKIT_RELU_SQUARED);
    return names;
}
