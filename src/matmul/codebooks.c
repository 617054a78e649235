#include "matmul/codebooks.h"

#include "base/vectors.h"

/* A panel is multiplied in runs of this many K-blocks, so that an expanded run stays in the L1
 * cache. Both forms are cut alike, and so give the same bits. */
enum { RUN_KBLOCKS = 64 };

/* The extra lines keep the planes out of each other's cache sets. A super-block has at most 64
 * bytes of d and m, and 256 of its groups' scales and minimums. */
struct expanded_run {
    _Alignas(MK_CACHE_LINE) uint8_t planes[4][(RUN_KBLOCKS + 9) * MK_LINE];
    uint8_t scales[RUN_KBLOCKS / MK_SUPER_KBLOCKS * (2 * MK_D_BYTES + MK_SUPERBLOCK)];
};

/* Returns K-blocks of a panel as an expanded matrix of their own, which may lie in `room`. */
static struct mk_packed run_of(mk_expander *expand, const struct mk_packed *w, int64_t panel,
                               int64_t first, int64_t kblocks, struct expanded_run *room) {
    struct mk_packed run = *w;
    run.panels = 1;
    run.kblocks = kblocks;
    run.indexed = false;
    if (w->indexed) {
        run.codes = (uint8_t *)room->planes;
        run.plane_stride = sizeof *room->planes;
        run.scales = room->scales;
        run.panel_scale_bytes = sizeof room->scales;
        expand(w, panel, first, &run);
    } else {
        run.codes += mk_kblock_codes(w, panel, first) - w->codes;
        run.scales += panel * w->panel_scale_bytes +
                      mk_group_place(&w->layout, first * MK_KBLOCK / w->layout.group).super_scales;
    }
    return run;
}

void mk_multiply_codebook(const struct mk_operand *operand, int64_t panel, mk_panel_sums *sums) {
    const struct mk_packed *w = operand->w;
    struct expanded_run room;
    _Alignas(MK_CACHE_LINE) mk_panel_sums more[MK_MAX_TOKENS];
    const void *x[MK_MAX_TOKENS];
    for (int64_t first = 0; first < w->kblocks; first += RUN_KBLOCKS) {
        int64_t kblocks = mk_min(RUN_KBLOCKS, w->kblocks - first);
        struct mk_packed run = run_of(operand->expand, w, panel, first, kblocks, &room);
        run.variant = operand->variant;
        if (first == 0) {
            operand->kernel->run(&run, 0, operand->x, operand->tokens, sums);
            continue;
        }
        int64_t offset = mk_form_bytes(operand->kernel->form, first);
        for (int64_t t = 0; t < operand->tokens; t++)
            x[t] = (const uint8_t *)operand->x[t] + offset;
        operand->kernel->run(&run, 0, x, operand->tokens, more);
        mk_add_scaled((float *)sums, 1, (float *)more, operand->tokens * MK_PANEL);
    }
}

void mk_widen(const struct mk_kernels *kernels, const struct mk_packed *w, int64_t panel,
              int64_t first, float *out) {
    if (!w->indexed) {
        kernels->training.widen(w, panel, first, out);
        return;
    }
    struct expanded_run room;
    struct mk_packed run = run_of(kernels->expand, w, panel, first, MK_SUPER_KBLOCKS, &room);
    kernels->training.widen(&run, 0, 0, out);
}
