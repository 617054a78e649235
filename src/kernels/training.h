/* The kernels of training: products with matrices that are read where they lie, or against the
 * grain of the compute layout, and the activation's derivative. */
#ifndef MK_KERNELS_TRAINING_H
#define MK_KERNELS_TRAINING_H

#include "format/packed.h"
#include <moekit/matrix.h>

struct mk_gating;

/* Memory that will be needed next, as `runs` runs of `run_bytes`. A kernel may fetch some of it,
 * from `offset` in the first run on, and then moves past that. */
struct mk_lookahead {
    const uint8_t *run;
    int64_t offset, run_bytes, stride, runs;
};

MK_INLINE void mk_fetch_ahead(struct mk_lookahead *ahead) {
    if (!ahead->runs) return;
    __builtin_prefetch(ahead->run + ahead->offset, 0, 2);
    ahead->offset += MK_LINE;
    if (ahead->offset < ahead->run_bytes) return;
    ahead->offset = 0;
    if (--ahead->runs) ahead->run += ahead->stride;
}

/* c[rows, panels * MK_PANEL] = a[rows, depth] * b. Each sum starts from zero and goes through the
 * depth in order; with `add`, c is added last. */
struct mk_tiles {
    int64_t rows, panels, depth;
    const float *a;
    int64_t a_stride, a_step; /* in floats: to the next row, and along the depth */
    float *b;                 /* [panels, depth, MK_PANEL], aligned to a cache line */
    const moekit_strided_view
        *source; /* if not NULL, b is one panel, and is first filled from this */
    float *c;
    int64_t c_stride;
    bool add;
    struct mk_lookahead *ahead;
};

struct mk_training_kernels {
    void (*multiply)(const struct mk_tiles *tiles);

    /* panel[depth, MK_PANEL] from the first rows and `columns` columns of F32, F16 or BF16 numbers,
     * with zeros past those. */
    void (*fill_panel)(const moekit_strided_view *from, int64_t depth, int64_t columns,
                       float *panel);

    /* out[columns, MK_PANEL] = a panel's weights, without the factor, for the MK_SUPERBLOCK columns
     * from step `first` on or as many as there are. `out` is aligned to a cache line. */
    void (*widen)(const struct mk_packed *w, int64_t panel, int64_t first, float *out);

    /* Turns `gate` and `up` into their gradients, given that of the activation as scale * dh. A
     * value at or past its limit gets none. Without a gate matrix, `gate` is `up`. */
    void (*differentiate)(const struct mk_gating *gating, const float *dh, float scale,
                          int64_t count, float *gate, float *up);
};

void mk_training_kernels_portable(struct mk_training_kernels *kernels);
void mk_training_kernels_avx2(struct mk_training_kernels *kernels);
void mk_training_kernels_avx512(struct mk_training_kernels *kernels);
void mk_training_kernels_neon(struct mk_training_kernels *kernels);

/* For the strides and edges that an instruction set has no better way for. */
void mk_fill_panel_portable(const moekit_strided_view *from, int64_t depth, int64_t columns,
                            float *panel);

void mk_fill_panel_avx2(const moekit_strided_view *from, int64_t depth, int64_t columns,
                        float *panel);

/* One of F32, F16 or BF16. */
MK_INLINE float mk_load_number(moekit_format format, const uint8_t *bytes) {
    if (format == MOEKIT_F32) return mk_load_f32(bytes);
    uint16_t half = mk_load_u16(bytes);
    return format == MOEKIT_F16 ? mk_from_f16(half) : mk_from_bf16(half);
}

MK_INLINE int64_t mk_number_bytes(moekit_format format) { return format == MOEKIT_F32 ? 4 : 2; }

#endif
