/* The compute layouts. Record::decode() turns a record into fragments in registers, and with
 * pack.cu it is the only code that knows a format.
 *
 * A record holds 16 bytes of codes for each lane in turn, as often as its width needs, and then its
 * scales. A lane has rows g and g + 8, so a word of scales has one half for each. Two levels of
 * scales end with the f16 factors d and m of each g. */
#ifndef MK_GPU_CUDA_LAYOUTS_CUH
#define MK_GPU_CUDA_LAYOUTS_CUH

#include "gpu/cuda/codes.cuh"

template <mk_cuda_codes CODE_KIND, int CODE_BITS, mk_cuda_scales SCALE_KIND> struct Layout {
    using Pairs = Codes<CODE_KIND, CODE_BITS>;
    static constexpr mk_cuda_codes CODES = CODE_KIND;
    static constexpr mk_cuda_scales SCALES = SCALE_KIND;
    static constexpr int BITS = CODE_BITS;
    static constexpr int FRAGMENTS = CODES == MK_CUDA_BF16 ? 4 : 8;
    static constexpr int WORDS = FRAGMENTS * BITS / 4; /* of codes, for each lane */
    static constexpr int CODE_BYTES = WORDS * 4 * MK_GPU_LANES;
    static constexpr int MAX_BYTES = CODE_BYTES + (SCALES == MK_CUDA_UNSCALED ? 0 : 256);
    static constexpr bool TWO_LEVELS = SCALES >= MK_CUDA_SUB_BYTES;

    /* Codes that are not centred meet their scale while they are still tiny. A scale that undid all
     * of that would overflow, so weights come out 2^32 times too small, and the factor mends it. */
    static constexpr bool CENTERS = CODES == MK_CUDA_INT && SCALES != MK_CUDA_SYMMETRIC;
    static constexpr float UNIT = CENTERS || CODES == MK_CUDA_BF16 ? 1 : 0x1p32F;
};

#define LAYOUT_OF(name, ...) using layout_##name = Layout<__VA_ARGS__>;
MK_CUDA_LAYOUTS(LAYOUT_OF)

/* Calls body(layout) with the type that a matrix's number stands for. */
template <class Body> INLINE void with_layout(int layout, const Body &body) {
#define LAYOUT_CASE(name, ...)                                                                     \
    case mk_cuda_layout_##name: body(layout_##name()); break;
    switch (layout) { MK_CUDA_LAYOUTS(LAYOUT_CASE) }
}

/* What a half of a lane's 32 columns is multiplied by, and what is then added. */
struct ScalePairs {
    u32 scales, offsets;
};

