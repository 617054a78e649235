/* The GEMM path, for more than MK_GEMV_TOKENS tokens. Each super-block is unpacked once into the L1
 * cache. The token loops then need not know the format, and work done while unpacking serves all
 * tokens. */
#ifndef MK_KERNELS_VECTOR_INTEGER_GEMM_H
#define MK_KERNELS_VECTOR_INTEGER_GEMM_H

#include "kernels/vector/integer_tile.h"

/* Folding multiplies the groups' scales into the weights. It pays off from this many tokens on. */
enum { FOLD_TOKENS = MK_UNSIGNED_DOTS ? 12 : 6 };

MK_INLINE void store_cell(struct superblock *superblock, int64_t kblock, int64_t part, int quad,
                          mk_bytes cell[MK_CELL]) {
    mk_arrange_cell(cell);
    MK_UNROLL
    for (int i = 0; i < MK_CELL; i++) superblock->values[kblock][part][quad + i] = cell[i];
}

/* If the dot-product instruction takes signed weights, the layout's zero is subtracted here. */
MK_INLINE void unpack_codes(int bits, bool has_table, uint8_t zero, struct superblock *superblock) {
    int64_t plane_stride = superblock->plane_stride;
    mk_bytes table = superblock->table - zero;
    const uint8_t *codes = superblock->codes;
    for (int64_t kblock = 0, end = superblock->kblocks; kblock < end;
         kblock++, codes += mk_kblock_bytes(bits)) {
        MK_UNROLL
        for (int i = 0; i < MK_PARTS * MK_QUADS; i += MK_CELL) {
            int part = i / MK_QUADS;
            mk_bytes cell[MK_CELL];
            MK_UNROLL
            for (int j = 0; j < MK_CELL; j++) {
                cell[j] =
                    unpack(bits, has_table, codes, plane_stride, table, i % MK_QUADS + j, part);
                if (!MK_UNSIGNED_DOTS && !has_table && bits % 3 == 0) cell[j] -= zero;
            }
            store_cell(superblock, kblock, part, i % MK_QUADS, cell);
        }
    }
}

/* Returns the zero that unpacking subtracts. Subtracting it there saves the sum of the minimums. */
static uint8_t zero_taken_off(const struct mk_layout *layout) {
    bool whole = offsets_for(layout, layout->zero, false) == WHOLE_OFFSETS;
    return !MK_UNSIGNED_DOTS && whole && (layout->table || layout->bits % 3 == 0)
               ? (uint8_t)layout->zero
               : 0;
}

static void unpack_superblock(const struct mk_layout *layout, uint8_t zero,
                              struct superblock *superblock) {
    switch (layout->table ? -layout->bits : layout->bits) {
    case -3: unpack_codes(3, true, zero, superblock); break;
    case -4: unpack_codes(4, true, zero, superblock); break;
    case 2: unpack_codes(2, false, zero, superblock); break;
    case 3: unpack_codes(3, false, zero, superblock); break;
    case 4: unpack_codes(4, false, zero, superblock); break;
    case 5: unpack_codes(5, false, zero, superblock); break;
    case 6: unpack_codes(6, false, zero, superblock); break;
    default: unpack_codes(8, false, zero, superblock);
    }
}

/* Folding needs every code * scale to fit a byte. That holds for 2-bit codes with 4-bit scales, and
 * for Q3_K, where (4 - code) * scale is from -128 to 124 for a scale from -32 to 31. `scales` are
 * those of one super-block. */
static bool can_fold(const struct mk_layout *layout, const uint8_t *scales, int64_t kblocks) {
    if (layout->table || layout->group != 16) return false;
    if (layout->scaling == MK_SCALE_SUB_U4) return layout->bits == 2;
    if (layout->scaling != MK_SCALE_SUB_I8 || layout->bits != 3 || layout->zero != 4) return false;
    uint8_t bits = 0;
    for (int64_t i = 0; i < 2 * kblocks * MK_PANEL; i++) bits |= (uint8_t)(scales[i] + 32);
    return bits < 64;
}

