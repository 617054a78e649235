/* Integer weights with two levels of scales, on AMX. Each group's scale is multiplied into its
 * weights, and the products are split into a low and a high digit of a byte each. The tiles then
 * sum a whole super-block for each digit, exactly, and only two tiles of sums are stored.
 *
 * A stage is one super-block for one tile of tokens. A tile load waits for every earlier store, and
 * a store for its products. So one digit's sums are stored while the other's are being made, and
 * the vector units finish the stage before. */
#define MK_EXACT_TOTALS
#include "kernels/x86/avx512_vnni.h"

#include "kernels/vector/integer_gemv.h"
#include "kernels/x86/tiles.h"

enum { FEWEST_TOKENS = 11, STEP_LINES = 16, LAG = 2 };

/* How weight * scale is split. The low digit is always unsigned. */
enum digits {
    NIBBLES, /* 4-bit codes times each nibble of an unsigned scale: low + 16 * high */
    BYTES,   /* the 16-bit product: low + 256 * high, with a signed high digit */
};

struct folded {
    mk_bytes low[MK_SUPER_KBLOCKS * MK_QUADS], high[MK_SUPER_KBLOCKS * MK_QUADS];
};

static enum digits digits_for(const struct mk_layout *layout) {
    if (layout->table || layout->scaling == MK_SCALE_SUB_I8) return BYTES;
    return layout->bits <= 4 ? NIBBLES : BYTES;
}

/* The compile-time parameters of folding. */
struct folding {
    struct tile tile;
    enum digits digits;
    bool signed_scales;
};

/* Multiplies either the even or the odd bytes of `values`, whichever `scales` has. `vpmaddubsw`
 * takes its first operand as unsigned. Values with unsigned scales are below 128. */
MK_INLINE mk_shorts products_of(struct folding folding, mk_bytes values, mk_shorts scales) {
    return (mk_shorts)(folding.signed_scales
                           ? _mm512_maddubs_epi16((__m512i)values, (__m512i)scales)
                           : _mm512_maddubs_epi16((__m512i)scales, (__m512i)values));
}

/* Replaces the bytes that `mask` marks with the other byte of the same word of `from`. */
MK_INLINE mk_bytes take_neighbours(mk_shorts into, __mmask64 mask, mk_shorts from) {
    static const int8_t swapped[] = {1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14};
    return (mk_bytes)_mm512_mask_shuffle_epi8((__m512i)into, mask, (__m512i)from,
                                              (__m512i)mk_table(swapped));
}

/* `zero` is subtracted from the values. A multiplication of words multiplies two bytes at once,
 * where each result fits its byte. */
MK_INLINE void fold_lines(struct folding folding, const struct superblock *superblock,
                          uint16_t zero, struct folded *restrict folded) {
    static const int8_t low_bytes[] = {0, -1, 0, -1, 4, -1, 4, -1, 8, -1, 8, -1, 12, -1, 12, -1};
    const __mmask64 even = 0x5555555555555555;
    struct tile tile = folding.tile;
    const uint8_t *codes = superblock->codes;
    int64_t plane_stride = superblock->plane_stride;
    mk_bytes table = superblock->table;
    for (int64_t kblock = 0, end = superblock->kblocks; kblock < end; kblock++) {
        MK_UNROLL
        for (int quad = 0; quad < MK_QUADS; quad++) {
            int64_t line = kblock * MK_QUADS + quad;
            mk_ints scales =
                superblock->groups
                    .scales[kblock * (MK_KBLOCK / tile.span) + quad * MK_QUAD / tile.span][0];
            mk_shorts scale = (mk_shorts)mk_look_up((mk_bytes)scales, mk_table(low_bytes));
            mk_bytes values = unpack(tile.bits, tile.table, codes, plane_stride, table, quad, 0);
            if (folding.digits == NIBBLES) {
                folded->low[line] = (mk_bytes)((mk_shorts)values * (scale & 15));
                folded->high[line] = (mk_bytes)((mk_shorts)values * (scale >> 4));
                continue;
            }
            mk_shorts evens = products_of(folding, values, scale);
            mk_shorts odds = products_of(folding, values, scale << 8);
            if (folding.signed_scales) {
                mk_shorts offset = products_of(folding, (mk_bytes)((mk_shorts){0} + zero), scale);
                evens -= offset;
                odds -= offset;
            }
            folded->low[line] = take_neighbours(evens, ~even, odds);
            folded->high[line] = take_neighbours(odds, even, evens);
        }
        codes += mk_kblock_bytes(tile.bits);
    }
}

MK_INLINE void fold_variant(struct tile tile, const struct mk_layout *layout,
                            const struct superblock *superblock, uint16_t zero,
                            struct folded *folded) {
#define FOLD(digits, signed_scales)                                                                \
    fold_lines((struct folding){tile, digits, signed_scales}, superblock, zero, folded)
    bool narrow = !tile.table && tile.bits <= 4;
    if (layout->scaling == MK_SCALE_SUB_I8) FOLD(BYTES, true);
    else if (!narrow) FOLD(BYTES, false);
    else FOLD(NIBBLES, false);
}

