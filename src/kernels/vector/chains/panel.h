/* Integer weights times int8 activations, without a dot-product instruction. This is the code that
 * the one-level, two-level and signed kernels have in common.
 *
 * `vpmaddubsw` multiplies bytes and adds neighbouring products in 16 bits. A kernel adds up as many
 * quads as cannot overflow 16 bits, which is called a chain. `vpmaddwd` then widens the sums to 32
 * bits, and multiplies by a scale as it does.
 *
 * The first tile of tokens multiplies the codes as it unpacks them, and leaves them in the L1 cache
 * for the other tiles. The integer sums are exact and the float operations are the same, so both
 * ways give the same bits.
 *
 * The file that includes this defines struct scales, load_scales() and multiply_tile(). */
#ifndef MK_KERNELS_VECTOR_CHAINS_PANEL_H
#define MK_KERNELS_VECTOR_CHAINS_PANEL_H

#include "kernels/vector/chains/instructions.h"

enum { TILE_TOKENS = 4 };

/* One super-block of a panel. The last of a row may be short. */
struct superblock {
    const uint8_t *codes;
    int64_t plane_stride;
    int64_t first_kblock, kblocks;
    mk_bytes table;
    mk_ints (*values)[MK_QUADS][MK_PARTS]; /* the unpacked codes, by K-block */
};

/* The compile-time parameters of a loop. */
struct tile {
    struct mk_variant variant;
    bool unpacked;
    int tokens;
};

struct scales;

MK_INLINE void load_scales(struct mk_variant variant, const struct mk_layout *layout,
                           struct mk_scale_cursor *cursor, int64_t kblocks, struct scales *scales);

MK_INLINE void multiply_tile(struct tile tile, const struct superblock *superblock,
                             const struct scales *scales, const void *const *rows,
                             mk_panel_sums *sums);

MK_INLINE const uint8_t *kblock_codes(struct mk_variant variant,
                                      const struct superblock *superblock, int64_t kblock) {
    return superblock->codes + kblock * mk_kblock_bytes(variant.bits);
}

/* `vpmaddubsw` needs unsigned weights, so signed ones have 128 added. */
enum { SIGNED_RAISE = 128 };

MK_INLINE mk_ints unpack(struct mk_variant variant, const uint8_t *kblock, int64_t plane_stride,
                         mk_bytes table, int quad, int64_t part) {
    mk_bytes codes = mk_part_codes(kblock, plane_stride, variant.bits, quad, part);
    if (variant.table) return (mk_ints)mk_look_up(table, codes);
    return (mk_ints)(variant.chain ? codes : codes ^ SIGNED_RAISE);
}

MK_INLINE void load_quad(struct tile tile, const struct superblock *superblock, int64_t kblock,
                         int quad, mk_ints values[MK_PARTS]) {
    MK_UNROLL
    for (int part = 0; part < MK_PARTS; part++) {
        values[part] = tile.unpacked
                           ? superblock->values[kblock][quad][part]
                           : unpack(tile.variant, kblock_codes(tile.variant, superblock, kblock),
                                    superblock->plane_stride, superblock->table, quad, part);
        MK_KEEP(values[part]);
        if (!tile.unpacked && tile.tokens == TILE_TOKENS)
            superblock->values[kblock][quad][part] = values[part];
    }
}

/* Multiplies one quad, which gives two 16-bit sums per row. */
MK_INLINE void multiply_quad(const mk_ints values[MK_PARTS], const int8_t *x,
                             mk_ints sums[MK_PARTS]) {
    mk_ints four = mk_broadcast(x);
    MK_UNROLL
    for (int part = 0; part < MK_PARTS; part++) sums[part] = mk_multiply_bytes(values[part], four);
}

/* Sums a chain of quads from `first` on, in 16 bits. x[t] is a K-block's codes. */
MK_INLINE void multiply_chain(struct tile tile, const struct superblock *superblock, int64_t kblock,
                              int first, const int8_t *const *x, mk_ints sums[][MK_PARTS]) {
    int end = first + tile.variant.chain;
    MK_UNROLL
    for (int quad = first; quad < end; quad++) {
        mk_ints values[MK_PARTS];
        load_quad(tile, superblock, kblock, quad, values);
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++) {
            mk_ints terms[MK_PARTS];
            multiply_quad(values, x[t] + (int64_t)quad * MK_QUAD, quad == first ? sums[t] : terms);
            if (quad == first) continue;
            MK_UNROLL
            for (int part = 0; part < MK_PARTS; part++)
                sums[t][part] = mk_add_halves(sums[t][part], terms[part]);
        }
    }
}

