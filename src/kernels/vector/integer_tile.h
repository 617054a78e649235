/* The inner loop of the GEMV and GEMM paths: a tile of tokens times a super-block of integer
 * weights, with a dot-product instruction.
 *
 * Its integer sums are exact, and every shape of tile does the same float operations, so a token's
 * bits do not depend on the tile that it falls in. */
#ifndef MK_KERNELS_VECTOR_INTEGER_TILE_H
#define MK_KERNELS_VECTOR_INTEGER_TILE_H

#include "kernels/vector/groups.h"

/* A cell is what one dot-product instruction works on: MK_CELL tokens and as many quads. It is 2
 * for Arm's smmla. Elsewhere it is 1, and the sums need no rearranging. */
#ifndef MK_CELL
#define MK_CELL 1
MK_INLINE void mk_arrange_cell(mk_bytes quads[MK_CELL]) { (void)quads; }
MK_INLINE void mk_transpose_cell(mk_ints sums[MK_CELL]) { (void)sums; }
MK_INLINE void mk_dot_cell(mk_ints sums[MK_CELL], const mk_bytes quads[MK_CELL],
                           const int8_t *const kblocks[MK_CELL], int64_t quad) {
    sums[0] = mk_dot(sums[0], quads[0], kblocks[0], quad);
}
#endif

/* How a span's integer dot products are added to the super-block's totals. */
enum join {
    JOIN_TERMS,    /* one level: as floats, times the weights' and the token's scales */
    JOIN_INTEGERS, /* two levels: as integers, times the group's scale */
    JOIN_FLOATS,   /* the same in floats, where mk_add_product() is too narrow */
    JOIN_FOLDED,   /* the group's scale is in the weights, so the dots are the totals */
};

/* The compile-time parameters of a loop. */
struct tile {
    int bits; /* of a code; 0 if the super-block has been unpacked */
    bool table;
    int span;
    enum join join;
    int run; /* quads that are summed before they are added to the totals */
    int tokens;
    bool shares_fetching;
};

/* One super-block of a panel. The last of a row may be short. */
struct superblock {
    const uint8_t *codes;
    int64_t plane_stride;
    int64_t first_kblock, kblocks;
    mk_bytes table;

    /* Several tiles on packed codes share the prefetching, so that memory is read steadily. Each
     * starts at `fetched`, and moves on by `fetch_step` bytes for a K-block. */
    const uint8_t *fetched;
    int64_t fetch_step;

    union {
        struct terms terms[MK_SUPERBLOCK / 16];
        struct groups groups;
    };
    mk_ints totals[MK_TILE_TOKENS][MK_PARTS]; /* for a tile that has no registers left for them */
    mk_ints cell_scales[MK_CELL > 1 ? MK_SUPERBLOCK / 16 : 1][MK_PARTS][MK_CELL];
    mk_bytes values[MK_SUPER_KBLOCKS][MK_PARTS][MK_QUADS];
};

/* If the instruction takes unsigned weights, signed ones have 128 added. The caller adds the same
 * to the layout's zero. */
MK_INLINE uint8_t value_bias(const struct mk_layout *layout) {
    return MK_UNSIGNED_DOTS && layout->values == MK_SIGNED ? 128 : 0;
}

MK_INLINE bool is_wide(struct mk_variant variant) { return variant.table || variant.bits > 4; }

/* The dot product of a run of quads must fit a factor of mk_add_product(). If 16 bits hold less
 * than half a span's, joining as floats is cheaper. */
MK_INLINE struct tile tile_for(struct mk_variant variant) {
    struct tile tile = {variant.bits, variant.table, variant.span, JOIN_TERMS,
                        .run = variant.span / MK_QUAD};
    if (!variant.two_level) return tile;
    tile.join = JOIN_INTEGERS;
    if (MK_FACTOR_BITS == 32) return tile;
    if (is_wide(variant)) tile.join = JOIN_FLOATS;
    else if (variant.bits > 2) tile.run = 4;
    return tile;
}

