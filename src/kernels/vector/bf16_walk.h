/* Takes a vector kernel with BF16 dot products through a panel, block by block. */
#ifndef MK_KERNELS_VECTOR_BF16_WALK_H
#define MK_KERNELS_VECTOR_BF16_WALK_H

#include "kernels/vector/bf16_blocks.h"

/* The file that includes this header defines this function. */
static void multiply_block(const struct mk_packed *w, const struct block *block,
                           const void *const *x, int64_t tokens, mk_panel_sums *sums);

static void multiply_bf16(const struct mk_packed *w, int64_t panel, const void *const *x,
                          int64_t tokens, mk_panel_sums *sums) {
    struct terms terms[MK_SUPER_KBLOCKS];
    for (int part = 0; part < MK_PARTS; part++) terms[0].scales[part] = mk_splat(1);
    uint32_t step = kblocks_per_scale(w);
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    memset(sums, 0, tokens * sizeof *sums);
    for (int64_t first = 0; first < w->kblocks; first += MK_SUPER_KBLOCKS) {
        load_terms(w, &cursor, first, step * MK_KBLOCK, terms);
        int64_t end = mk_min(first + MK_SUPER_KBLOCKS, w->kblocks);
        for (int64_t kblock = first, i = 0; kblock < end; kblock += step, i++) {
            struct block block = {
                w->layout.values, mk_kblock_codes(w, panel, kblock), w->plane_stride,
                kblock,           mk_min(step, end - kblock),        terms[i].scales};
            multiply_block(w, &block, x, tokens, sums);
        }
    }
}

#endif
