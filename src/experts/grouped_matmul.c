/* The experts' steps one by one, for engines that keep the arrays between them. */
#include "layer/layer.h"
#include "matmul/matmul.h"

struct group {
    const moekit_layer *layer;
    moekit_workspace *workspace;
    moekit_projection projection;
    const float *x;
    const int64_t *offsets;
    float *y;
    struct mk_lease lease;
};

static void carve(void *object, struct mk_arena *arena) {
    struct group *group = object;
    mk_lease_take(&group->lease, group->layer->info.experts, arena);
}

static moekit_status multiply(const struct group *group, int64_t expert, moekit_error *error) {
    struct mk_weights *weights = mk_expert_weights(group->layer, expert, group->projection);
    const moekit_matrix *matrix = &weights->source.matrix;
    int64_t first = group->offsets[expert];
    return mk_matmul(&group->layer->settings, group->workspace, weights,
                     group->x + first * matrix->columns, group->offsets[expert + 1] - first,
                     group->y + first * matrix->rows, error);
}

static moekit_status multiply_arrivals(const struct mk_lease *lease, const void *context,
                                       moekit_error *error) {
    for (int64_t i = 0; i < lease->arrival_count; i++)
        MK_TRY(multiply(context, lease->demands[lease->arrivals[i]].expert, error));
    return MOEKIT_OK;
}

static moekit_status multiply_all(struct group *group, moekit_error *error) {
    const moekit_layer *layer = group->layer;
    int64_t experts = layer->info.experts;
    if (layer->settings.precision == MOEKIT_PRECISION_REFERENCE) {
        for (int64_t e = 0; e < experts; e++)
            if (mk_layer_holds(layer, e)) MK_TRY(multiply(group, e, error));
        return MOEKIT_OK;
    }
    struct mk_lease *lease = &group->lease;
    *lease = mk_layer_lease(layer, mk_workspace_threads(group->workspace, layer->settings.threads));
    MK_TRY(mk_pages_carve(&group->workspace->scratch[MK_SCRATCH_EXPERTS], carve, group, error));
    for (int32_t e = 0; e < experts; e++) {
        int64_t rows = mk_min(group->offsets[e + 1] - group->offsets[e], INT32_MAX);
        if (rows) lease->demands[lease->count++] = (struct mk_demand){e, (int32_t)rows};
    }
    /* The same tokens come once for each projection, and should teach the cache once. */
    int64_t tokens = mk_ceil_div(group->offsets[experts], layer->info.top_k);
    return mk_lease_run(lease, group->projection == MOEKIT_UP ? tokens : 0, multiply_arrivals,
                        group, error);
}

moekit_status moekit_grouped_matmul(const moekit_layer *layer, moekit_workspace *workspace,
                                    moekit_projection projection, const float *x,
                                    const int64_t *offsets, float *y, moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_REQUIRE(offsets, error);
    if (layer->offloaded)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "a layer on a device has no separate products");
    MK_TRY(mk_check_range("projection", projection, 0, MOEKIT_DOWN, error));
    if (projection == MOEKIT_GATE && layer->info.activation == MOEKIT_RELU_SQUARED)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "this layer's experts have no gate");
    int64_t experts = layer->info.experts;
    MK_TRY(mk_check_tokens(offsets[experts], error));
    for (int64_t e = 0; e < experts; e++)
        MK_TRY(mk_check_range("an offset", offsets[e], 0, offsets[e + 1], error));
    for (int64_t e = 0; e < experts; e++)
        if (offsets[e] < offsets[e + 1]) MK_TRY(mk_check_held(layer, e, error));
    if (offsets[experts] == 0) return MOEKIT_OK;
    MK_REQUIRE(x, error);
    MK_REQUIRE(y, error);
    return multiply_all(&(struct group){layer, workspace, projection, x, offsets, .y = y}, error);
}

moekit_status moekit_grouped_product(const moekit_layer *layer, moekit_workspace *workspace,
                                     moekit_projection projection, const float *x,
                                     const int64_t *offsets, float *y, moekit_error *error) {
    return moekit_grouped_matmul(layer, workspace, projection, x, offsets, y, error);
}

moekit_status moekit_activate(const moekit_layer *layer, const float *gate, const float *up,
                              int64_t count, float *h, moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_TRY(mk_check_range("count", count, 0, INT64_MAX, error));
    const struct mk_gating *gating = &layer->kinds[MK_ROUTED].gating;
    MK_REQUIRE_IF(count, up, error);
    if (gating->curve == MK_CURVE_RELU_SQUARED) gate = up;
    MK_REQUIRE_IF(count, gate, error);
    MK_REQUIRE_IF(count, h, error);
    layer->settings.kernels.activate(gating, gate, up, count, h);
    return MOEKIT_OK;
}