/* Converts all totals to floats before any is used, so that the conversions' latencies overlap. */
MK_INLINE void convert_totals(struct tile tile, mk_ints totals[][MK_PARTS],
                              mk_floats dots[][MK_PARTS]) {
    MK_UNROLL
    for (int i = 0; i < MK_PARTS * tile.tokens; i++) {
        dots[i / MK_PARTS][i % MK_PARTS] = mk_to_floats(totals[i / MK_PARTS][i % MK_PARTS]);
        MK_TOUCH(dots[i / MK_PARTS][i % MK_PARTS]);
    }
}

/* A variant's chain cannot overflow for any activations. For most activations a chain twice as long
 * cannot either, and it needs half as many `vpmaddwd`. */
MK_INLINE bool has_longer_chain(struct mk_variant variant) {
    return 2 * variant.chain * MK_QUAD <= variant.span;
}

MK_INLINE bool longer_chain_is_safe(struct mk_variant variant, int largest,
                                    const int16_t peaks[3]) {
    return peaks[variant.chain / 2] * largest <= INT16_MAX;
}

MK_INLINE struct tile with_longer_chain(struct tile tile) {
    tile.variant.chain *= 2;
    return tile;
}

MK_INLINE void prefetch_kblock(struct tile tile, const struct superblock *superblock,
                               int64_t kblock) {
    if (tile.unpacked) return;
    mk_prefetch_kblock(kblock_codes(tile.variant, superblock, kblock), superblock->plane_stride,
                       tile.variant.bits);
}

/* Under the sanitizers all variants share one copy. */
#ifdef MK_ROLLED
#define FOR_EACH_VARIANT static __attribute__((noinline))
#else
#define FOR_EACH_VARIANT MK_INLINE
#endif

FOR_EACH_VARIANT void multiply_panel(struct mk_variant variant, struct scales *scales,
                                     const struct mk_packed *w, int64_t panel, const void *const *x,
                                     int64_t tokens, mk_panel_sums *sums) {
    mk_ints values[MK_SUPER_KBLOCKS][MK_QUADS][MK_PARTS];
    struct superblock superblock;
    superblock.values = values;
    superblock.plane_stride = w->plane_stride;
    superblock.table = variant.table ? mk_table(w->layout.table) : (mk_bytes){0};
    if (!variant.chain) superblock.table ^= SIGNED_RAISE;
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    memset(sums, 0, tokens * sizeof *sums);
    for (superblock.first_kblock = 0; superblock.first_kblock < w->kblocks;
         superblock.first_kblock += MK_SUPER_KBLOCKS) {
        superblock.kblocks = mk_min(MK_SUPER_KBLOCKS, w->kblocks - superblock.first_kblock);
        superblock.codes = w->codes + (panel * w->kblocks + superblock.first_kblock) *
                                          mk_kblock_bytes(variant.bits);
        load_scales(variant, &w->layout, &cursor, superblock.kblocks, scales);
        int64_t t = 0;
#define TILE(unpacked, n)                                                                          \
    multiply_tile((struct tile){variant, unpacked, n}, &superblock, scales, x + t, sums + t)
        if (tokens == 1) TILE(false, 1);
        if (tokens == 2) TILE(false, 2);
        if (tokens == 3) TILE(false, 3);
        if (tokens < TILE_TOKENS) continue;
        TILE(false, TILE_TOKENS);
        for (t = TILE_TOKENS; t + TILE_TOKENS <= tokens; t += TILE_TOKENS) TILE(true, TILE_TOKENS);
        if (tokens - t == 1) TILE(true, 1);
        if (tokens - t == 2) TILE(true, 2);
        if (tokens - t == 3) TILE(true, 3);
    }
}

#define DEFINE_KERNEL(name, ...)                                                                   \
    static void panel_##name(const struct mk_packed *w, int64_t panel, const void *const *x,       \
                             int64_t tokens, mk_panel_sums *sums) {                                \
        struct scales scales;                                                                      \
        multiply_panel((struct mk_variant){__VA_ARGS__, false}, &scales, w, panel, x, tokens,      \
                       sums);                                                                      \
    }

static int64_t probe_chains(int64_t rounds) {
    MK_PROBE(rounds, mk_ints, sum = mk_add_halves(sum, mk_multiply_bytes(operand, operand)));
    return rounds * MK_PROBE_SUMS * MK_VECTOR_BYTES;
}

#define LIST_KERNEL(name, ...)                                                                     \
    kernels->integer[mk_variant_##name] =                                                          \
        (struct mk_cpu_kernel){panel_##name, TILE_TOKENS, form, .probe = probe_chains};

#endif
