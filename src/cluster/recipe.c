#include "cluster/recipe.h"

#include "cluster/checksum.h"
#include "store/reader.h"
#include <stdio.h>
#include <stdlib.h>

/* A host may apply a matrix's factor, bias or multiplier itself. */
struct matrix_recipe {
    bool has_factor, has_bias, rescaled;
    float multiplier;
};

static int64_t recipe_bytes(int64_t experts, int64_t gains) {
    return (int64_t)(sizeof(struct mk_recipe) +
                     experts * MK_PROJECTIONS * sizeof(struct matrix_recipe) +
                     gains * sizeof(float));
}

int64_t mk_recipe_bytes(const moekit_layer *layer) {
    const struct mk_norm *norm = &layer->norms[MK_OUTPUT_NORM];
    return recipe_bytes(mk_stored_experts(layer), norm->gain_rows * norm->width);
}

void mk_recipe_write(const moekit_layer *layer, const struct mk_description *description,
                     struct mk_recipe *recipe) {
    const struct mk_norm *norm = &layer->norms[MK_OUTPUT_NORM];
    int64_t experts = mk_stored_experts(layer);
    *recipe = (struct mk_recipe){.index = layer->index,
                                 .experts = experts,
                                 .top_k = mk_min(layer->info.top_k, experts),
                                 .width = layer->kinds[MK_ROUTED].width,
                                 .precision = layer->settings.precision,
                                 .quantize = layer->settings.quantize,
                                 .sends_floats = layer->routed.reads_floats,
                                 .limit_after_activation = description->limit_after_activation,
                                 .weight_on_input = description->weight_on_input,
                                 .activation = description->activation,
                                 .limit = description->limit,
                                 .alpha = description->alpha,
                                 .gate_cap = description->gate_cap,
                                 .up_cap = description->up_cap,
                                 .has_norm = norm->width > 0,
                                 .gain_first = norm->gain_first,
                                 .epsilon = norm->epsilon,
                                 .gain_offset = norm->gain_offset,
                                 .gain_rows = norm->gain_rows};
    snprintf(recipe->isa, sizeof recipe->isa, "%s", layer->settings.isa);
    struct matrix_recipe *matrix = (struct matrix_recipe *)(recipe + 1);
    for (int64_t expert = 0; expert < experts; expert++)
        for (int p = 0; p < MK_PROJECTIONS; p++) {
            const struct mk_source *source = &description->experts[expert].projections[p];
            mk_parts parts = mk_source_parts(source);
            *matrix++ =
                (struct matrix_recipe){mk_has_part(parts, MK_FACTOR), mk_has_part(parts, MK_BIAS),
                                       source->rescaled, source->multiplier};
        }
    if (norm->gain_rows)
        memcpy(matrix, norm->decoded, norm->gain_rows * norm->width * sizeof(float));
}

static void drop_part(struct mk_source *source, enum mk_part part) {
    *mk_matrix_part(&source->matrix, part) = (moekit_strided_view){0};
    source->places[part] = (struct mk_place){0};
}

moekit_status mk_recipe_apply(const struct mk_recipe *recipe, int64_t bytes,
                              struct mk_description *description, moekit_error *error) {
    int64_t experts = recipe->experts;
    int64_t stored = description->routing.experts - description->identity_experts;
    /* A host may keep the fixed experts, which are the last, for itself. */
    if (experts != stored - description->routing.fixed_experts)
        MK_TRY(mk_check_equal("its number of experts", stored, "the leader's", experts, error));
    MK_TRY(mk_check_equal("its experts' width", mk_up_matrix(description, 0)->columns,
                          "the leader's", recipe->width, error));
    MK_TRY(mk_check_range("the rows of a gain", recipe->gain_rows, 0, experts, error));
    MK_TRY(mk_check_equal("a recipe's size", bytes, "what it lists",
                          recipe_bytes(experts, recipe->gain_rows * recipe->width), error));
    MK_TRY(mk_check_range("a share's end", recipe->end, 0, experts, error));
    MK_TRY(mk_check_range("a share's first expert", recipe->first, 0, recipe->end, error));

    struct mk_description share = {.index = description->index,
                                   .shard = mk_shard_between(recipe->first, recipe->end),
                                   .routing = moekit_default_routing(),
                                   .activation = recipe->activation,
                                   .limit_after_activation = recipe->limit_after_activation,
                                   .weight_on_input = recipe->weight_on_input,
                                   .limit = recipe->limit,
                                   .alpha = recipe->alpha,
                                   .gate_cap = recipe->gate_cap,
                                   .up_cap = recipe->up_cap,
                                   .experts = description->experts};
    share.routing.experts = experts;
    share.routing.top_k = recipe->top_k;
    share.experts[experts] = (struct mk_expert_sources){0}; /* where the shared expert would be */
    const struct matrix_recipe *matrix = (const struct matrix_recipe *)(recipe + 1);
    for (int64_t expert = 0; expert < experts; expert++)
        for (int p = 0; p < MK_PROJECTIONS; p++, matrix++) {
            struct mk_source *source = &share.experts[expert].projections[p];
            if (!matrix->has_factor) drop_part(source, MK_FACTOR);
            if (!matrix->has_bias) drop_part(source, MK_BIAS);
            source->rescaled = matrix->rescaled;
            source->multiplier = matrix->multiplier;
        }
    struct mk_norm_source *norm = &share.norms[MK_OUTPUT_NORM];
    *norm = (struct mk_norm_source){recipe->has_norm, recipe->gain_first, recipe->epsilon,
                                    .gain_offset = recipe->gain_offset};
    if (recipe->gain_rows)
        norm->gain.matrix =
            moekit_dense_matrix(MOEKIT_F32, recipe->gain_rows, recipe->width, matrix);
    *description = share;
    return MOEKIT_OK;
}