/* Q4_K and `--quantize int4` are common enough to get inline copies of the work on their scales. */
MK_INLINE bool is_like_q4_k(struct tile tile) {
    return MK_PARTS == 1 && tile.bits == 4 && tile.span == MK_KBLOCK && tile.join == JOIN_INTEGERS;
}

MK_INLINE void begin_panel(const struct mk_packed *w, struct superblock *superblock, int64_t tokens,
                           mk_panel_sums *sums) {
    superblock->plane_stride = w->plane_stride;
    superblock->table = (mk_bytes){0};
    if (w->layout.table) superblock->table = mk_table(w->layout.table) ^ value_bias(&w->layout);
    memset(sums, 0, tokens * sizeof *sums);
}

/* Moves to a super-block and loads its scales. `zero` includes any value_bias(). */
MK_INLINE void begin_superblock(struct tile tile, const struct mk_packed *w, int64_t panel,
                                int64_t first_kblock, float zero, struct mk_scale_cursor *cursor,
                                struct superblock *superblock) {
    superblock->first_kblock = first_kblock;
    superblock->kblocks = mk_min(MK_SUPER_KBLOCKS, w->kblocks - first_kblock);
    superblock->codes = mk_kblock_codes(w, panel, first_kblock);
    int64_t count = tile.span == MK_KBLOCK ? superblock->kblocks : 2 * superblock->kblocks;
    if (tile.join == JOIN_TERMS) {
        next_terms(&w->layout, cursor, (struct spans){tile.span, count, zero}, superblock->terms);
        return;
    }
    if (is_like_q4_k(tile) && w->layout.scaling == MK_SCALE_SUB_U8 && count == MK_SUPER_KBLOCKS) {
        next_byte_groups(cursor, &superblock->groups);
        return;
    }
    bool floats = tile.join == JOIN_FLOATS;
    struct group_request request = {count, zero, offsets_for(&w->layout, zero, floats), floats};
    next_groups(&w->layout, cursor, request, &superblock->groups);
}

MK_INLINE mk_bytes unpack(int bits, bool has_table, const uint8_t *kblock, int64_t plane_stride,
                          mk_bytes table, int quad, int64_t part) {
    mk_bytes codes = mk_part_codes(kblock, plane_stride, bits, quad, part);
    if (has_table) return mk_look_up(table, codes);
    return MK_UNSIGNED_DOTS && bits == 8 ? codes ^ 128 : codes;
}

/* A tile's position in the super-block. If the last cell lacks a token, the one before it is
 * repeated. */
struct walk {
    int64_t kblock, plane_stride;
    const uint8_t *codes;
    mk_bytes table;
    const int8_t *x[MK_TILE_TOKENS]; /* each token's codes in this K-block */
};

MK_INLINE int padded_tokens(struct tile tile) {
    return (tile.tokens + MK_CELL - 1) / MK_CELL * MK_CELL;
}

/* Returns how many parts of the panel are multiplied at once, sharing their loads of
 * activations. */
MK_INLINE int tile_parts(struct tile tile) {
    return MK_PARTS > 1 && 2 * padded_tokens(tile) <= MK_TILE_DOTS ? 2 : 1;
}

/* Adds to dots[i][t] the dot products of token t with part `part` + i, over `quads` quads from
 * `first` on. */
MK_INLINE void multiply_run(struct tile tile, const struct superblock *superblock,
                            const struct walk *walk, int part, int first, int quads,
                            mk_ints dots[][MK_TILE_TOKENS]) {
    MK_UNROLL
    for (int quad = first; quad < first + quads; quad += MK_CELL) {
        mk_bytes values[2][MK_CELL];
        MK_UNROLL
        for (int i = 0; i < tile_parts(tile) * MK_CELL; i++) {
            int p = part + i / MK_CELL;
            int q = quad + i % MK_CELL;
            mk_bytes value = tile.bits ? unpack(tile.bits, tile.table, walk->codes,
                                                walk->plane_stride, walk->table, q, p)
                                       : superblock->values[walk->kblock][p][q];
            MK_KEEP(value);
            values[i / MK_CELL][i % MK_CELL] = value;
        }
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t += MK_CELL) {
            MK_UNROLL
            for (int i = 0; i < tile_parts(tile); i++)
                mk_dot_cell(dots[i] + t, values[i], walk->x + t, quad);
        }
    }
}

