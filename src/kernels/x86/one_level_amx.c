/* Integer weights with one level of scales, on AMX. Weights and activations both change scale with
 * every span, so each product's sums leave their tile, and are scaled as the vector kernel scales
 * them. That gives its bits, so it takes the batches that are too small for tiles.
 *
 * A stage is eight spans for one tile of tokens. A tile load waits for every earlier store, and a
 * store for its product. So a span is stored two products after its own, and scaled two later
 * still, in one pipeline that runs through all stages. */
#include "kernels/x86/avx512_vnni.h"

#include "kernels/vector/integer_tile.h"
#include "kernels/x86/tiles.h"

enum { FEWEST_TOKENS = MK_TILE_ROWS, STAGE_SPANS = 8 };

/* Adding this to a small integer's bits gives the float CARRIER + integer. */
#define CARRIER 0x1.8p23F

struct stage {
    const struct terms *terms;
    const mk_bytes *lines;
    const struct mk_q8 *x; /* the first token's */
    int64_t spans;
    mk_floats *totals;
};

/* The compile-time parameters of a loop. If it is `centred`, the zero has been subtracted from the
 * weights, and each span's `minimums` are its scales times -CARRIER. */
struct loop {
    int span;
    bool centred;
};

/* Centring halves the float operations. It keeps the bits if the vector kernel's product of scale,
 * zero and the activations' sum is exact, and so is the scale's with CARRIER. That sum has 12
 * bits, an f16 has 11, and the other short scales have at most 8. */
static bool can_centre(const struct mk_layout *layout) {
    if (layout->offset != MK_OFFSET_NONE || mk_is_two_level(layout)) return false;
    if (layout->scaling == MK_SCALE_F32 || layout->zero != (float)(int)layout->zero) return false;
    if (layout->values == MK_SIGNED) return layout->zero == 0;
    int zero = (int)layout->zero;
    return zero >= 0 && (layout->scaling == MK_SCALE_F16 ? (zero & (zero - 1)) == 0 : zero <= 16);
}

/* Returns false if a scale is so large that its product with CARRIER might overflow. */
MK_INLINE bool centre_terms(struct terms *terms, int64_t count) {
    __m512i largest = _mm512_setzero_si512();
    for (int64_t i = 0; i < count; i++) {
        largest = _mm512_max_epi32(largest, (__m512i)((mk_ints)terms[i].scales[0] & INT32_MAX));
        terms[i].minimums[0] = terms[i].scales[0] * -CARRIER;
    }
    return !_mm512_cmpgt_epi32_mask(largest, (__m512i)mk_splat(0x1p100F));
}

MK_INLINE void unpack_lines(int bits, bool has_table, uint8_t zero, struct superblock *superblock) {
    int64_t plane_stride = superblock->plane_stride;
    mk_bytes table = superblock->table - zero;
    const uint8_t *codes = superblock->codes;
    for (int64_t kblock = 0, end = superblock->kblocks; kblock < end; kblock++) {
        mk_bytes lines[MK_QUADS];
        MK_UNROLL
        for (int quad = 0; quad < MK_QUADS; quad++)
            lines[quad] = unpack(bits, has_table, codes, plane_stride, table, quad, 0);
        MK_UNROLL
        for (int quad = 0; quad < MK_QUADS; quad++)
            superblock->values[kblock][0][quad] = has_table ? lines[quad] : lines[quad] - zero;
        codes += mk_kblock_bytes(bits);
    }
}

static void unpack_superblock(const struct mk_layout *layout, uint8_t zero,
                              struct superblock *superblock) {
    switch (layout->table ? 0 : layout->bits) {
    case 0: unpack_lines(4, true, zero, superblock); break;
    case 2: unpack_lines(2, false, zero, superblock); break;
    case 3: unpack_lines(3, false, zero, superblock); break;
    case 4: unpack_lines(4, false, zero, superblock); break;
    case 5: unpack_lines(5, false, zero, superblock); break;
    case 6: unpack_lines(6, false, zero, superblock); break;
    default: unpack_lines(8, false, zero, superblock);
    }
}

