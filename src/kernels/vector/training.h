/* The training GEMM. A tile is some rows times two vectors of columns, or a whole panel if that is
 * more. */
#ifndef MK_KERNELS_VECTOR_TRAINING_H
#define MK_KERNELS_VECTOR_TRAINING_H

#include "kernels/vector/vector.h"

enum {
    TILE_PANELS = MK_PARTS > 1 ? 1 : 2,
    TILE_VECTORS = TILE_PANELS * MK_PARTS,
    TILE_ROWS = MK_REGISTERS * 3 / 4 / TILE_VECTORS,
    STEPS_A_FETCH = 4,
};

/* The compile-time parameters of a loop. */
struct tile {
    int rows, vectors;
};

/* There is one pointer for every three rows. A stride reaches the other two. */
struct operands {
    const float *a[TILE_ROWS / 3];
    int64_t a_stride, a_step;
    const float *b[TILE_PANELS];
};

MK_INLINE void add_step(struct tile tile, struct operands *at,
                        mk_floats sums[TILE_ROWS][TILE_VECTORS]) {
    mk_floats columns[TILE_VECTORS];
    MK_UNROLL
    for (int64_t j = 0; j < tile.vectors; j++) {
        columns[j] = mk_load_floats(at->b[j / MK_PARTS] + j % MK_PARTS * MK_LANES);
        MK_KEEP(columns[j]);
    }
    MK_UNROLL
    for (int i = 0; i < tile.rows * tile.vectors; i++) {
        int row = i / tile.vectors;
        int j = i % tile.vectors;
        mk_floats value = mk_splat(at->a[row / 3][row % 3 * at->a_stride]);
        sums[row][j] = mk_fma(columns[j], value, sums[row][j]);
        MK_KEEP(sums[row][j]);
    }
    MK_UNROLL
    for (int row = 0; row < tile.rows; row += 3) {
        at->a[row / 3] += at->a_step;
        MK_KEEP_POINTER(at->a[row / 3]);
    }
    MK_UNROLL
    for (int j = 0; j < tile.vectors; j += MK_PARTS) at->b[j / MK_PARTS] += MK_PANEL;
}

MK_INLINE void multiply_tile(struct tile tile, const struct mk_tiles *t, int64_t row,
                             int64_t panel) {
    struct operands at = {.a_stride = t->a_stride, .a_step = t->a_step};
    MK_UNROLL
    for (int i = 0; i < tile.rows; i += 3) at.a[i / 3] = t->a + (row + i) * t->a_stride;
    MK_UNROLL
    for (int j = 0; j < tile.vectors / MK_PARTS; j++)
        at.b[j] = t->b + (panel + j) * t->depth * MK_PANEL;
    int64_t c_stride = t->c_stride;
    float *c = t->c + row * c_stride + panel * MK_PANEL;
    mk_floats sums[TILE_ROWS][TILE_VECTORS];
    MK_UNROLL
    for (int64_t i = 0; i < tile.rows * tile.vectors; i++) {
        int64_t j = i % tile.vectors;
        sums[i / tile.vectors][j] = (mk_floats){0};
        if (j % MK_PARTS == 0) __builtin_prefetch(c + i / tile.vectors * c_stride + j * MK_LANES);
    }

    struct mk_lookahead ahead = *t->ahead;
    for (int64_t left = t->depth / STEPS_A_FETCH; left > 0; left--) {
        mk_fetch_ahead(&ahead);
        MK_UNROLL
        for (int k = 0; k < STEPS_A_FETCH; k++) add_step(tile, &at, sums);
    }
    for (int64_t left = t->depth % STEPS_A_FETCH; left > 0; left--) add_step(tile, &at, sums);
    *t->ahead = ahead;

    bool add = t->add;
    MK_UNROLL
    for (int64_t i = 0; i < tile.rows * tile.vectors; i++) {
        float *place = c + i / tile.vectors * c_stride + i % tile.vectors * MK_LANES;
        mk_floats sum = sums[i / tile.vectors][i % tile.vectors];
        mk_store_floats(place, add ? sum + mk_load_floats(place) : sum);
    }
}

/* Each instruction set fills the panel from its source before it calls this. */
MK_INLINE void multiply_filled(const struct mk_tiles *t) {
    for (int64_t row = 0, count = 0; row < t->rows; row += count) {
        int64_t left = t->rows - row;
        count = mk_even_tile(mk_min(left, INT16_MAX), TILE_ROWS);
        int64_t panel = 0;
#define WIDE_TILE(n) multiply_tile((struct tile){n, TILE_VECTORS}, t, row, panel)
#define LAST_TILE(n) multiply_tile((struct tile){n, MK_PARTS}, t, row, panel)
        for (; panel + TILE_PANELS <= t->panels; panel += TILE_PANELS)
            MK_SWITCH_TILE(count, 1, TILE_ROWS, WIDE_TILE)
        if (TILE_PANELS > 1 && panel < t->panels) MK_SWITCH_TILE(count, 1, TILE_ROWS, LAST_TILE)
    }
}

#endif