MK_INLINE mk_ints join_terms(struct tile tile, const struct terms *terms, int part, int span,
                             const int8_t *x, mk_ints dot, mk_ints total) {
    const struct mk_q8 *token = (const struct mk_q8 *)x;
    mk_floats offset = terms->minimums[part] * token->sums[tile.span == MK_KBLOCK ? 2 : span];
    mk_floats sum = mk_fma(mk_to_floats(dot), terms->scales[part], offset);
    return (mk_ints)mk_fma(sum, mk_splat(token->scale), (mk_floats)total);
}

/* Adds a part's dot products, which began at quad `first`, to the totals. Float totals are kept in
 * integer vectors, bit for bit. */
MK_INLINE void join_dots(struct tile tile, const struct superblock *superblock,
                         const struct walk *walk, int part, int first, mk_ints *dots,
                         mk_ints totals[][MK_PARTS]) {
    int span = first * MK_QUAD / tile.span;
    int64_t group = walk->kblock * (MK_KBLOCK / tile.span) + span;
    int count = tile.join == JOIN_TERMS ? tile.tokens : padded_tokens(tile);
    MK_UNROLL
    for (int t = 0; t < count; t++) {
        mk_ints total = totals[t][part];
        if (tile.join == JOIN_TERMS) {
            if (t % MK_CELL == 0) mk_transpose_cell(dots + t);
            const int8_t *token = walk->x[t];
            /* A scale that is needed several times is cheaper to load again than to keep in a
             * register. */
            if (tile.span < MK_KBLOCK || tile_parts(tile) < MK_PARTS) MK_KEEP_POINTER(token);
            total = join_terms(tile, &superblock->terms[group], part, span, token, dots[t], total);
        } else if (tile.join == JOIN_FOLDED) {
            total = dots[t];
        } else {
            mk_ints scale = MK_CELL > 1 ? superblock->cell_scales[group][part][t % MK_CELL]
                                        : superblock->groups.scales[group][part];
            total =
                tile.join == JOIN_INTEGERS
                    ? mk_add_product(total, dots[t], scale)
                    : (mk_ints)mk_fma(mk_to_floats(dots[t]), (mk_floats)scale, (mk_floats)total);
        }
        MK_KEEP(total);
        totals[t][part] = total;
    }
}

/* Says whether the totals are kept in memory, because the dot products take all the registers. */
MK_INLINE bool totals_in_memory(struct tile tile) {
    return tile.join != JOIN_FOLDED &&
           padded_tokens(tile) * (MK_PARTS + tile_parts(tile)) + (tile.bits ? 6 : 4) > MK_REGISTERS;
}

MK_INLINE void multiply_kblock(struct tile tile, struct superblock *superblock,
                               const struct walk *walk, mk_ints totals[][MK_PARTS]) {
    bool folded = tile.join == JOIN_FOLDED;
    int parts = tile_parts(tile);
    MK_UNROLL
    for (int first = 0; first < MK_QUADS; first += tile.run) {
        MK_UNROLL
        for (int part = 0; part < MK_PARTS; part += parts) {
            mk_ints dots[2][MK_TILE_TOKENS];
            MK_UNROLL
            for (int i = 0; i < parts * padded_tokens(tile); i++)
                dots[i % parts][i / parts] =
                    folded ? totals[i / parts][part + i % parts] : (mk_ints){0};
            multiply_run(tile, superblock, walk, part, first, tile.run, dots);
            MK_UNROLL
            for (int i = 0; i < parts; i++)
                join_dots(tile, superblock, walk, part + i, first, dots[i], totals);
        }
        if (totals_in_memory(tile)) __asm__("" : "+m"(superblock->totals));
    }
}

