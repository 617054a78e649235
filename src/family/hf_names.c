#include "family/hf_names.h"

#include "base/numbers.h"
#include "family/block.h"
#include "family/hf_layouts.h"

static bool starts_with(const char *name, const char *start) {
    return strncmp(name, start, strlen(start)) == 0;
}

/* Returns the length of a prefix that is "layers." or "blocks." within any wrappers, or 0. Other
 * words do not count, since draft heads and vision towers have numbered layers too. */
static size_t wrapped_prefix(const char *name) {
    static const char *const wrappers[] = {
        "model.",      "language_model.", "text_model.", "backbone.",
        "base_model.", "module.",         "_orig_mod.",  "llm.",
        "thinker.",    "decoder.",        "transformer."};
    const char *rest = name;
    for (int64_t i = 0; i < MK_COUNT(wrappers);) {
        if (!starts_with(rest, wrappers[i++])) continue;
        rest = strchr(rest, '.') + 1;
        i = 0;
    }
    bool wrapped = rest > name;
    if (wrapped && starts_with(rest, "blocks.")) return rest - name + strlen("blocks.");
    return starts_with(rest, "layers.") ? rest - name + strlen("layers.") : 0;
}

struct mk_name mk_find_layer_prefix(const struct mk_tensors *tensors) {
    static const char *const usual[] = {"model.layers.",
                                        "model.language_model.layers.",
                                        "language_model.model.layers.",
                                        "backbone.layers.",
                                        "layers.",
                                        "model.decoder.layers."};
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

static bool has_tensor(const struct mk_scope *scope, const char *block, const char *name) {
    struct mk_name whole = mk_in_block(block, name);
    return mk_peek(scope, whole.text, "") != NULL;
}

static bool has_ffn(const struct mk_scope *scope, const char *block,
                    const struct mk_ffn_names *names) {
    bool ungated = scope->catalog->family->ungated;
    if (names->fused) return !ungated && has_matrix(scope, block, names->up);
    return has_matrix(scope, block, names->up) &&
           (ungated || (names->gate && has_matrix(scope, block, names->gate)));
}

/* Replaces the names with the first of the others that the block has, unless it has these. */
static bool find_ffn(const struct mk_scope *scope, const char *block, struct mk_ffn_names *names,
                     const struct mk_ffn_names *others, int64_t count) {
    if (has_ffn(scope, block, names)) return true;
    for (const struct mk_ffn_names *other = others; other < others + count; other++) {
        if (!has_ffn(scope, block, other)) continue;
        *names = *other;
        return true;
    }
    return false;
}

/* Tools may save any family's experts in one of these arrangements instead of its own. */
static void find_experts(const struct mk_scope *scope, struct mk_hf_names *names) {
    static const struct mk_ffn_names others[] = {
        {.up = "experts.gate_up_proj", .down = "experts.down_proj", .fused = true},
        MK_PROJ_NAMES("switch_mlp."),
        MK_PROJ_NAMES("experts."),
        MK_PROJ_NAMES("experts.#."),
        MK_PROJ_NAMES("experts.switch_mlp."),
        MK_PROJ_NAMES("experts.switch_glu."),
        {.up = "switch_mlp.fc1", .down = "switch_mlp.fc2"},
    };
    find_ffn(scope, names->block, &names->experts, others, MK_COUNT(others));
}

static void find_shared_expert(const struct mk_scope *scope, struct mk_hf_names *names) {
    static const struct mk_ffn_names others[] = {
        MK_PROJ_NAMES(""),
        {.up = "gate_up_proj", .down = "down_proj", .fused = true},
        /* transformers 5.27 saves Hy4's gate so. */
        {.gate = "linear_gate", .up = "up_proj", .down = "down_proj"},
    };
    const char *blocks[] = {names->shared_block, "shared_experts."};
    for (int64_t i = 0; i < MK_COUNT(blocks); i++) {
        struct mk_name block = mk_in_block(names->block, blocks[i]);
        if (!find_ffn(scope, block.text, &names->shared, others, MK_COUNT(others))) continue;
        names->shared_block = blocks[i];
        return;
    }
}

static void find_router(const struct mk_scope *scope, struct mk_hf_names *names) {
    const char *blocks[] = {names->block, "mlp."};
    const char *routers[] = {names->router, "gate", "router"};
    for (int64_t b = 0; b < MK_COUNT(blocks); b++)
        for (int64_t r = 0; r < MK_COUNT(routers); r++) {
            if (!has_matrix(scope, blocks[b], routers[r])) continue;
            names->block = blocks[b];
            names->router = routers[r];
            return;
        }
}

static const char *find_correction_bias(const struct mk_scope *scope,
                                        const struct mk_hf_names *names) {
    const char *choices[] = {names->correction_bias, "gate.e_score_correction_bias",
                             "e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"};
    for (int64_t i = 0; i < MK_COUNT(choices); i++)
        if (has_tensor(scope, names->block, choices[i])) return choices[i];
    return names->correction_bias;
}

/* transformers 5 has much the same names in memory for all families. Each name is chosen by itself,
 * since converters take over some of them only. */
struct mk_hf_names mk_find_names(const struct mk_scope *scope) {
    struct mk_hf_names names = *scope->catalog->family->hf.names;
    if (names.renamed && has_matrix(scope, names.renamed->block, names.renamed->router))
        names = *names.renamed;
    find_router(scope, &names);
    if (names.correction_bias) names.correction_bias = find_correction_bias(scope, &names);
    find_experts(scope, &names);
    if (names.shared_block) find_shared_expert(scope, &names);
    /* A norm that is published beside the block lies within it in memory. */
    const char **final_norm = &names.optional.norms[MK_FINAL_NORM];
    if (*final_norm && !has_tensor(scope, names.block, *final_norm) &&
        starts_with(*final_norm, "../") && has_tensor(scope, names.block, *final_norm + 3))
        *final_norm += 3;
    return names;
}
