/* `bfmmla` multiplies two tokens by two rows over four columns. A block is first arranged that way
 * in the L1 cache. An odd token is paired with itself, so that it too gets this instruction's
 * rounding, which is not that of `fmla`. */
#ifndef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#error "compile with -march=armv8.2-a+dotprod+i8mm+bf16"
#endif

#include "kernels/arm/neon.h"

#include "kernels/vector/bf16_walk.h"

/* A pair of tokens takes eight registers for its sums. */
enum { TILE_PAIRS = 3, TILE_TOKENS = 2 * TILE_PAIRS, ROW_PAIRS = MK_PANEL / 2 };

typedef mk_shorts arranged_quad[ROW_PAIRS];

/* It is assembly because compilers disagree on the intrinsics' types. */
MK_INLINE mk_floats multiply_cell(mk_floats sums, mk_shorts tokens, mk_shorts rows) {
    __asm__("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(tokens), "w"(rows));
    return sums;
}

MK_INLINE mk_shorts convert_fp8(uint8x8_t bytes) {
    mk_shorts codes = vmovl_u8(bytes);
    mk_shorts magnitudes = codes & 0x7F;
    /* The table has bytes, so each lane looks up its two. Those past its end give zero. */
    mk_bytes places = (mk_bytes)(magnitudes * 0x0202 + 0x0100);
    mk_shorts subnormal = (mk_shorts)mk_look_up((mk_bytes)(mk_shorts){FP8_SUBNORMALS}, places);
    mk_shorts normal = (magnitudes << FP8_SHIFT | FP8_BIAS) & (mk_shorts)(magnitudes >= 8);
    return normal | subnormal | (codes & 0x80) << 8;
}

MK_INLINE uint32x4_t load_part(enum mk_values kind, const uint8_t *line, int64_t part) {
    if (kind == MK_BFLOAT16) return (uint32x4_t)mk_load_bytes(line + part * MK_VECTOR_BYTES);
    return (uint32x4_t)convert_fp8(vld1_u8(line + part * MK_VECTOR_BYTES / 2));
}

MK_INLINE void arrange(enum mk_values kind, struct block block, arranged_quad *quads) {
    for (int64_t kblock = 0; kblock < block.kblocks; kblock++) {
        prefetch_kblock(kind, &block, kblock);
        for (int64_t line = 0; line < KBLOCK_LINES; line += 2, quads++) {
            MK_UNROLL
            for (int64_t part = 0; part < MK_PARTS; part++) {
                uint32x4_t first = load_part(kind, line_at(kind, &block, kblock, line), part);
                uint32x4_t second = load_part(kind, line_at(kind, &block, kblock, line + 1), part);
                (*quads)[2 * part] = (mk_shorts)vzip1q_u32(first, second);
                (*quads)[2 * part + 1] = (mk_shorts)vzip2q_u32(first, second);
            }
        }
    }
}

MK_INLINE void multiply_tile(int pairs, const struct block *block, arranged_quad *quads,
                             const void *const *rows, int64_t tokens, mk_panel_sums *sums) {
    const uint16_t *x[TILE_TOKENS];
    mk_floats cells[TILE_PAIRS][ROW_PAIRS];
    MK_UNROLL
    for (int t = 0; t < 2 * pairs; t++)
        x[t] = block_activations(block, rows[mk_min(t, tokens - 1)]);
    MK_UNROLL
    for (int i = 0; i < pairs * ROW_PAIRS; i++)
        cells[i / ROW_PAIRS][i % ROW_PAIRS] = (mk_floats){0};
    for (int64_t quad = 0; quad < block->kblocks * MK_QUADS; quad++) {
        mk_shorts both[TILE_PAIRS];
        MK_UNROLL
        for (int64_t pair = 0; pair < pairs; pair++)
            both[pair] = vcombine_u16(vld1_u16(x[2 * pair] + quad * MK_QUAD),
                                      vld1_u16(x[2 * pair + 1] + quad * MK_QUAD));
        MK_UNROLL
        for (int i = 0; i < ROW_PAIRS * pairs; i++)
            cells[i % pairs][i / pairs] =
                multiply_cell(cells[i % pairs][i / pairs], both[i % pairs], quads[quad][i / pairs]);
    }
    MK_UNROLL
    for (int64_t i = 0; i < (int64_t)pairs * MK_PARTS; i++) {
        int64_t t = i / MK_PARTS * 2;
        int64_t part = i % MK_PARTS;
        uint64x2_t low = (uint64x2_t)cells[t / 2][2 * part];
        uint64x2_t high = (uint64x2_t)cells[t / 2][2 * part + 1];
        add_scaled(block, part, (mk_floats)vzip1q_u64(low, high), sums[t]);
        if (t + 1 < tokens) add_scaled(block, part, (mk_floats)vzip2q_u64(low, high), sums[t + 1]);
    }
}

static void multiply_block(const struct mk_packed *w, const struct block *block,
                           const void *const *x, int64_t tokens, mk_panel_sums *sums) {
    arranged_quad quads[MK_SUPER_KBLOCKS * MK_QUADS];
    if (block->kind == MK_FLOAT8) arrange(MK_FLOAT8, *block, quads);
    else arrange(MK_BFLOAT16, *block, quads);
    struct mk_fetcher fetcher = {kblock_at(block->kind, block, block->kblocks), 0};
    for (int64_t t = 0; t < tokens; t += TILE_TOKENS) {
        int64_t count = mk_min(TILE_TOKENS, tokens - t);
        if (tokens > TILE_TOKENS) mk_fetch_part(&fetcher, w, block->kblocks, count, tokens);
#define TILE(pairs) multiply_tile(pairs, block, quads, x + t, count, sums + t)
        MK_SWITCH_TILE((count + 1) / 2, 1, TILE_PAIRS, TILE)
    }
}

static int64_t probe(int64_t rounds) {
    MK_PROBE(rounds, mk_floats, sum = multiply_cell(sum, (mk_shorts)operand, (mk_shorts)operand));
    return rounds * MK_PROBE_SUMS * MK_LANES * MK_QUAD;
}

void mk_kernels_init_i8mm_bf16(struct mk_kernels *kernels) {
    kernels->bf16 =
        (struct mk_cpu_kernel){multiply_bf16, TILE_TOKENS, MK_FORM_BF16, .probe = probe};
    kernels->pack[MK_FORM_BF16] = pack_bf16;
}
