/* BF16 and FP8 weights on AMX, at every token count, since no vector kernel adds in the tiles'
 * order. Activations are bf16, or the sum of two, whose products go into the same sums.
 *
 * A K-block's lines are gathered, and converted if they are FP8, a little ahead of their product.
 * The sums stay in their tiles for as long as the scale stays the same. */
#include "kernels/x86/bf16_lines.h"
#include "kernels/x86/tiles.h"

enum { AHEAD = 2, RING = 4, BATCH_TILES = 3 };
_Static_assert(MK_MAX_TOKENS <= BATCH_TILES * MK_TILE_ROWS, "a batch has too many tiles of sums");

MK_INLINE void gather_lines(enum mk_values kind, const struct block *panel, int64_t kblock,
                            mk_shorts lines[KBLOCK_LINES]) {
    MK_UNROLL
    for (int line = 0; line < KBLOCK_LINES; line++) {
        if (line % (16 / mk_float_bits(kind)) == 0)
            __builtin_prefetch(line_at(kind, panel, kblock, line) + MK_AHEAD_BYTES);
        lines[line] = load_line(kind, panel, kblock, line);
    }
}

/* Sums that have left their tiles. They are added one step later, once the stores are done. */
struct stored {
    mk_floats dots[BATCH_TILES][MK_TILE_ROWS], scales;
    bool waiting;
};

MK_INLINE void add_stored(struct stored *stored, int64_t tokens, mk_panel_sums *sums) {
    mk_floats scales = stored->scales;
    for (int64_t t = 0; t < tokens; t += MK_TILE_ROWS) {
        struct mk_tile_tokens at = mk_tile_at(t, tokens);
        for (int64_t row = at.skipped; row < at.rows; row++) {
            float *sum = sums[at.first + row];
            mk_floats dots = stored->dots[t / MK_TILE_ROWS][row];
            mk_store_floats(sum, mk_fma(dots, scales, mk_load_floats(sum)));
        }
    }
    stored->waiting = false;
}

#define FOR_EACH_TILE(step)                                                                        \
    do {                                                                                           \
        step(0);                                                                                   \
        if (tokens > MK_TILE_ROWS) step(1);                                                        \
        if (tokens > (int64_t)2 * MK_TILE_ROWS) step(2);                                           \
    } while (0)

#define MULTIPLY_TILE(tile, weights)                                                               \
    do {                                                                                           \
        const uint8_t *from = x[tile] + kblock * digits * MK_LINE;                                 \
        if (digits == 1) {                                                                         \
            MK_LOAD_X(((tile) + (weights)) % 2, from, spacing);                                    \
            MK_MULTIPLY(tdpbf16ps, tile, ((tile) + (weights)) % 2, weights);                       \
        } else {                                                                                   \
            MK_LOAD_X(0, from, spacing);                                                           \
            MK_MULTIPLY(tdpbf16ps, tile, 0, weights);                                              \
            MK_LOAD_X(1, from + MK_LINE, spacing);                                                 \
            MK_MULTIPLY(tdpbf16ps, tile, 1, weights);                                              \
        }                                                                                          \
    } while (0)
#define EVEN_STEP(tile) MULTIPLY_TILE(tile, 0)
#define ODD_STEP(tile) MULTIPLY_TILE(tile, 1)
#define STORE_SUMS(tile) MK_STORE_TILE(tile, stored.dots[tile])

