/* GEMMs of f32 activations with matrices that are read in place, at any strides. Training uses
 * them. A result's bits depend on neither the threads nor the other rows. In reference precision
 * they are scalar sums in double. */
#ifndef MK_MATMUL_STRIDED_GEMM_H
#define MK_MATMUL_STRIDED_GEMM_H

#include "options/settings.h"
#include "options/workspace.h"

/* c[rows, columns] = a[rows, depth] * b[depth, columns] + bias. c overlaps nothing else. */
struct mk_gemm {
    int64_t rows, columns, depth;

    const float *a;
    int64_t a_stride;  /* in floats */
    bool a_transposed; /* a is stored as [depth, rows] */

    moekit_strided_view b; /* F32, F16 or BF16; neither stride may be left as 0 */
    /* used instead of b if not NULL; never in reference precision */
    const struct mk_packed *packed;
    moekit_strided_view bias; /* [1, columns] or absent; always absent if a is transposed */

    float *c;
    int64_t c_stride, c_column_stride; /* in floats */
    bool add;                          /* add the result to c instead of overwriting it */
};

/* Runs `count` independent GEMMs as one parallel loop. */
moekit_status mk_gemms(const struct mk_settings *settings, moekit_workspace *workspace,
                       const struct mk_gemm *gemms, int64_t count, moekit_error *error);

static inline moekit_strided_view mk_float_view(const float *data, int64_t row_stride,
                                                int64_t column_stride) {
    return (moekit_strided_view){data, MOEKIT_F32, row_stride * (int64_t)sizeof(float),
                                 column_stride * (int64_t)sizeof(float)};
}

/* The shape of a linear layer w[outputs, inputs]. The functions below describe the GEMMs of its
 * forward and backward pass, on contiguous arrays. */
struct mk_linear_shape {
    int64_t tokens, outputs, inputs;
};

/* y = x * transposed w + bias, which may be NULL. */
static inline struct mk_gemm mk_gemm_forward(struct mk_linear_shape shape, const float *x,
                                             const float *w, const float *bias, float *y) {
    return (struct mk_gemm){shape.tokens,
                            shape.outputs,
                            shape.inputs,
                            .a = x,
                            .a_stride = shape.inputs,
                            .b = mk_float_view(w, 1, shape.inputs),
                            .bias = mk_float_view(bias, 0, 1),
                            .c = y,
                            .c_stride = shape.outputs,
                            .c_column_stride = 1};
}

/* dx = dy * w */
static inline struct mk_gemm mk_gemm_input_gradient(struct mk_linear_shape shape, const float *dy,
                                                    const float *w, float *dx) {
    return (struct mk_gemm){shape.tokens,
                            shape.inputs,
                            shape.outputs,
                            .a = dy,
                            .a_stride = shape.outputs,
                            .b = mk_float_view(w, shape.inputs, 1),
                            .c = dx,
                            .c_stride = shape.inputs,
                            .c_column_stride = 1};
}

/* dw = transposed dy * x; zeros if there are no tokens. */
static inline struct mk_gemm mk_gemm_weight_gradient(struct mk_linear_shape shape, const float *dy,
                                                     const float *x, float *dw) {
    return (struct mk_gemm){shape.outputs,
                            shape.inputs,
                            shape.tokens,
                            .a = dy,
                            .a_stride = shape.outputs,
                            .a_transposed = true,
                            .b = mk_float_view(x, shape.inputs, 1),
                            .c = dw,
                            .c_stride = shape.inputs,
                            .c_column_stride = 1};
}

/* dbias[outputs] = the sum of dy's rows. */
static inline struct mk_gemm mk_gemm_bias_gradient(struct mk_linear_shape shape, const float *dy,
                                                   float *dbias) {
    static const float one = 1;
    return (struct mk_gemm){
        1,          shape.outputs,        shape.tokens,
        .a = &one,  .a_transposed = true, .b = mk_float_view(dy, shape.outputs, 1),
        .c = dbias, .c_column_stride = 1};
}

#endif
