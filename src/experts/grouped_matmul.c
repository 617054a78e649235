/* One projection of all experts at a time, for hosts that keep the arrays between projections. */
#include "experts/experts.h"
#include "matmul/matmul.h"

struct call {
    const moekit_layer *layer;
    moekit_workspace *workspace;
    struct mk_grouped_io io;
    struct mk_lease lease;
};

static void carve(void *object, struct mk_arena *arena) {
    struct call *call = object;
    mk_lease_take(&call->lease, call->layer->info.experts, arena);
}

static moekit_status multiply(const struct call *call, int64_t expert, moekit_error *error) {
    struct mk_weights *weights = mk_expert_weights(call->layer, expert, call->io.projection);
    struct mk_weights raw;
    if (call->io.raw) {
        mk_weights_borrow_raw(&raw, weights);
        weights = &raw;
    }
    const moekit_matrix *matrix = &weights->source.matrix;
    int64_t first = call->io.offsets[expert];
    return mk_matmul(&call->layer->settings, call->workspace, weights,
                     call->io.x + first * matrix->columns, call->io.offsets[expert + 1] - first,
                     call->io.y + first * matrix->rows, error);
}

static moekit_status multiply_arrivals(const struct mk_lease *lease, const void *context,
                                       moekit_error *error) {
    for (int64_t i = 0; i < lease->arrival_count; i++)
        MK_TRY(multiply(context, lease->demands[lease->arrivals[i]].expert, error));
    return MOEKIT_OK;
}

static moekit_status multiply_all(struct call *call, moekit_error *error) {
    const moekit_layer *layer = call->layer;
    int64_t experts = layer->info.experts;
    if (layer->settings.precision == MOEKIT_PRECISION_REFERENCE) {
        for (int64_t e = 0; e < mk_stored_experts(layer); e++)
            if (mk_layer_holds(layer, e)) MK_TRY(multiply(call, e, error));
        return MOEKIT_OK;
    }
    struct mk_lease *lease = &call->lease;
    *lease = mk_layer_lease(layer, mk_workspace_threads(call->workspace, layer->settings.threads));
    MK_TRY(mk_pages_carve(&call->workspace->scratch[MK_SCRATCH_EXPERTS], carve, call, error));
    mk_demand_sorted(lease, call->io.offsets, 0, experts);
    /* The same tokens come once for each projection, but the cache should count them only once. */
    int64_t tokens = mk_ceil_div(call->io.offsets[experts], layer->info.top_k);
    return mk_lease_run(lease, call->io.projection == MOEKIT_UP ? tokens : 0, multiply_arrivals,
                        call, error);
}

moekit_status mk_grouped_matmul_held(const moekit_layer *layer, moekit_workspace *workspace,
                                     const struct mk_grouped_io *io, moekit_error *error) {
    return multiply_all(&(struct call){layer, workspace, .io = *io}, error);
}

static moekit_status run(const moekit_layer *layer, moekit_workspace *workspace,
                         moekit_projection projection, bool raw, const float *x,
                         const int64_t *offsets, float *y, moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_REQUIRE(offsets, error);
    if (layer->offloaded)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "a layer on a device has no separate products: a grouped matmul needs a "
                       "layer on the CPU");
    MK_TRY(mk_check_range("projection", projection, 0, MOEKIT_DOWN, error));
    if (projection == MOEKIT_GATE && !layer->info.gated)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "this layer's experts have no gate");
    int64_t experts = layer->info.experts;
    MK_TRY(mk_check_tokens(offsets[experts], error));
    for (int64_t e = 0; e < experts; e++)
        MK_TRY(mk_check_range("an offset", offsets[e], 0, offsets[e + 1], error));
    for (int64_t e = 0; !layer->remote && e < experts; e++)
        if (offsets[e] < offsets[e + 1]) MK_TRY(mk_check_held(layer, e, error));
    if (offsets[mk_stored_experts(layer)] < offsets[experts])
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "an identity expert has rows, but no matrix");
    if (offsets[experts] == 0) return MOEKIT_OK;
    MK_REQUIRE(x, error);
    MK_REQUIRE(y, error);
    struct mk_grouped_io io = {projection, raw, x, offsets, y};
    return layer->remote ? mk_layer_remote(layer)->grouped_matmul(layer, workspace, &io, error)
                         : mk_grouped_matmul_held(layer, workspace, &io, error);
}

moekit_status moekit_grouped_matmul(const moekit_layer *layer, moekit_workspace *workspace,
                                    moekit_projection projection, const float *x,
                                    const int64_t *offsets, float *y, moekit_error *error) {
    return run(layer, workspace, projection, false, x, offsets, y, error);
}

moekit_status moekit_grouped_matmul_raw(const moekit_layer *layer, moekit_workspace *workspace,
                                        moekit_projection projection, const float *x,
                                        const int64_t *offsets, float *y, moekit_error *error) {
    return run(layer, workspace, projection, true, x, offsets, y, error);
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
    if (gating->ungated) gate = up;
    MK_REQUIRE_IF(count, gate, error);
    MK_REQUIRE_IF(count, h, error);
    layer->settings.kernels.activate(gating, gate, up, count, h);
    return MOEKIT_OK;
}