MK_INLINE void multiply_panel(enum mk_values kind, int digits, const struct mk_packed *w,
                              int64_t panel, const void *const *rows, int64_t tokens,
                              mk_panel_sums *sums) {
    const struct block block = {kind, mk_kblock_codes(w, panel, 0), w->plane_stride,
                                .kblocks = w->kblocks};
    mk_shorts lines[RING][KBLOCK_LINES];
    struct terms terms[MK_SUPER_KBLOCKS];
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    struct stored stored;
    stored.scales = mk_splat(1);
    stored.waiting = false;
    uint32_t step = kind == MK_FLOAT8 ? kblocks_per_scale(w) : 0;
    int64_t spacing = mk_row_spacing(rows, tokens);
    const uint8_t *x[BATCH_TILES];
    for (int64_t i = 0; i < BATCH_TILES; i++)
        x[i] = rows[mk_tile_at(i * MK_TILE_ROWS, tokens).first];
    memset(sums, 0, tokens * sizeof *sums);
    mk_shape_tiles(tokens, MK_LINE);
    FOR_EACH_TILE(MK_ZERO_TILE);
    for (int64_t kblock = -AHEAD, term = 0; kblock < block.kblocks; kblock++) {
        if (kblock + AHEAD < block.kblocks)
            gather_lines(kind, &block, kblock + AHEAD, lines[(uint64_t)(kblock + AHEAD) % RING]);
        if (kblock < 0) continue;
        if (kblock % 2) {
            MK_LOAD_WEIGHTS(1, lines[kblock % RING]);
            FOR_EACH_TILE(ODD_STEP);
        } else {
            MK_LOAD_WEIGHTS(0, lines[kblock % RING]);
            FOR_EACH_TILE(EVEN_STEP);
        }
        if (kind == MK_FLOAT8 && kblock % MK_SUPER_KBLOCKS == 0) {
            load_terms(w, &cursor, kblock, step * MK_KBLOCK, terms);
            term = 0;
        }
        bool scale_ends = kind == MK_FLOAT8 && ((kblock + 1) & (step - 1)) == 0;
        if (!scale_ends && kblock + 1 < block.kblocks) continue;
        if (stored.waiting) add_stored(&stored, tokens, sums);
        FOR_EACH_TILE(STORE_SUMS);
        FOR_EACH_TILE(MK_ZERO_TILE);
        if (kind == MK_FLOAT8) stored.scales = terms[term++].scales[0];
        stored.waiting = true;
    }
    add_stored(&stored, tokens, sums);
}

static void tiles_of_bf16(const struct mk_packed *w, int64_t panel, const void *const *x,
                          int64_t tokens, mk_panel_sums *sums) {
    if (w->layout.values == MK_FLOAT8) multiply_panel(MK_FLOAT8, 1, w, panel, x, tokens, sums);
    else multiply_panel(MK_BFLOAT16, 1, w, panel, x, tokens, sums);
}

static void tiles_of_split_bf16(const struct mk_packed *w, int64_t panel, const void *const *x,
                                int64_t tokens, mk_panel_sums *sums) {
    if (w->layout.values == MK_FLOAT8) multiply_panel(MK_FLOAT8, 2, w, panel, x, tokens, sums);
    else multiply_panel(MK_BFLOAT16, 2, w, panel, x, tokens, sums);
}

/* The high part is cut off and not rounded, so that no finite value becomes infinite. */
static void pack_split_bf16(const float *x, int64_t kblocks, void *blocks) {
    struct mk_split_bf16 *restrict out = blocks;
    for (int64_t kblock = 0; kblock < kblocks; kblock++, x += MK_KBLOCK)
        for (int i = 0; i < MK_KBLOCK; i++) {
            uint16_t high = (uint16_t)(mk_to_bits(x[i]) >> 16);
            out[kblock].high[i] = high;
            out[kblock].low[i] = mk_to_bf16(x[i] - mk_from_bf16(high));
        }
}

/* A product of a split activation is two of the instruction's. */
static int64_t probe_split(int64_t rounds) { return mk_probe_bf16_tiles(rounds) / 2; }

void mk_kernels_init_amx(struct mk_kernels *kernels) {
    enum { SPACED = 3 }; /* any two rows are evenly spaced */
    kernels->bf16 = mk_tile_kernel(tiles_of_bf16, MK_FORM_BF16, mk_probe_bf16_tiles, SPACED);
    kernels->split_bf16 =
        mk_tile_kernel(tiles_of_split_bf16, MK_FORM_SPLIT_BF16, probe_split, SPACED);
    kernels->pack[MK_FORM_BF16] = pack_bf16;
    kernels->pack[MK_FORM_SPLIT_BF16] = pack_split_bf16;
    kernels->expand = mk_expand_gathers;
}
