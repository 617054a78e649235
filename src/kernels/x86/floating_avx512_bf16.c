/* `vdpbf16ps` multiplies a line by one pair of a token's activations. BF16 weights are read where
 * they are. The first tile converts FP8, and leaves it in the L1 cache for the other tiles. Every
 * tile sums a block's even and odd lines separately and in order, so all give the same bits. */
#if !defined(MK_SIMDE) && !defined(__AVX512BF16__)
#error "compile with -mavx512bf16"
#endif

#include "kernels/x86/bf16_lines.h"

#include "kernels/vector/bf16_walk.h"

/* It is assembly because gcc would broadcast the pair with a separate instruction. */
MK_INLINE mk_floats dot(mk_floats sum, mk_shorts line, const uint16_t *pair) {
#ifdef MK_SIMDE
    return _mm512_dpbf16_ps(sum, (__m512bh)line,
                            (__m512bh)_mm512_set1_epi32((int)mk_load_u32(pair)));
#else
    typedef const uint32_t __attribute__((may_alias)) any_word;
    __asm__("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(line), "m"(*(any_word *)pair));
    return sum;
#endif
}

/* Converted FP8, laid out as BF16 weights are. */
typedef mk_shorts converted_block[PLANES][MK_SUPER_KBLOCKS][PLANE_LINES];

/* `first` says that no tile has read this block yet. */
MK_INLINE void multiply_tile(enum mk_values kind, int tokens, const struct block *given, bool first,
                             converted_block converted, const void *const *rows,
                             mk_panel_sums *sums) {
    const struct block block = *given; /* a local copy cannot alias the stores */
    const uint16_t *x[MK_FLOAT_TOKENS];
    mk_floats partial[MK_FLOAT_TOKENS][2];
    MK_UNROLL
    for (int t = 0; t < tokens; t++) {
        x[t] = block_activations(&block, rows[t]);
        partial[t][0] = partial[t][1] = (mk_floats){0};
    }
    int64_t kblock = 0;
    do {
        if (first) prefetch_kblock(kind, &block, kblock);
        MK_UNROLL
        for (int64_t i = 0; i < KBLOCK_LINES; i++) {
            mk_shorts line = load_line(kind, &block, kblock, i);
            if (kind == MK_FLOAT8 && tokens > MK_FLOAT_TOKENS / 2)
                converted[i / PLANE_LINES][kblock][i % PLANE_LINES] = line;
            MK_UNROLL
            for (int t = 0; t < tokens; t++)
                partial[t][i % 2] = dot(partial[t][i % 2], line, x[t] + 2 * i);
        }
        MK_UNROLL
        for (int t = 0; t < tokens; t++) {
            x[t] += MK_KBLOCK;
            MK_KEEP_POINTER(x[t]);
        }
    } while (++kblock < block.kblocks);
    MK_UNROLL
    for (int t = 0; t < tokens; t++) add_scaled(given, 0, partial[t][0] + partial[t][1], sums[t]);
}

static __attribute__((noinline)) void tile_of_bf16(const struct block *block, bool first,
                                                   const void *const *x, int64_t tokens,
                                                   mk_panel_sums *sums) {
#define BF16_TILE(n) multiply_tile(MK_BFLOAT16, n, block, first, NULL, x, sums)
    MK_SWITCH_TILE(tokens, 1, MK_FLOAT_TOKENS, BF16_TILE)
}

/* Only a tile that is more than half full can have another after it, so only those store. */
static __attribute__((noinline)) void tile_of_fp8(const struct block *block,
                                                  converted_block converted, const void *const *x,
                                                  int64_t tokens, mk_panel_sums *sums) {
#define FP8_TILE(n) multiply_tile(MK_FLOAT8, n, block, true, converted, x, sums)
    MK_SWITCH_TILE(tokens, 1, MK_FLOAT_TOKENS, FP8_TILE)
}

static void multiply_block(const struct mk_packed *w, const struct block *block,
                           const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    converted_block converted;
    struct block warm = *block;
    int64_t done = mk_even_tile(tokens, MK_FLOAT_TOKENS);
    if (block->kind == MK_FLOAT8) {
        tile_of_fp8(block, converted, x, done, sums);
        warm.codes = (const uint8_t *)converted;
        warm.plane_stride = sizeof converted[0];
    } else {
        tile_of_bf16(block, true, x, done, sums);
    }
    struct mk_fetcher fetcher = {kblock_at(block->kind, block, block->kblocks), 0};
    for (int64_t t = done, count = 0; t < tokens; t += count) {
        count = mk_even_tile(tokens - t, MK_FLOAT_TOKENS);
        mk_fetch_part(&fetcher, w, block->kblocks, count, tokens - done);
        tile_of_bf16(&warm, false, x + t, count, sums + t);
    }
}

static int64_t probe(int64_t rounds) {
    static const uint16_t pair[2] __attribute__((aligned(4)));
    MK_PROBE(rounds, mk_floats, sum = dot(sum, (mk_shorts)operand, pair));
    return rounds * MK_PROBE_SUMS * 2 * MK_LANES;
}

void mk_kernels_init_avx512_bf16(struct mk_kernels *kernels) {
    kernels->bf16 =
        (struct mk_cpu_kernel){multiply_bf16, MK_FLOAT_TOKENS, MK_FORM_BF16, .probe = probe};
    kernels->pack[MK_FORM_BF16] = pack_bf16;
}