MK_INLINE const struct mk_q8 *kblock_of(struct loop loop, const struct stage *stage,
                                        uint64_t span) {
    return stage->x + span * loop.span / MK_KBLOCK;
}

MK_INLINE void scale_span(struct loop loop, const struct stage *stage, int span, int64_t spacing,
                          const mk_ints dots[MK_TILE_ROWS], mk_floats totals[MK_TILE_ROWS]) {
    if (span >= stage->spans) return;
    struct terms terms = {{stage->terms[span].scales[0]}, {stage->terms[span].minimums[0]}};
    const int8_t *x = kblock_of(loop, stage, span)->codes;
    MK_UNROLL
    for (int t = 0; t < MK_TILE_ROWS; t++, x += spacing) {
        MK_KEEP_POINTER(x);
        if (loop.centred) {
            mk_floats carried = (mk_floats)(dots[t] + (mk_ints)mk_splat(CARRIER));
            mk_floats sum = mk_fma(carried, terms.scales[0], terms.minimums[0]);
            totals[t] = mk_fma(sum, mk_splat(((const struct mk_q8 *)x)->scale), totals[t]);
        } else {
            totals[t] = (mk_floats)join_terms((struct tile){.span = loop.span}, &terms, 0, span % 2,
                                              x, dots[t], (mk_ints)totals[t]);
        }
        MK_KEEP(totals[t]);
    }
}

/* A short stage repeats its first span, and leaves the sums unused. */
#define MULTIPLY_SPAN(stage, i)                                                                    \
    do {                                                                                           \
        uint64_t span = (i) < (stage).spans ? (i) : 0;                                             \
        MK_ZERO_TILE((i) % 4);                                                                     \
        MK_LOAD_X((i) % 2, kblock_of(loop, &(stage), span)->codes + span * loop.span % MK_KBLOCK,  \
                  spacing);                                                                        \
        MK_LOAD_WEIGHTS((i) % 2, (stage).lines + span * loop.span / MK_QUAD);                      \
        if (loop.centred) MK_MULTIPLY(tdpbssd, (i) % 4, (i) % 2, (i) % 2);                         \
        else MK_MULTIPLY(tdpbsud, (i) % 4, (i) % 2, (i) % 2);                                      \
    } while (0)

#define STORE_SPAN(i) MK_STORE_TILE((i) % 4, dots[(i) % 4])

MK_INLINE void fill_pipeline(struct loop loop, struct stage first, int64_t spacing,
                             mk_ints dots[4][MK_TILE_ROWS]) {
    MULTIPLY_SPAN(first, 0);
    MULTIPLY_SPAN(first, 1);
    MULTIPLY_SPAN(first, 2);
    MULTIPLY_SPAN(first, 3);
    STORE_SPAN(0);
    STORE_SPAN(1);
}

/* Finishes a stage whose first half has been multiplied, and takes the next one that far. */
MK_INLINE void run_stage(struct loop loop, struct stage stage, struct stage next, int64_t spacing,
                         mk_ints dots[4][MK_TILE_ROWS], struct mk_tile_fetcher *fetcher) {
    mk_floats totals[MK_TILE_ROWS];
    MK_UNROLL
    for (int t = 0; t < MK_TILE_ROWS; t++) totals[t] = stage.totals[t];
#define STEP(i, multiplied)                                                                        \
    MULTIPLY_SPAN(multiplied, ((i) + 4) % STAGE_SPANS);                                            \
    STORE_SPAN((i) + 2);                                                                           \
    mk_fetch_step(fetcher);                                                                        \
    scale_span(loop, &stage, i, spacing, dots[(i) % 4], totals)
    STEP(0, stage);
    STEP(1, stage);
    STEP(2, stage);
    STEP(3, stage);
    STEP(4, next);
    STEP(5, next);
    STEP(6, next);
    STEP(7, next);
    MK_UNROLL
    for (int t = 0; t < MK_TILE_ROWS; t++) stage.totals[t] = totals[t];
}