MK_INLINE const struct mk_q8_superblock *superblock_of(const struct superblock *superblock,
                                                       const void *row) {
    return (const struct mk_q8_superblock *)row +
           (uint64_t)superblock->first_kblock / MK_SUPER_KBLOCKS;
}

/* Says whether the dot products of a whole span of 4-bit codes fit in 16 bits. They do unless
 * most of its activations are near the largest. */
MK_INLINE bool spans_fit(const struct superblock *superblock, const void *const *x,
                         int64_t tokens) {
    int room = INT16_MAX / 2 / 15; /* a span has two 16-bit sums, and a code is at most 15 */
    int signs = 0;
    for (int64_t t = 0; t < tokens; t++) signs |= room - superblock_of(superblock, x[t])->peaks[2];
    return signs >= 0;
}

/* The scales that the end of a super-block needs. As local copies they cannot alias the stores, so
 * they stay in registers from token to token. */
struct ending {
    enum offsets kind;
    int span;
    bool floats;
    uint64_t index; /* of the super-block */
    mk_floats d[MK_PARTS], m[MK_PARTS];
    mk_shorts minimums[MK_SUPERBLOCK / 32][MK_PARTS];
};

MK_INLINE void load_ending(enum offsets kind, int span, bool floats,
                           const struct superblock *superblock, struct ending *ending) {
    ending->kind = kind;
    ending->span = span;
    ending->floats = floats;
    ending->index = (uint64_t)superblock->first_kblock / MK_SUPER_KBLOCKS;
    MK_UNROLL
    for (int part = 0; part < MK_PARTS; part++) {
        ending->d[part] = superblock->groups.d[part];
        ending->m[part] = superblock->groups.m[part];
        MK_UNROLL
        for (int pair = 0; pair < MK_SUPERBLOCK / span / 2; pair++)
            ending->minimums[pair][part] = superblock->groups.minimums[pair][part];
    }
}

/* Applies the super-block's own scales to a token's totals, and adds them to its sums. */
MK_INLINE void finish_token(const struct ending *ending, const struct mk_q8_superblock *token,
                            const mk_ints totals[MK_PARTS], float *sums) {
    const int16_t *code_sums = ending->span == 16 ? token->sums_by_16 : token->sums_by_32;
    int pairs = ending->kind == NO_OFFSETS ? 0 : MK_SUPERBLOCK / ending->span / 2;
    mk_ints offsets[MK_PARTS] = {0};
    if (ending->kind == WHOLE_OFFSETS) memcpy(offsets, totals, sizeof offsets);
    MK_UNROLL
    for (int i = 0; i < pairs * MK_PARTS; i++)
        offsets[i % MK_PARTS] =
            mk_dot_pair(offsets[i % MK_PARTS], ending->minimums[i / MK_PARTS][i % MK_PARTS],
                        code_sums, i / MK_PARTS);
    MK_UNROLL
    for (int64_t part = 0; part < MK_PARTS; part++) {
        mk_ints total = ending->kind == WHOLE_OFFSETS ? offsets[part] : totals[part];
        mk_floats dot = ending->d[part] * (ending->floats ? (mk_floats)total : mk_to_floats(total));
        if (ending->kind == FLOAT_OFFSETS)
            dot = mk_fma(mk_to_floats(offsets[part]), ending->m[part], dot);
        float *sum = sums + part * MK_LANES;
        mk_store_floats(sum, mk_fma(dot, mk_splat(token->scale), mk_load_floats(sum)));
    }
}

MK_INLINE void finish_tokens(enum offsets kind, int span, bool floats,
                             const struct superblock *superblock, const void *const *rows,
                             int64_t tokens, mk_panel_sums *sums) {
    struct ending ending;
    load_ending(kind, span, floats, superblock, &ending);
    for (int64_t t = 0; t < tokens; t++)
        finish_token(&ending, (const struct mk_q8_superblock *)rows[t] + ending.index,
                     superblock->totals[t], sums[t]);
}