/* A lane's part of one record. */
template <class L> struct Record {
    u32 codes[L::WORDS];
    u32 scales, factors[2];

    template <bool FROM_GLOBAL> METHOD void load(const mk_cuda_matrix &m, const uint8_t *record) {
        int lane = lane_index();
        UNROLL for (int v = 0; v < L::WORDS / 4; v++) {
            const uint4 *from = (const uint4 *)record + MK_GPU_LANES * v + lane;
            split_words(FROM_GLOBAL ? stream_16(from) : *from, codes + 4 * v);
        }
        if constexpr (L::WORDS % 4 != 0) {
            uint2 rest = ((const uint2 *)(record + L::CODE_BYTES))[lane - MK_GPU_LANES];
            codes[L::WORDS - 2] = rest.x;
            codes[L::WORDS - 1] = rest.y;
        }
        const u32 *side = (const u32 *)(record + L::CODE_BYTES);
        if constexpr (L::SCALES == MK_CUDA_SYMMETRIC || L::SCALES == MK_CUDA_AFFINE)
            scales = side[lane >> m.group_shift];
        else if constexpr (L::SCALES == MK_CUDA_E8M0) scales = ((const uint16_t *)side)[lane];
        else if constexpr (L::SCALES != MK_CUDA_UNSCALED) scales = side[lane];

        if constexpr (L::SCALES == MK_CUDA_AFFINE) {
            factors[0] = m.has_offsets ? side[(MK_GPU_LANES + lane) >> m.group_shift] : 0;
        } else if constexpr (L::SCALES == MK_CUDA_SUB_SIGNED) {
            factors[0] = side[MK_GPU_LANES + fragment_row()];
        } else if constexpr (L::TWO_LEVELS) {
            uint2 both = ((const uint2 *)(side + MK_GPU_LANES))[fragment_row()];
            factors[0] = both.x;
            factors[1] = both.y;
        }
    }

    /* The two levels are multiplied in f32, so that the scale is rounded only once. */
    METHOD ScalePairs two_level_scales(int half) const {
        float scale[2], offset[2] = {};
        UNROLL for (int row = 0; row < 2; row++) {
            u32 first = scales >> 8 * row & 0xFF, second = scales >> (16 + 8 * row) & 0xFF;
            u32 own = half ? second : first;
            float d = 64 * from_f16(factors[0] >> 16 * row);
            if constexpr (L::SCALES == MK_CUDA_SUB_SIGNED) {
                scale[row] = d * (float)(int8_t)own;
            } else {
                bool bytes = L::SCALES == MK_CUDA_SUB_BYTES;
                scale[row] = d * (float)(uint8_t)(bytes ? first : own & 15);
                float minimum =
                    from_f16(factors[1] >> 16 * row) * (float)(uint8_t)(bytes ? second : own >> 4);
                offset[row] = fmaf(scale[row], (1 << L::BITS) / 128.0F, -minimum);
            }
        }
        return {to_bf16_pair(scale[0], scale[1]),
                L::SCALES == MK_CUDA_SUB_SIGNED ? MINUS_ZEROS : to_bf16_pair(offset[0], offset[1])};
    }

    METHOD ScalePairs scales_of(int half) const {
        if constexpr (L::TWO_LEVELS) return two_level_scales(half);
        if constexpr (L::SCALES == MK_CUDA_AFFINE) return {scales, factors[0]};
        if constexpr (L::SCALES == MK_CUDA_E8M0)
            return {pick_bytes(scales, 0, 0x4140) << 7, MINUS_ZEROS};
        if constexpr (L::SCALES == MK_CUDA_E4M3) {
            u32 tiny = Codes<MK_CUDA_FP8, 8>::tiny(&scales, half);
            return {multiply_pair(multiply_pair(tiny, power_pair(107)), power_pair(107)),
                    MINUS_ZEROS};
        }
        /* A 4-bit code of 8 stands for zero. The lower rows' codes are in the high nibbles. */
        if constexpr (L::CODES == MK_CUDA_INT) return {scales, multiply_pair(scales, 0x80808008)};
        return {scales, MINUS_ZEROS};
    }

    METHOD void decode(int fragment, u32 *a) const {
        if constexpr (L::CODES == MK_CUDA_BF16) {
            UNROLL for (int i = 0; i < 4; i++) a[i] = codes[4 * fragment + i];
        } else {
            ScalePairs pairs = scales_of(fragment / 4);
            UNROLL for (int i = 0; i < 4; i++) {
                u32 value;
                if constexpr (L::CENTERS) value = L::Pairs::centered(codes, 4 * fragment + i);
                else value = L::Pairs::tiny(codes, 4 * fragment + i);
                constexpr bool ADDS = L::CODES == MK_CUDA_INT && L::SCALES != MK_CUDA_SUB_SIGNED;
                a[i] = fma_pair(value, repeat_half(pairs.scales, i % 2),
                                ADDS ? repeat_half(pairs.offsets, i % 2) : MINUS_ZEROS);
            }
        }
    }
};

INLINE const uint8_t *expert_data(const mk_cuda_matrix &m, int expert) {
    return m.data + expert * m.expert_bytes;
}

/* The first record of a panel, which counts through the whole matrix. */
INLINE const uint8_t *panel_data(const mk_cuda_matrix &m, int expert, int panel) {
    int64_t before = (int64_t)(panel / MK_CUDA_PANELS) * m.records * MK_CUDA_PANELS;
    return expert_data(m, expert) + (before + panel % MK_CUDA_PANELS) * m.record_bytes;
}

/* Which output rows g and g + 8 of a panel give: this one and the next, or just this one if they
 * are its gate and up. A GEMM's warp has two panels, and so each lane gets neighbouring outputs. */
INLINE int output_position(bool gated, int panel, int g) {
    return (panel / 2 * 16 + 2 * g + panel % 2) * (gated ? 1 : 2);
}

#endif
