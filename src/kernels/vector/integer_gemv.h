/* The direct path, which multiplies the codes as it unpacks them, and stores none. With few tokens
 * it is a GEMV. Where a tile's dot products hide the unpacking, it takes more. */
#ifndef MK_KERNELS_VECTOR_INTEGER_GEMV_H
#define MK_KERNELS_VECTOR_INTEGER_GEMV_H

#include "kernels/vector/integer_tile.h"

/* Each tile unpacks the codes again, so the cheaper that is, the more tiles beat the GEMM path. */
MK_INLINE int64_t most_direct_tokens(int bits, bool table) {
    if (MK_PARTS > 1 || bits % 4) return MK_GEMV_TOKENS;
    return bits == 4 && !table ? MK_MAX_TOKENS : 2 * MK_GEMV_TOKENS;
}

/* Up to this many tokens are bound by memory, and gain nothing from longer runs. */
enum { FEW_TOKENS = MK_GEMV_TOKENS < 4 ? MK_GEMV_TOKENS : 4 };

/* Multiplies as many of `tokens` as one tile can take, and returns how many that were. */
MK_INLINE int multiply_some(struct tile tile, struct superblock *superblock, const void *const *x,
                            int tokens, mk_panel_sums *sums) {
    struct tile whole = tile;
    whole.run = tile.span / MK_QUAD;
#define WHOLE_TILE(n)                                                                              \
    if (tile.run == whole.run || spans_fit(superblock, x, n))                                      \
    return whole.tokens = (n), multiply_tile(whole, superblock, x, sums), (n)
    MK_SWITCH_TILE(tokens, FEW_TOKENS + 1, MK_GEMV_TOKENS, WHOLE_TILE)
    tokens = (int)mk_min(tokens, FEW_TOKENS);
#define SMALL_TILE(n) (tile.tokens = (n), multiply_tile(tile, superblock, x, sums))
    MK_SWITCH_TILE(tokens, 1, FEW_TOKENS, SMALL_TILE)
    return tokens;
}

MK_INLINE void multiply_packed(struct tile tile, const struct mk_packed *w, int64_t panel,
                               const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    struct superblock superblock;
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    float zero = w->layout.zero + (float)value_bias(&w->layout);
    tile.shares_fetching = most_direct_tokens(tile.bits, tile.table) > MK_GEMV_TOKENS;
    uint32_t tiles = tile.shares_fetching ? ((uint32_t)tokens - 1) / MK_GEMV_TOKENS + 1 : 1;
    int64_t size = ((uint32_t)tokens + tiles - 1) / tiles;
    superblock.fetch_step = ((uint32_t)mk_kblock_bytes(tile.bits) + tiles - 1) / tiles;
    begin_panel(w, &superblock, tokens, sums);
    for (int64_t kblock = 0; kblock < w->kblocks; kblock += MK_SUPER_KBLOCKS) {
        begin_superblock(tile, w, panel, kblock, zero, &cursor, &superblock);
        superblock.fetched = superblock.codes;
        for (int64_t t = 0; t < tokens;
             superblock.fetched += superblock.kblocks * superblock.fetch_step)
            t += multiply_some(tile, &superblock, x + t, (int)mk_min(size, tokens - t), sums + t);
    }
}

#if defined(MK_EXACT_TOTALS) /* AMX instantiates only the variants that it needs */
#elif defined(MK_ROLLED)
static void multiply_gemv(const struct mk_packed *w, int64_t panel, const void *const *x,
                          int64_t tokens, mk_panel_sums *sums) {
    multiply_packed(tile_for(mk_variants[w->variant]), w, panel, x, tokens, sums);
}
#else
#define DEFINE_GEMV(name, two_level, ...)                                                          \
    static void gemv_##name(const struct mk_packed *w, int64_t panel, const void *const *x,        \
                            int64_t tokens, mk_panel_sums *sums) {                                 \
        multiply_packed(tile_for((struct mk_variant){__VA_ARGS__, two_level}), w, panel, x,        \
                        tokens, sums);                                                             \
    }
#define DEFINE_ONE_LEVEL(name, ...) DEFINE_GEMV(name, false, __VA_ARGS__)
#define DEFINE_TWO_LEVEL(name, ...) DEFINE_GEMV(name, true, __VA_ARGS__)
MK_ONE_LEVEL_VARIANTS(DEFINE_ONE_LEVEL)
MK_TWO_LEVEL_VARIANTS(DEFINE_TWO_LEVEL)

static void multiply_gemv(const struct mk_packed *w, int64_t panel, const void *const *x,
                          int64_t tokens, mk_panel_sums *sums) {
#define LIST_GEMV(name, ...) [mk_variant_##name] = gemv_##name,
    static mk_panel_kernel *const kernels[MK_VARIANT_COUNT] = {
        MK_ONE_LEVEL_VARIANTS(LIST_GEMV) MK_TWO_LEVEL_VARIANTS(LIST_GEMV)};
    kernels[w->variant](w, panel, x, tokens, sums);
}
#endif

MK_INLINE bool goes_direct(const struct mk_packed *w, int64_t tokens) {
    return tokens <= most_direct_tokens(w->layout.bits, w->layout.table);
}

#endif