MK_INLINE mk_shorts in_both_halves(mk_ints values) {
    return (mk_shorts)(((mk_words)values & UINT16_MAX) | (mk_words)values << 16);
}

/* Unpacks a super-block with its groups' scales multiplied in. Two bytes are multiplied as one
 * 16-bit number, which is exact because each result fits its byte. Q3_K's results have 128 added so
 * that they are not negative. */
MK_INLINE void fold_codes(int bits, struct superblock *superblock) {
    int64_t plane_stride = superblock->plane_stride;
    const uint8_t *codes = superblock->codes;
    for (int64_t kblock = 0, end = superblock->kblocks; kblock < end;
         kblock++, codes += mk_kblock_bytes(bits)) {
        MK_UNROLL
        for (int i = 0; i < 2 * MK_PARTS; i++) {
            int part = i / 2;
            mk_shorts scale = in_both_halves(superblock->groups.scales[2 * kblock + i % 2][part]);
            mk_shorts base = scale * (4 * 0x0101) + 0x8080;
            MK_UNROLL
            for (int quad = i % 2 * 4; quad < i % 2 * 4 + 4; quad += MK_CELL) {
                mk_bytes cell[MK_CELL];
                MK_UNROLL
                for (int j = 0; j < MK_CELL; j++) {
                    mk_bytes value = mk_part_codes(codes, plane_stride, bits, quad + j, part);
                    mk_shorts product = (mk_shorts)value * scale;
                    cell[j] = (mk_bytes)(bits == 2 ? product : base - product);
                    if (bits == 3 && !MK_UNSIGNED_DOTS) cell[j] ^= 128;
                }
                store_cell(superblock, kblock, part, quad, cell);
            }
        }
    }
}

static void fold_superblock(const struct mk_layout *layout, struct superblock *superblock) {
    if (layout->bits == 2) {
        fold_codes(2, superblock);
        return;
    }
    fold_codes(3, superblock);
    struct groups *groups = &superblock->groups;
    for (int part = 0; part < MK_PARTS; part++) groups->d[part] = -groups->d[part];
    if (!MK_UNSIGNED_DOTS) return;
    groups->span = MK_KBLOCK;
    for (int i = 0; i < MK_SUPER_KBLOCKS / 2 * MK_PARTS; i++)
        groups->minimums[i / MK_PARTS][i % MK_PARTS] = (mk_shorts){0} - 128;
}

/* Rearranges the groups' scales to match the order of a cell's sums. */
static void spread_scales(struct superblock *superblock, int64_t count) {
    for (int64_t group = 0; group < count; group++) {
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part++) {
            mk_ints cell[MK_CELL];
            for (int i = 0; i < MK_CELL; i++) cell[i] = superblock->groups.scales[group][part];
            mk_transpose_cell(cell);
            for (int i = 0; i < MK_CELL; i++) superblock->cell_scales[group][part][i] = cell[i];
        }
    }
}

typedef void tile_loop(struct superblock *superblock, const void *const *x, int64_t tokens,
                       mk_panel_sums *sums);

/* Tokens are divided evenly, so a tile is at least half full. With cells of several tokens,
 * rounding can leave the last tile a single token. */
enum { LEAST_TILE = MK_CELL > 1 ? 1 : (MK_TILE_TOKENS + 1) / 2 };
_Static_assert(LEAST_TILE <= MK_GEMV_TOKENS + 1, "some count of tokens has no tile");

#define UNPACKED_TILE(n) (tile.tokens = (n), multiply_tile(tile, superblock, x, sums))
#define DEFINE_LOOP(name, ...)                                                                     \
    static void name(struct superblock *superblock, const void *const *x, int64_t tokens,          \
                     mk_panel_sums *sums) {                                                        \
        struct tile tile = {0, false, __VA_ARGS__, .tokens = 0};                                   \
        MK_SWITCH_TILE(tokens, LEAST_TILE, MK_TILE_TOKENS, UNPACKED_TILE)                          \
    }
