#include "kernels/arm/neon.h"

#include "format/matrix.h"
#include "kernels/vector/training.h"

MK_INLINE mk_floats load_four(moekit_format format, const uint8_t *from) {
    if (format == MOEKIT_F32) return mk_load_floats(from);
    uint16x4_t halves = vcreate_u16(mk_load_u64(from));
    if (format == MOEKIT_F16) return vcvt_f32_f16(vreinterpret_f16_u16(halves));
    return (mk_floats)vshll_n_u16(halves, 16);
}

/* Transposes four numbers from each of four columns into one vector in each of four rows of a
 * panel. */
MK_INLINE void transpose(moekit_format format, const uint8_t *from, int64_t stride, float *to) {
    mk_floats in[4];
    MK_UNROLL
    for (int i = 0; i < 4; i++) in[i] = load_four(format, from + i * stride);
    mk_floats even[2] = {vzip1q_f32(in[0], in[2]), vzip2q_f32(in[0], in[2])};
    mk_floats odd[2] = {vzip1q_f32(in[1], in[3]), vzip2q_f32(in[1], in[3])};
    MK_UNROLL
    for (int64_t i = 0; i < 2; i++) {
        mk_store_floats(to + 2 * i * MK_PANEL, vzip1q_f32(even[i], odd[i]));
        mk_store_floats(to + (2 * i + 1) * MK_PANEL, vzip2q_f32(even[i], odd[i]));
    }
}

/* Returns how much of the depth it has filled. */
MK_INLINE int64_t fill_from(moekit_format format, moekit_strided_view from, int64_t depth,
                            float *panel) {
    int64_t bytes = mk_number_bytes(format);
    if (from.column_stride == bytes) {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t i = 0; i < MK_PANEL; i += MK_LANES)
                mk_store_floats(panel + k * MK_PANEL + i,
                                load_four(format, mk_view_at(&from, k, 0) + i * bytes));
        return depth;
    }
    if (from.row_stride != bytes) return 0;
    for (int64_t i = 0; i < MK_PANEL; i += MK_LANES)
        for (int64_t k = 0; k + 4 <= depth; k += 4)
            transpose(format, mk_view_at(&from, 0, i) + k * bytes, from.column_stride,
                      panel + k * MK_PANEL + i);
    return depth / 4 * 4;
}

static void fill_panel(const moekit_strided_view *from, int64_t depth, int64_t columns,
                       float *panel) {
    int64_t done;
    if (columns < MK_PANEL) done = 0;
    else if (from->format == MOEKIT_F32) done = fill_from(MOEKIT_F32, *from, depth, panel);
    else if (from->format == MOEKIT_F16) done = fill_from(MOEKIT_F16, *from, depth, panel);
    else done = fill_from(MOEKIT_BF16, *from, depth, panel);
    if (done == depth) return;
    moekit_strided_view rest = *from;
    rest.data = mk_view_at(from, done, 0);
    mk_fill_panel_portable(&rest, depth - done, columns, panel + done * MK_PANEL);
}

static void multiply(const struct mk_tiles *t) {
    if (t->source) fill_panel(t->source, t->depth, MK_PANEL, t->b);
    multiply_filled(t);
}

void mk_training_kernels_neon(struct mk_training_kernels *kernels) {
    kernels->multiply = multiply;
    kernels->fill_panel = fill_panel;
}