/* Returns false if it has given up, because a scale does not suit centring. */
MK_INLINE bool multiply_stages(struct loop loop, const struct mk_packed *w, int64_t panel,
                               const void *const *rows, int64_t tokens, mk_panel_sums *sums) {
    struct superblock superblocks[2];
    mk_ints dots[4][MK_TILE_ROWS];
    mk_floats totals[MK_MAX_TOKENS];
    struct mk_scale_cursor cursor = mk_panel_scales(w, panel);
    struct tile tile = {.span = loop.span, .join = JOIN_TERMS};
    float zero = w->layout.zero + (float)value_bias(&w->layout);
    int64_t spacing = mk_row_spacing(rows, tokens);
    struct stage stage = {0};
    struct mk_tile_fetcher fetcher = {0};
    begin_panel(w, &superblocks[0], mk_round_up(tokens, MK_TILE_ROWS), (mk_panel_sums *)totals);
    begin_panel(w, &superblocks[1], 0, sums);
    mk_shape_tiles(tokens, loop.span);
    for (int64_t kblock = 0; kblock < w->kblocks; kblock += MK_SUPER_KBLOCKS) {
        struct superblock *superblock = &superblocks[kblock / MK_SUPER_KBLOCKS % 2];
        begin_superblock(tile, w, panel, kblock, zero, &cursor, superblock);
        int64_t spans = superblock->kblocks * (MK_KBLOCK / loop.span);
        if (loop.centred && !centre_terms(superblock->terms, spans)) return false;
        unpack_superblock(&w->layout, loop.centred ? (uint8_t)zero : 0, superblock);
        fetcher = mk_fetcher_for(w, superblock->codes, tokens, MK_SUPERBLOCK / loop.span);
        for (int64_t first = 0; first < spans; first += STAGE_SPANS)
            for (int64_t t = 0; t < tokens; t += MK_TILE_ROWS) {
                int64_t place = first * loop.span / MK_KBLOCK;
                const struct mk_q8 *x = rows[mk_tile_at(t, tokens).first];
                struct stage next = {superblock->terms + first, superblock->values[place][0],
                                     x + kblock + place, spans - first, totals + t};
                if (stage.x) run_stage(loop, stage, next, spacing, dots, &fetcher);
                else fill_pipeline(loop, next, spacing, dots);
                stage = next;
            }
    }
    if (stage.x) run_stage(loop, stage, stage, spacing, dots, &fetcher);
    for (int64_t t = 0; t < tokens; t += MK_TILE_ROWS) {
        struct mk_tile_tokens at = mk_tile_at(t, tokens);
        memcpy(sums[at.first], totals + t, MK_TILE_ROWS * sizeof *sums);
    }
    return true;
}

/* A tile costs the same however few of its rows are new. */
static bool fills_tiles(int64_t tokens) {
    return tokens >= 12 * mk_ceil_div(tokens, MK_TILE_ROWS) + 4;
}

MK_INLINE void multiply(int span, const struct mk_packed *w, int64_t panel, const void *const *x,
                        int64_t tokens, mk_panel_sums *sums) {
    if (!fills_tiles(tokens)) mk_multiply_avx512_vnni(w, panel, x, tokens, sums);
    else if (!can_centre(&w->layout) ||
             !multiply_stages((struct loop){span, true}, w, panel, x, tokens, sums))
        multiply_stages((struct loop){span, false}, w, panel, x, tokens, sums);
}

static void tiles_by_16(const struct mk_packed *w, int64_t panel, const void *const *x,
                        int64_t tokens, mk_panel_sums *sums) {
    multiply(16, w, panel, x, tokens, sums);
}

static void tiles_by_32(const struct mk_packed *w, int64_t panel, const void *const *x,
                        int64_t tokens, mk_panel_sums *sums) {
    multiply(32, w, panel, x, tokens, sums);
}

void mk_one_level_kernels_amx(struct mk_kernels *kernels) {
    for (int i = 0; i < MK_VARIANT_COUNT; i++)
        if (!mk_variants[i].two_level)
            kernels->integer[i] =
                mk_tile_kernel(mk_variants[i].span == 16 ? tiles_by_16 : tiles_by_32,
                               MK_FORM_KBLOCKS, mk_probe_integer_tiles, FEWEST_TOKENS);
}
