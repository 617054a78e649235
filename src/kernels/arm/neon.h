/* NEON with the dot-product extension, for the kernels in kernels/vector. A panel is four vectors.
 */
#ifndef MK_KERNELS_ARM_NEON_H
#define MK_KERNELS_ARM_NEON_H

#ifndef __ARM_FEATURE_DOTPROD
#error "compile with -march=armv8.2-a+dotprod"
#endif

#include <arm_neon.h>

enum { MK_LANES = 4, MK_HALF_LANES = 8, MK_REGISTERS = 32 };
enum { MK_SHIFTS_BYTES = 1, MK_UNSIGNED_DOTS = 0, MK_FACTOR_BITS = 32 };
#define MK_VECTOR_REGISTER "w"

/* A token takes four registers for its totals and two for a K-block's activations. A fourth token
 * leaves no register to spare, but smmla takes tokens in pairs and so needs it. */
#ifdef MK_CELL
enum { MK_TILE_TOKENS = 4 };
#else
enum { MK_TILE_TOKENS = 3 };
#endif
enum { MK_GEMV_TOKENS = 3, MK_TILE_DOTS = 4 };
enum { MK_GEMV_FLOAT_TOKENS = 2, MK_FLOAT_TOKENS = 3 };

#include "kernels/vector/dots.h"

/* sum += a times one lane of b. The lane is a constant once this is inlined. It is assembly because
 * with intrinsics, compilers load or copy each lane separately. */
#define MK_BY_LANE(instruction, lane, sum, a, b)                                                   \
    switch (lane) {                                                                                \
    case 0: __asm__(instruction "[0]" : "+w"(sum) : "w"(a), "w"(b)); break;                        \
    case 1: __asm__(instruction "[1]" : "+w"(sum) : "w"(a), "w"(b)); break;                        \
    case 2: __asm__(instruction "[2]" : "+w"(sum) : "w"(a), "w"(b)); break;                        \
    default: __asm__(instruction "[3]" : "+w"(sum) : "w"(a), "w"(b));                              \
    }

MK_INLINE mk_floats mk_splat(float value) { return vdupq_n_f32(value); }

MK_INLINE mk_floats mk_fma(mk_floats a, mk_floats b, mk_floats sum) { return vfmaq_f32(sum, a, b); }

MK_INLINE mk_floats mk_fma_by(mk_floats a, const float *x, int64_t index, mk_floats sum) {
    float32x4_t four = mk_load_floats(x + index / 4 * 4);
    MK_BY_LANE("fmla %0.4s, %1.4s, %2.s", index % 4, sum, a, four);
    return sum;
}

MK_INLINE mk_floats mk_at_most(float limit, mk_floats values) {
    return vminq_f32(mk_splat(limit), values);
}

MK_INLINE mk_floats mk_at_least(float limit, mk_floats values) {
    return vmaxq_f32(mk_splat(limit), values);
}

MK_INLINE mk_halves mk_widen_u8_to_halves(const uint8_t *panel, int64_t part) {
    uint8x16_t bytes = mk_load_bytes(panel);
    return (mk_halves)(part / 2 ? vmovl_high_u8(bytes) : vmovl_u8(vget_low_u8(bytes)));
}

MK_INLINE mk_words mk_widen_u16(mk_halves halves, int64_t part) {
    uint16x8_t all = (uint16x8_t)halves;
    return part % 2 ? vmovl_high_u16(all) : vmovl_u16(vget_low_u16(all));
}

MK_INLINE mk_ints mk_widen_u8(const uint8_t *panel, int64_t part) {
    return (mk_ints)mk_widen_u16(mk_widen_u8_to_halves(panel, part), part);
}

MK_INLINE mk_ints mk_widen_i8(const uint8_t *panel, int64_t part) {
    int8x16_t bytes = (int8x16_t)mk_load_bytes(panel);
    int16x8_t all = part / 2 ? vmovl_high_s8(bytes) : vmovl_s8(vget_low_s8(bytes));
    return part % 2 ? vmovl_high_s16(all) : vmovl_s16(vget_low_s16(all));
}

MK_INLINE mk_floats mk_widen_f16(mk_halves halves, int64_t part) {
    float16x8_t all = vreinterpretq_f16_s16(halves);
    return part % 2 ? vcvt_high_f32_f16(all) : vcvt_f32_f16(vget_low_f16(all));
}

MK_INLINE mk_bytes mk_table(const int8_t *values) { return mk_load_bytes(values); }

MK_INLINE mk_bytes mk_look_up(mk_bytes table, mk_bytes codes) { return vqtbl1q_u8(table, codes); }

/* Loads the half of a K-block's activations that holds a quad. */
MK_INLINE int8x16_t mk_load_quads(const int8_t *kblock, int64_t quad) {
    return (int8x16_t)mk_load_bytes(kblock + quad / 4 * MK_VECTOR_BYTES);
}

MK_INLINE mk_ints mk_dot(mk_ints sum, mk_bytes weights, const int8_t *kblock, int64_t quad) {
    int8x16_t quads = mk_load_quads(kblock, quad);
    MK_BY_LANE("sdot %0.4s, %1.16b, %2.4b", quad % 4, sum, weights, quads);
    return sum;
}

MK_INLINE mk_ints mk_bare_dot(mk_ints sum, mk_ints operand) {
#ifdef MK_CELL
    return vmmlaq_s32(sum, (int8x16_t)operand, (int8x16_t)operand);
#else
    return vdotq_s32(sum, (int8x16_t)operand, (int8x16_t)operand);
#endif
}

MK_INLINE mk_ints mk_add_product(mk_ints sum, mk_ints a, mk_ints b) { return vmlaq_s32(sum, a, b); }

MK_INLINE mk_shorts mk_pair(mk_ints first, mk_ints second) {
    return vuzp1q_u16((uint16x8_t)first, (uint16x8_t)second);
}

MK_INLINE mk_ints mk_dot_pair(mk_ints sum, mk_shorts numbers, const int16_t *x, int64_t pair) {
    int16x4_t four = vld1_s16(x + pair / 2 * 4);
    int16x8_t both = (int16x8_t)numbers;
    if (pair % 2)
        return vmlal_high_lane_s16(vmlal_lane_s16(sum, vget_low_s16(both), four, 2), both, four, 3);
    return vmlal_high_lane_s16(vmlal_lane_s16(sum, vget_low_s16(both), four, 0), both, four, 1);
}

mk_packer mk_quantize_neon, mk_quantize_superblock_neon;
mk_panel_kernel mk_panel_integer_neon;

#endif
