/* The kernels of training: GEMMs with matrices that are read in place or are packed but needed
 * transposed, and the activation's derivative. */
#ifndef MK_KERNELS_TRAINING_H
#define MK_KERNELS_TRAINING_H

#include "format/packed.h"
#include "kernels/gating.h"
#include <moekit/matrix.h>

/* Memory that will be needed next: `runs` runs of `run_bytes` each. A kernel prefetches some of it
 * as it works, starting at `offset` in the first run, and advances the struct past what it
 * fetched. */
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
    /* If this is not NULL, b is one panel, which the kernel first fills from it. */
    const moekit_strided_view *source;
    float *c;
    int64_t c_stride;
    bool add;
    struct mk_lookahead *ahead;
};

struct mk_training_kernels {
    void (*multiply)(const struct mk_tiles *tiles);

    /* Fills panel[depth, MK_PANEL] from the first `depth` rows and `columns` columns of F32, F16 or
     * BF16 numbers, and pads it with zeros. */
    void (*fill_panel)(const moekit_strided_view *from, int64_t depth, int64_t columns,
                       float *panel);

    /* Converts one super-block of a panel to f32, without the factor. It starts at K-block `first`,
     * and is shorter at the end of a row. `out` is [columns, MK_PANEL], aligned to a cache line. */
    void (*widen)(const struct mk_packed *w, int64_t panel, int64_t first, float *out);

    /* Replaces `gate` and `up` with their gradients, given that the activation's gradient is scale
     * * dh. A value at or past its limit gets a gradient of 0. Without a gate matrix, `gate` is
     * `up`. */
    void (*differentiate)(const struct mk_gating *gating, const float *dh, float scale,
                          int64_t count, float *gate, float *up);
};

void mk_training_kernels_portable(struct mk_training_kernels *kernels);
void mk_training_kernels_avx2(struct mk_training_kernels *kernels);
void mk_training_kernels_avx512(struct mk_training_kernels *kernels);
void mk_training_kernels_neon(struct mk_training_kernels *kernels);

/* The other instruction sets fall back on this for unusual strides and for edges. */
void mk_fill_panel_portable(const moekit_strided_view *from, int64_t depth, int64_t columns,
                            float *panel);

void mk_fill_panel_avx2(const moekit_strided_view *from, int64_t depth, int64_t columns,
                        float *panel);

/* `format` is F32, F16 or BF16. */
MK_INLINE float mk_load_number(moekit_format format, const uint8_t *bytes) {
    if (format == MOEKIT_F32) return mk_load_f32(bytes);
    uint16_t half = mk_load_u16(bytes);
    return format == MOEKIT_F16 ? mk_from_f16(half) : mk_from_bf16(half);
}

MK_INLINE int64_t mk_number_bytes(moekit_format format) { return format == MOEKIT_F32 ? 4 : 2; }

#endif
