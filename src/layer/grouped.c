/* The experts' steps one by one, for engines that keep the arrays between them. */
#include "layer/layer.h"
#include "layer/product.h"

moekit_status moekit_grouped_product(const moekit_layer *layer, moekit_workspace *workspace,
                                     moekit_projection projection, const float *x,
                                     const int64_t *offsets, float *y, moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_REQUIRE(offsets, error);
    MK_TRY(mk_check_range("projection", projection, 0, MOEKIT_DOWN, error));
    const struct mk_source *first = &mk_expert_weights(layer, 0, projection)->source;
    if (!mk_source_exists(first))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "this layer's experts have no gate");
    int64_t experts = layer->info.experts;
    MK_TRY(mk_check_tokens(offsets[experts], error));
    for (int64_t e = 0; e < experts; e++)
        MK_TRY(mk_check_range("an offset", offsets[e], 0, offsets[e + 1], error));
    if (offsets[experts] == 0) return MOEKIT_OK;
    MK_REQUIRE(x, error);
    MK_REQUIRE(y, error);
    for (int64_t e = 0; e < experts; e++)
        MK_TRY(mk_multiply(&layer->engine, workspace, mk_expert_weights(layer, e, projection),
                           x + offsets[e] * first->matrix.columns, offsets[e + 1] - offsets[e],
                           y + offsets[e] * first->matrix.rows, error));
    return MOEKIT_OK;
}

moekit_status moekit_activate(const moekit_layer *layer, const float *gate, const float *up,
                              int64_t count, float *h, moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_TRY(mk_check_range("count", count, 0, INT64_MAX, error));
    const struct mk_gating *gating = &layer->classes[MK_ROUTED].gating;
    MK_REQUIRE_IF(count, up, error);
    if (gating->curve == MK_CURVE_RELU_SQUARED) gate = up;
    MK_REQUIRE_IF(count, gate, error);
    MK_REQUIRE_IF(count, h, error);
    layer->engine.kernels.activate(gating, gate, up, count, h);
    return MOEKIT_OK;
}