static __attribute__((noinline)) void finish_tile(bool floats, const struct superblock *superblock,
                                                  const void *const *rows, int64_t tokens,
                                                  mk_panel_sums *sums) {
#define FINISH(kind, floats)                                                                       \
    (superblock->groups.span == 16                                                                 \
         ? finish_tokens(kind, 16, floats, superblock, rows, tokens, sums)                         \
         : finish_tokens(kind, 32, floats, superblock, rows, tokens, sums))
    if (MK_FACTOR_BITS == 16 && floats) FINISH(FLOAT_OFFSETS, true);
    else if (superblock->groups.offsets == FLOAT_OFFSETS) FINISH(FLOAT_OFFSETS, false);
    else if (superblock->groups.offsets == WHOLE_OFFSETS) FINISH(WHOLE_OFFSETS, false);
    else FINISH(NO_OFFSETS, false);
}

MK_INLINE void multiply_tile(struct tile tile, struct superblock *superblock,
                             const void *const *rows, mk_panel_sums *sums) {
    bool one_level = tile.join == JOIN_TERMS;
    mk_ints in_registers[MK_TILE_TOKENS][MK_PARTS];
    mk_ints(*totals)[MK_PARTS] = totals_in_memory(tile) ? superblock->totals : in_registers;
    struct walk walk;
    walk.codes = superblock->codes;
    walk.plane_stride = superblock->plane_stride;
    walk.table = superblock->table;
    MK_UNROLL
    for (int t = 0; t < padded_tokens(tile); t++) {
        int token = t < tile.tokens ? t : t - 1;
        walk.x[t] = one_level ? ((const struct mk_q8 *)rows[token])[superblock->first_kblock].codes
                              : superblock_of(superblock, rows[token])->codes;
        MK_UNROLL
        for (int64_t part = 0; part < MK_PARTS; part++)
            totals[t][part] =
                one_level ? (mk_ints)mk_load_floats(sums[token] + part * MK_LANES) : (mk_ints){0};
    }

    int64_t kblocks = superblock->kblocks;
    walk.kblock = 0;
    const uint8_t *fetched = tile.shares_fetching ? superblock->fetched : NULL;
    do {
        if (tile.bits)
            mk_prefetch_kblock(tile.shares_fetching ? fetched : walk.codes, walk.plane_stride,
                               tile.bits);
        if (tile.shares_fetching) fetched += superblock->fetch_step;
        multiply_kblock(tile, superblock, &walk, totals);
        if (tile.bits) walk.codes += mk_kblock_bytes(tile.bits);
        MK_UNROLL
        for (int t = 0; t < padded_tokens(tile); t++) {
            walk.x[t] += one_level ? sizeof(struct mk_q8) : MK_KBLOCK;
            MK_KEEP_POINTER(walk.x[t]);
        }
    } while (++walk.kblock < kblocks);

    if (is_like_q4_k(tile) && superblock->groups.offsets == FLOAT_OFFSETS) {
        struct ending ending;
        load_ending(FLOAT_OFFSETS, tile.span, false, superblock, &ending);
        MK_UNROLL
        for (int t = 0; t < tile.tokens; t++)
            finish_token(&ending, (const struct mk_q8_superblock *)rows[t] + ending.index,
                         totals[t], sums[t]);
        return;
    }

    MK_UNROLL
    for (int i = 0; i < tile.tokens * MK_PARTS; i++) {
        int t = i / MK_PARTS;
        int64_t part = i % MK_PARTS;
        if (one_level) {
            mk_store_floats(sums[t] + part * MK_LANES, (mk_floats)totals[t][part]);
            continue;
        }
        mk_ints cell[MK_CELL];
        MK_UNROLL
        for (int j = 0; j < MK_CELL; j++) cell[j] = totals[t - t % MK_CELL + j][part];
        mk_transpose_cell(cell);
        superblock->totals[t][part] = cell[t % MK_CELL];
    }
    if (!one_level) finish_tile(tile.join == JOIN_FLOATS, superblock, rows, tile.tokens, sums);
}

#endif