static moekit_status sample_matrix(const struct mk_source *source, uint64_t *checksum,
                                   moekit_error *error) {
    if (!mk_source_exists(source)) return MOEKIT_OK;
    const moekit_matrix *matrix = &source->matrix;
    float *row = malloc(matrix->columns * sizeof *row);
    if (!row) return mk_fail_memory(error, "a row");
    struct mk_reader reader;
    moekit_status status = mk_reader_open(&reader, source, MOEKIT_QUANTIZE_NONE, error);
    /* The last row is the one after which the reader has nothing to read ahead. */
    if (status == MOEKIT_OK) status = mk_reader_decode(&reader, matrix->rows - 1, row, error);
    if (status == MOEKIT_OK) {
        *checksum = mk_add_to_checksum(*checksum, row, matrix->columns * (int64_t)sizeof *row);
        *checksum = mk_add_to_checksum(*checksum, reader.bias, matrix->rows * (int64_t)sizeof *row);
    }
    mk_reader_close(&reader);
    free(row);
    return status;
}

moekit_status mk_sample_experts(const struct mk_description *description, int64_t first,
                                int64_t end, uint64_t *checksum, moekit_error *error) {
    *checksum = 1;
    for (int p = 0; first < end && p < MK_PROJECTIONS; p++) {
        MK_TRY(sample_matrix(&description->experts[first].projections[p], checksum, error));
        MK_TRY(sample_matrix(&description->experts[end - 1].projections[p], checksum, error));
    }
    return MOEKIT_OK;
}

struct mk_layer_facts mk_layer_facts(const moekit_layer *layer, uint64_t checksum) {
    const struct mk_routed_traits *routed = &layer->routed;
    const moekit_format *formats = layer->info.formats;
    uint32_t forms = routed->reads_floats ? 0 : routed->input_needs.forms;
    return (struct mk_layer_facts){layer->info.intermediate_size,
                                   {formats[0], formats[1], formats[2]},
                                   forms << 1 | routed->weight_after_down,
                                   checksum,
                                   layer->settings.quantize,
                                   layer->packed_file ? layer->packed_file->header.imatrix : 0};
}

moekit_status mk_compare_facts(const struct mk_layer_facts *server,
                               const struct mk_layer_facts *leader, moekit_error *error) {
    MK_TRY(mk_check_equal("its intermediate size", server->intermediate_size, "the leader's",
                          leader->intermediate_size, error));
    for (int p = 0; p < MK_PROJECTIONS; p++)
        if (server->formats[p] != leader->formats[p])
            return mk_fail(
                error, MOEKIT_ERR_ARGUMENT, "its experts are %s, but the leader's are %s",
                moekit_format_name(server->formats[p]), moekit_format_name(leader->formats[p]));
    if (server->quantize != leader->quantize || server->imatrix != leader->imatrix)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "its experts are quantised or calibrated otherwise than the leader's: give "
                       "every rank the same packed file");
    if (server->checksum != leader->checksum || server->forms != leader->forms)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "its experts have other weights than the leader's: give every rank the same "
                       "model");
    return MOEKIT_OK;
}