static void fold_superblock(const struct mk_packed *w, const struct superblock *superblock,
                            uint16_t zero, struct folded *folded) {
#define FOLD_CASE(name, bits, table, span, chain)                                                  \
    case mk_variant_##name:                                                                        \
        fold_variant((struct tile){bits, table, span, .tokens = 0}, &w->layout, superblock, zero,  \
                     folded);                                                                      \
        break;
    switch (w->variant) {
        MK_TWO_LEVEL_VARIANTS(FOLD_CASE)
    default: break;
    }
}

/* The compile-time parameters of a loop. */
struct loop {
    enum digits digits;
    enum offsets offsets;
    int span;
};

/* A stage without tokens stands for none, before the first and after the last. */
struct stage {
    const struct superblock *superblock;
    const struct folded *folded;
    const uint8_t *x; /* the first row's super-block */
    struct mk_tile_tokens tokens;
    mk_ints (*dots)[MK_TILE_ROWS]; /* of the low and the high digit */
};

MK_INLINE void finish_row(struct loop loop, const struct stage *stage, const struct ending *ending,
                          int64_t row, const uint8_t *x, mk_panel_sums *sums) {
    if (row < stage->tokens.skipped || row >= stage->tokens.rows) return;
    mk_words high = (mk_words)stage->dots[1][row] << (loop.digits == NIBBLES ? 4 : 8);
    mk_ints total = stage->dots[0][row] + (mk_ints)high;
    finish_token(ending, (const struct mk_q8_superblock *)x, &total, sums[row]);
}

/* A stage's activations serve both digits. They take two of the registers for sums as well, which
 * have the same shape here. A short super-block's missing lines may hold anything, because the
 * activations there are zeros. */
#define MULTIPLY_LOW(i)                                                                            \
    MK_LOAD_X((i)-2, next->x + (int64_t)(i)*MK_LINE, spacing);                                     \
    MK_LOAD_WEIGHTS((i) % 2, next->folded->low + (int64_t)(i)*STEP_LINES);                         \
    MK_MULTIPLY(tdpbsud, 0, (i)-2, (i) % 2)
#define MULTIPLY_HIGH(i)                                                                           \
    MK_LOAD_WEIGHTS((i) % 2, stage->folded->high + (int64_t)(i)*STEP_LINES);                       \
    if (loop.digits == NIBBLES) MK_MULTIPLY(tdpbsud, 1, (i)-2, (i) % 2);                           \
    else MK_MULTIPLY(tdpbssd, 1, (i)-2, (i) % 2)

/* Finishes `before`, multiplies the high digit of `stage`, and the low digit of `next`. */
MK_INLINE void advance(struct loop loop, struct stage before, const struct stage *stage,
                       const struct stage *next, int64_t spacing, mk_panel_sums *sums,
                       struct mk_tile_fetcher *fetcher) {
    struct ending ending;
    load_ending(loop.offsets, loop.span, false, before.superblock, &ending);
    const uint8_t *x = before.x;
    sums += before.tokens.first;
#define FINISH_PAIR(i)                                                                             \
    for (int row = 2 * (i); row < 2 * (i) + 2; row++, x += spacing) {                              \
        MK_KEEP_POINTER(x);                                                                        \
        finish_row(loop, &before, &ending, row, x, sums);                                          \
    }
#define HIGH_STEP(i)                                                                               \
    if (stage->tokens.rows) {                                                                      \
        if ((i) == 0) MK_ZERO_TILE(1);                                                             \
        MULTIPLY_HIGH(i);                                                                          \
        if ((i) == LAG) MK_STORE_TILE(0, stage->dots[0]);                                          \
    }                                                                                              \
    mk_fetch_step(fetcher);                                                                        \
    FINISH_PAIR(i)
#define LOW_STEP(i)                                                                                \
    if (next->tokens.rows) {                                                                       \
        if ((i) == 0) MK_ZERO_TILE(0);                                                             \
        MULTIPLY_LOW(i);                                                                           \
    }                                                                                              \
    if ((i) == LAG && stage->tokens.rows) MK_STORE_TILE(1, stage->dots[1]);                        \
    FINISH_PAIR(4 + (i))
    HIGH_STEP(0)
    HIGH_STEP(1)
    HIGH_STEP(2)
    HIGH_STEP(3)
    LOW_STEP(0)
    LOW_STEP(1)
    LOW_STEP(2)
    LOW_STEP(3)
}

