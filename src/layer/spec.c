/* Turns a moekit_layer_spec, which points into the caller's memory, into a description. */
#include "base/sized.h"
#include "layer/description.h"
#include "layer/mappings.h"
#include "layer/routing_spec.h"
#include <stdlib.h>

/* The array's stride is the struct size that the caller was compiled with. */
static moekit_status copy_matrix(struct mk_source *source, const moekit_matrix *array,
                                 int64_t index, const char *name, moekit_error *error) {
    if (!array) return MOEKIT_OK;
    const void *matrix = (const uint8_t *)array + index * array->size;
    MK_TRY(mk_sized_read(&source->matrix, sizeof source->matrix, matrix, name, error));
    return mk_source_exists(source) ? MOEKIT_OK
                                    : mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s has no rows", name);
}

static moekit_status copy_norms(struct mk_description *description, const moekit_layer_spec *spec,
                                moekit_error *error) {
    const moekit_norm *given[MK_NORM_PLACES] = {spec->router_norm, spec->input_norm,
                                                spec->output_norm, spec->shared_output_norm,
                                                spec->sum_norm,    spec->final_norm};
    for (int place = 0; place < MK_NORM_PLACES; place++) {
        if (!given[place]) continue;
        moekit_norm norm;
        MK_TRY(mk_sized_read(&norm, sizeof norm, given[place], mk_norm_names[place], error));
        struct mk_norm_source *source = &description->norms[place];
        *source = (struct mk_norm_source){true, norm.gain_first, norm.epsilon,
                                          .gain_offset = norm.gain_offset};
        MK_TRY(copy_matrix(&source->gain, norm.gain, 0, "a norm's gain", error));
    }
    return MOEKIT_OK;
}

static moekit_status copy_matrices(struct mk_description *description,
                                   const moekit_layer_spec *spec, moekit_error *error) {
    static const char *const names[] = {"a gate matrix", "an up matrix", "a down matrix"};
    const moekit_matrix *routed[] = {spec->gate, spec->up, spec->down};
    const moekit_matrix *shared[] = {spec->shared_gate, spec->shared_up, spec->shared_down};
    int64_t experts = description->routing.experts;
    MK_TRY(mk_check_range("identity_experts", spec->identity_experts, 0, experts - 1, error));
    for (int p = 0; p < MK_PROJECTIONS; p++) {
        for (int64_t expert = 0; expert < experts - spec->identity_experts; expert++)
            MK_TRY(copy_matrix(&description->experts[expert].projections[p], routed[p], expert,
                               names[p], error));
        MK_TRY(copy_matrix(&description->experts[experts].projections[p], shared[p], 0, names[p],
                           error));
    }
    MK_TRY(copy_matrix(&description->latent_in, spec->latent_in, 0, "latent_in", error));
    MK_TRY(copy_matrix(&description->latent_out, spec->latent_out, 0, "latent_out", error));
    MK_TRY(copy_norms(description, spec, error));
    MK_TRY(copy_matrix(&description->router, spec->router, 0, "the router", error));
    return copy_matrix(&description->shared_router, spec->shared_router, 0, "the shared router",
                       error);
}

moekit_status mk_spec_layer(const moekit_layer_spec *spec, struct mk_shard shard, bool trainable,
                            const moekit_options *options, moekit_layer **layer,
                            moekit_error *error) {
    MK_REQUIRE(layer, error);
    *layer = NULL;
    moekit_layer_spec given;
    MK_TRY(mk_sized_read(&given, sizeof given, spec, "spec", error));
    struct mk_description description = {.index = given.index,
                                         .shard = shard,
                                         .activation = given.activation,
                                         .trainable = trainable,
                                         .limit = given.limit,
                                         .shared_limit = given.shared_limit,
                                         .alpha = given.alpha,
                                         .gate_cap = given.gate_cap,
                                         .up_cap = given.up_cap,
                                         .limit_after_activation = given.limit_after_activation,
                                         .weight_on_input = given.weight_on_input,
                                         .identity_experts = given.identity_experts};
    MK_TRY(mk_check_range("the layer's index", given.index, 0, INT32_MAX, error));
    moekit_routing *routing = &description.routing;
    MK_TRY(mk_routing_read(routing, given.routing, error));
    if (routing->correction_bias)
        description.correction_bias.matrix =
            moekit_dense_matrix(MOEKIT_F32, 1, mk_candidates(routing), routing->correction_bias);
    if (routing->token_experts)
        description.token_experts.matrix = moekit_dense_matrix(
            MOEKIT_I32, routing->vocabulary, routing->top_k, routing->token_experts);

    description.experts = calloc(routing->experts + 1, sizeof *description.experts);
    if (!description.experts) return mk_fail_memory(error, "the list of experts");
    moekit_status status = copy_matrices(&description, &given, error);
    struct mk_owner owner = {0};
    if (status == MOEKIT_OK && given.mapping_count)
        status =
            mk_follow_mappings(&description, given.mappings, given.mapping_count, &owner, error);
    if (status == MOEKIT_OK) return mk_layer_create(&description, owner, options, layer, error);
    mk_release(owner);
    free(description.experts);
    return status;
}

moekit_status moekit_layer_create(const moekit_layer_spec *spec, const moekit_options *options,
                                  moekit_layer **layer, moekit_error *error) {
    return mk_spec_layer(spec, (struct mk_shard){0}, false, options, layer, error);
}