DEFINE_LOOP(gemm_terms_16, 16, JOIN_TERMS, 4)
DEFINE_LOOP(gemm_terms_32, 32, JOIN_TERMS, 8)
DEFINE_LOOP(gemm_integers_16, 16, JOIN_INTEGERS, 4)
DEFINE_LOOP(gemm_integers_32, 32, JOIN_INTEGERS, 8)
DEFINE_LOOP(gemm_integers_32_in_halves, 32, JOIN_INTEGERS, 4)
DEFINE_LOOP(gemm_floats_16, 16, JOIN_FLOATS, 4)
DEFINE_LOOP(gemm_floats_32, 32, JOIN_FLOATS, 8)
DEFINE_LOOP(gemm_folded, 32, JOIN_FOLDED, 8)

MK_INLINE tile_loop *loop_for(struct tile tile, const struct superblock *superblock,
                              const void *const *x, int64_t tokens) {
    bool narrow = tile.span == 16;
    if (tile.join == JOIN_TERMS) return narrow ? gemm_terms_16 : gemm_terms_32;
    if (MK_FACTOR_BITS == 16 && tile.join == JOIN_FLOATS)
        return narrow ? gemm_floats_16 : gemm_floats_32;
    if (narrow) return gemm_integers_16;
    return MK_FACTOR_BITS == 32 || tile.run == MK_QUADS || spans_fit(superblock, x, tokens)
               ? gemm_integers_32
               : gemm_integers_32_in_halves;
}

static int64_t probe_dots(int64_t rounds) {
    MK_PROBE(rounds, mk_ints, sum = mk_bare_dot(sum, operand));
    return rounds * MK_PROBE_SUMS * MK_VECTOR_BYTES * MK_CELL;
}

static void set_kernels(struct mk_kernels *kernels, mk_panel_kernel *run) {
    mk_set_dot_kernels(kernels, (struct mk_cpu_kernel){run, MK_TILE_TOKENS, .probe = probe_dots});
}

static void multiply_gemm(const struct mk_packed *w, int64_t panel, const void *const *x,
                          int64_t tokens, mk_panel_sums *sums) {
    const struct mk_layout *layout = &w->layout;
    struct tile tile = tile_for(mk_variants[w->variant]);
    struct superblock superblock;
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    bool two_level = tile.join != JOIN_TERMS;
    uint8_t taken_off = two_level ? zero_taken_off(layout) : 0;
    float zero = layout->zero + (float)(value_bias(layout) - taken_off);
    begin_panel(w, &superblock, tokens, sums);
    for (int64_t kblock = 0; kblock < w->kblocks; kblock += MK_SUPER_KBLOCKS) {
        const uint8_t *scales = cursor.record + MK_PANEL * sizeof(uint16_t);
        begin_superblock(tile, w, panel, kblock, zero, &cursor, &superblock);
        bool folded =
            two_level && tokens >= FOLD_TOKENS && can_fold(layout, scales, superblock.kblocks);
        if (folded) fold_superblock(layout, &superblock);
        else unpack_superblock(layout, taken_off, &superblock);
        if (MK_CELL > 1 && !folded && two_level)
            spread_scales(&superblock, superblock.kblocks * MK_KBLOCK / tile.span);

        int64_t ahead = superblock.kblocks + (MK_PARTS == 1 ? MK_SUPER_KBLOCKS : 0);
        struct mk_fetcher fetcher = {mk_kblock_codes(w, panel, kblock + ahead), 0};
        for (int64_t t = 0, count = 0; t < tokens; t += count) {
            count = mk_round_up(mk_even_tile(tokens - t, MK_TILE_TOKENS), MK_CELL);
            count = mk_min(count, tokens - t);
            mk_fetch_part(&fetcher, w, superblock.kblocks, count, tokens);
            tile_loop *loop = folded ? gemm_folded : loop_for(tile, &superblock, x + t, count);
            loop(&superblock, x + t, count, sums + t);
        }
    }
}

#endif
