#include "format/format.h"
#include "matmul/matmul.h"
#include "store/reader.h"
#include "train/matmul_queue.h"
#include <moekit/ops.h>
#include <stdlib.h>

struct moekit_linear {
    struct mk_settings settings;
    struct mk_store store;
};

static moekit_status check_finite_part(moekit_matrix *matrix, enum mk_part part, const char *name,
                                       moekit_error *error) {
    const moekit_strided_view *view = mk_matrix_part(matrix, part);
    if (!view->data) return MOEKIT_OK;
    struct mk_shape shape = mk_part_shape(matrix, part);
    for (int64_t i = 0; i < shape.rows; i++)
        for (int64_t j = 0; j < shape.columns; j++) {
            float value = mk_load_scale(mk_scaling_of(view->format), mk_view_at(view, i, j));
            if (!isfinite(value) || (part == MK_DIVISOR && value == 0))
                return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s [%" PRId64 ", %" PRId64 "] is %g",
                               name, i, j, value);
        }
    return MOEKIT_OK;
}

static moekit_status read_matrix(struct mk_source *source, const moekit_matrix *given,
                                 moekit_error *error) {
    MK_TRY(mk_source_from_matrix(source, given, error));
    MK_TRY(check_finite_part(&source->matrix, MK_SCALES, "scale", error));
    MK_TRY(check_finite_part(&source->matrix, MK_OFFSETS, "offset", error));
    MK_TRY(check_finite_part(&source->matrix, MK_FACTOR, "factor", error));
    return check_finite_part(&source->matrix, MK_DIVISOR, "divisor", error);
}

moekit_status moekit_dequantize(const moekit_matrix *matrix, float *out, int64_t count,
                                moekit_error *error) {
    struct mk_source source;
    MK_TRY(read_matrix(&source, matrix, error));
    MK_TRY(mk_check_equal("count", count, "rows times columns",
                          source.matrix.rows * source.matrix.columns, error));
    MK_REQUIRE(out, error);
    return mk_read_floats(&source, out, error);
}

static moekit_status build(moekit_linear *linear, const moekit_matrix *matrix,
                           const moekit_options *options, moekit_error *error) {
    MK_TRY(mk_settings_init(&linear->settings, options, error));
    MK_TRY(mk_store_create(&linear->store, 1, error));
    MK_TRY(read_matrix(&linear->store.weights->source, matrix, error));
    linear->store.weights->quantize = linear->settings.quantize;
    linear->store.weights->source.indexed = linear->settings.indexed;
    return mk_pack_all(&linear->settings, &linear->store, error);
}

moekit_status moekit_linear_create(const moekit_matrix *matrix, const moekit_options *options,
                                   moekit_linear **linear, moekit_error *error) {
    MK_REQUIRE(linear, error);
    *linear = calloc(1, sizeof **linear);
    if (!*linear) return mk_fail_memory(error, "a matrix");
    moekit_status status = build(*linear, matrix, options, error);
    if (status == MOEKIT_OK) return MOEKIT_OK;
    moekit_linear_free(*linear);
    *linear = NULL;
    return status;
}

moekit_status moekit_linear_apply(const moekit_linear *linear, moekit_workspace *workspace,
                                  const float *x, int64_t tokens, int64_t columns, float *y,
                                  moekit_error *error) {
    MK_REQUIRE(linear, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(tokens, error));
    MK_TRY(mk_check_equal("the input's width", columns, "the matrix's",
                          linear->store.weights->source.matrix.columns, error));
    MK_REQUIRE_IF(tokens, x, error);
    MK_REQUIRE_IF(tokens, y, error);
    return mk_matmul(&linear->settings, workspace, linear->store.weights, x, tokens, y, error);
}

struct backward {
    const struct mk_settings *settings;
    moekit_workspace *workspace;
    struct mk_matmul_queue *matmuls;
};

static void carve(void *object, struct mk_arena *arena) {
    struct backward *b = object;
    b->matmuls = mk_matmul_queue_take(b->settings, b->workspace, arena);
}

moekit_status moekit_linear_backward(const moekit_linear *linear, moekit_workspace *workspace,
                                     const float *dy, int64_t tokens, int64_t rows, float *dx,
                                     moekit_error *error) {
    MK_REQUIRE(linear, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(tokens, error));
    const struct mk_weights *weights = linear->store.weights;
    MK_TRY(mk_check_equal("dy's width", rows, "the matrix's rows", weights->source.matrix.rows,
                          error));
    if (tokens == 0) return MOEKIT_OK;
    MK_REQUIRE(dy, error);
    MK_REQUIRE(dx, error);
    struct backward b = {&linear->settings, workspace, NULL};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_SAVED_PASS], carve, &b, error));
    MK_TRY(mk_queue_input_gradient(b.matmuls, weights, dy, tokens, dx, false, error));
    return mk_matmul_queue_flush(b.matmuls, error);
}

void moekit_linear_free(moekit_linear *linear) {
    if (linear) mk_store_free(&linear->store);
    free(linear);
}
