/* The training kernels in plain C, on the four-lane vectors that every 64-bit CPU has. */
#include "base/vectors.h"
#include "format/matrix.h"
#include "kernels/portable/portable.h"

typedef float four __attribute__((vector_size(16)));

/* A tile's sums fill most of the registers: ARM has 32, and x86 16. */
#ifdef __aarch64__
enum { TILE_ROWS = 5 };
#else
enum { TILE_ROWS = 2 };
#endif

enum { FOURS = MK_PANEL / 4 };

MK_INLINE void multiply_tile(const struct mk_tiles *t, int64_t row, int rows, int64_t panel) {
    four sums[TILE_ROWS][FOURS] = {0};
    const float *a = t->a + row * t->a_stride;
    const four *b = (const four *)t->b + panel * t->depth * FOURS;
    struct mk_lookahead ahead = *t->ahead;
    for (int64_t k = 0; k < t->depth; k++, b += FOURS) {
        if (k % 8 == 0) mk_fetch_ahead(&ahead);
#pragma GCC unroll 32
        for (int i = 0; i < rows * FOURS; i++)
            sums[i / FOURS][i % FOURS] += b[i % FOURS] * a[i / FOURS * t->a_stride + k * t->a_step];
    }
    *t->ahead = ahead;
#pragma GCC unroll 32
    for (int64_t i = 0; i < (int64_t)rows * FOURS; i++) {
        float *c = t->c + (row + i / FOURS) * t->c_stride + panel * MK_PANEL + i % FOURS * 4;
        four sum = sums[i / FOURS][i % FOURS];
        if (t->add) sum += (four){c[0], c[1], c[2], c[3]};
        memcpy(c, &sum, sizeof sum);
    }
}

static void multiply(const struct mk_tiles *t) {
    if (t->source) mk_fill_panel_portable(t->source, t->depth, MK_PANEL, t->b);
    int64_t row = 0;
    for (; row + TILE_ROWS <= t->rows; row += TILE_ROWS)
        for (int64_t panel = 0; panel < t->panels; panel++) multiply_tile(t, row, TILE_ROWS, panel);
    for (; row < t->rows; row++)
        for (int64_t panel = 0; panel < t->panels; panel++) multiply_tile(t, row, 1, panel);
}

MK_INLINE void fill_from(moekit_format format, moekit_strided_view from, int64_t depth,
                         int64_t columns, float *restrict panel) {
    int64_t bytes = mk_number_bytes(format);
    if (from.column_stride == bytes && columns == MK_PANEL) {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t i = 0; i < MK_PANEL; i++)
                panel[k * MK_PANEL + i] =
                    mk_load_number(format, mk_view_at(&from, k, 0) + i * bytes);
        return;
    }
    /* This copies in squares, so that each cache line is fully used whether the source is row-major
     * or column-major. */
    for (int64_t first = 0; first < depth; first += MK_PANEL)
        for (int64_t i = 0; i < columns; i++)
            for (int64_t k = first; k < mk_min(depth, first + MK_PANEL); k++)
                panel[k * MK_PANEL + i] = mk_load_number(format, mk_view_at(&from, k, i));
}

void mk_fill_panel_portable(const moekit_strided_view *from, int64_t depth, int64_t columns,
                            float *panel) {
    if (columns < MK_PANEL) memset(panel, 0, depth * MK_PANEL * sizeof *panel);
    if (from->format == MOEKIT_F32) fill_from(MOEKIT_F32, *from, depth, columns, panel);
    else if (from->format == MOEKIT_F16) fill_from(MOEKIT_F16, *from, depth, columns, panel);
    else fill_from(MOEKIT_BF16, *from, depth, columns, panel);
}

void mk_training_kernels_portable(struct mk_training_kernels *kernels) {
    *kernels = (struct mk_training_kernels){multiply, mk_fill_panel_portable, mk_widen_portable,
                                            mk_differentiate_portable};
}
