#include "train/matmul_queue.h"

#include "matmul/matmul.h"

#include "train/reference.h"

struct mk_matmul_queue *mk_matmul_queue_take(const struct mk_settings *settings,
                                             moekit_workspace *workspace, struct mk_arena *arena) {
    struct mk_matmul_queue *matmuls = MK_TAKE(arena, struct mk_matmul_queue, 1);
    if (!matmuls) return NULL;
    matmuls->settings = settings;
    matmuls->workspace = workspace;
    matmuls->count = 0;
    return matmuls;
}

moekit_status mk_matmul_queue_flush(struct mk_matmul_queue *matmuls, moekit_error *error) {
    int64_t count = matmuls->count;
    matmuls->count = 0;
    return mk_gemms(matmuls->settings, matmuls->workspace, matmuls->gemms, count, error);
}

static moekit_status enqueue(struct mk_matmul_queue *matmuls, struct mk_gemm gemm,
                             moekit_error *error) {
    if (matmuls->count == MK_QUEUED_MATMULS) MK_TRY(mk_matmul_queue_flush(matmuls, error));
    matmuls->gemms[matmuls->count++] = gemm;
    return MOEKIT_OK;
}

moekit_status mk_queue_output(struct mk_matmul_queue *matmuls, struct mk_weights *weights,
                              const float *x, int64_t tokens, float *y, moekit_error *error) {
    if (weights->in_place) return enqueue(matmuls, mk_gemm_in_place(weights, x, tokens, y), error);
    return mk_matmul(matmuls->settings, matmuls->workspace, weights, x, tokens, y, error);
}

moekit_status mk_queue_input_gradient(struct mk_matmul_queue *matmuls,
                                      const struct mk_weights *weights, const float *dy,
                                      int64_t tokens, float *dx, bool add, moekit_error *error) {
    const struct mk_settings *settings = matmuls->settings;
    const moekit_matrix *matrix = &weights->source.matrix;
    struct mk_linear_shape shape = {tokens, matrix->rows, matrix->columns};
    struct mk_gemm gemm = mk_gemm_input_gradient(shape, dy, NULL, dx);
    gemm.add = add;
    if (settings->precision == MOEKIT_PRECISION_REFERENCE)
        return mk_input_gradient_reference(
            weights, mk_workspace_threads(matmuls->workspace, settings->threads), &gemm, error);
    if (weights->in_place) gemm.b = matrix->weights;
    else gemm.packed = &weights->packed;
    return enqueue(matmuls, gemm, error);
}

static int64_t in_floats(int64_t bytes) { return bytes / (int64_t)sizeof(float); }

/* The kernel writes along the rows of its result, so a gradient that is stored transposed is
 * computed transposed. */
static struct mk_gemm weight_gradient(const moekit_matrix_gradient *target, int64_t expert,
                                      struct mk_linear_shape shape, const float *dy,
                                      const float *x) {
    float *dw = target->weights + expert * in_floats(target->expert_stride);
    struct mk_linear_shape swapped = {shape.tokens, shape.inputs, shape.outputs};
    struct mk_gemm gemm = target->row_stride < target->column_stride
                              ? mk_gemm_weight_gradient(swapped, x, dy, dw)
                              : mk_gemm_weight_gradient(shape, dy, x, dw);
    gemm.c_stride = in_floats(mk_max(target->row_stride, target->column_stride));
    gemm.c_column_stride = in_floats(mk_min(target->row_stride, target->column_stride));
    return gemm;
}

moekit_status mk_queue_matrix_gradient(struct mk_matmul_queue *matmuls,
                                       const moekit_matrix_gradient *target, int64_t expert,
                                       struct mk_linear_shape shape, const float *dy,
                                       const float *x, bool add, moekit_error *error) {
    if (target->weights) {
        struct mk_gemm gemm = weight_gradient(target, expert, shape, dy, x);
        gemm.add = add;
        MK_TRY(enqueue(matmuls, gemm, error));
    }
    if (!target->bias) return MOEKIT_OK;
    struct mk_gemm gemm = mk_gemm_bias_gradient(
        shape, dy, target->bias + expert * in_floats(target->bias_expert_stride));
    gemm.c_column_stride = in_floats(target->bias_stride);
    gemm.add = add;
    return enqueue(matmuls, gemm, error);
}
