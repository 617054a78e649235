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

static moekit_status copy_matrices(struct mk_description *description,
                                   const moekit_layer_spec *spec, moekit_error *error) {
    static const char *const names[] = {"a gate matrix", "an up matrix", "a down matrix"};
    const moekit_matrix *routed[] = {spec->gate, spec->up, spec->down};
    const moekit_matrix *shared[] = {spec->shared_gate, spec->shared_up, spec->shared_down};
    int64_t experts = description->routing.experts;
    for (int64_t expert = 0; expert <= experts; expert++)
        for (int p = 0; p < MK_PROJECTIONS; p++)
            MK_TRY(copy_matrix(&description->experts[expert].projections[p],
                               expert < experts ? routed[p] : shared[p],
                               expert < experts ? expert : 0, names[p], error));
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
                                         .shared_limit = given.shared_limit};
    MK_TRY(mk_check_range("the layer's index", given.index, 0, INT32_MAX, error));
    moekit_routing *routing = &description.routing;
    MK_TRY(mk_routing_read(routing, given.routing, error));
    if (routing->correction_bias)
        description.correction_bias.matrix =
            moekit_dense_matrix(MOEKIT_F32, 1, routing->experts, routing->correction_bias);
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