MK_INLINE void multiply_stages(struct loop loop, const struct mk_packed *w, int64_t panel,
                               const void *const *rows, int64_t tokens, mk_panel_sums *sums) {
    enum { DEPTH = 3 }; /* stages in flight */
    struct superblock superblocks[DEPTH];
    struct folded folded[2];
    mk_ints dots[2][2][MK_TILE_ROWS];
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    struct tile tile = {loop.digits == NIBBLES ? 4 : 0, false, loop.span, JOIN_INTEGERS,
                        .tokens = 0};
    float zero = w->layout.zero + (float)value_bias(&w->layout);
    uint16_t taken_off = loop.offsets == NO_OFFSETS ? (uint16_t)zero : 0;
    int64_t spacing = mk_row_spacing(rows, tokens);
    struct stage before = {superblocks, .x = rows[0]};
    struct stage stage = before;
    struct mk_tile_fetcher fetcher = {0};
    for (int i = 0; i < DEPTH; i++) begin_panel(w, &superblocks[i], i ? 0 : tokens, sums);
    if (w->kblocks < 1) return; /* the first turn must begin the super-block that `before` names */
    mk_shape_tiles(tokens, MK_LINE);
    for (int64_t index = 0, t = 0, turn = 0; turn < 2 || before.tokens.rows; turn++) {
        struct superblock *superblock = &superblocks[(uint64_t)index % DEPTH];
        struct stage next = {superblocks, &folded[index & 1], rows[0], .dots = dots[turn & 1]};
        if (index * MK_SUPER_KBLOCKS < w->kblocks) {
            if (t == 0) {
                begin_superblock(tile, w, panel, index * MK_SUPER_KBLOCKS, zero, &cursor,
                                 superblock);
                fold_superblock(w, superblock, taken_off, &folded[index & 1]);
                fetcher = mk_fetcher_for(w, superblock->codes, tokens, 4);
            }
            next.superblock = superblock;
            next.tokens = mk_tile_at(t, tokens);
            next.x = (const uint8_t *)superblock_of(superblock, rows[next.tokens.first]);
            t = t + MK_TILE_ROWS < tokens ? t + MK_TILE_ROWS : 0;
            index += t == 0;
        }
        advance(loop, before, &stage, &next, spacing, sums, &fetcher);
        before = stage;
        stage = next;
    }
}

/* A zero that is a whole number is subtracted while folding, which leaves no offsets. */
static void multiply_tiles(const struct mk_packed *w, int64_t panel, const void *const *x,
                           int64_t tokens, mk_panel_sums *sums) {
#define LOOP(digits, offsets)                                                                      \
    (w->layout.group == 16                                                                         \
         ? multiply_stages((struct loop){digits, offsets, 16}, w, panel, x, tokens, sums)          \
         : multiply_stages((struct loop){digits, offsets, 32}, w, panel, x, tokens, sums))
    float zero = w->layout.zero + (float)value_bias(&w->layout);
    enum digits digits = digits_for(&w->layout);
    if (offsets_for(&w->layout, zero, false) != FLOAT_OFFSETS) LOOP(BYTES, NO_OFFSETS);
    else if (digits == BYTES) LOOP(BYTES, FLOAT_OFFSETS);
    else LOOP(NIBBLES, FLOAT_OFFSETS);
}

/* Few tokens go to vectors. The level below adds up a super-block of wide codes or table values as
 * floats, which can round. Those get a copy of its loops that keeps integers, as the tiles do. */
MK_INLINE void multiply(struct mk_variant variant, const struct mk_packed *w, int64_t panel,
                        const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    if (tokens >= FEWEST_TOKENS) multiply_tiles(w, panel, x, tokens, sums);
    else if (is_wide(variant)) multiply_packed(tile_for(variant), w, panel, x, tokens, sums);
    else mk_multiply_avx512_vnni(w, panel, x, tokens, sums);
}

#ifdef MK_ROLLED
static void any_variant(const struct mk_packed *w, int64_t panel, const void *const *x,
                        int64_t tokens, mk_panel_sums *sums) {
    multiply(mk_variants[w->variant], w, panel, x, tokens, sums);
}
#define KERNEL_OF(name) any_variant
#else
#define DEFINE_KERNEL(name, ...)                                                                   \
    static void amx_##name(const struct mk_packed *w, int64_t panel, const void *const *x,         \
                           int64_t tokens, mk_panel_sums *sums) {                                  \
        multiply((struct mk_variant){__VA_ARGS__, true}, w, panel, x, tokens, sums);               \
    }
MK_TWO_LEVEL_VARIANTS(DEFINE_KERNEL)
#define KERNEL_OF(name) amx_##name
#endif

void mk_two_level_kernels_amx(struct mk_kernels *kernels) {
#define SET_KERNEL(name, ...)                                                                      \
    kernels->integer[mk_variant_##name] = mk_tile_kernel(KERNEL_OF(name), MK_FORM_SUPERBLOCKS,     \
                                                         mk_probe_integer_tiles, FEWEST_TOKENS);
    MK_TWO_LEVEL_VARIANTS(SET_KERNEL)
}
