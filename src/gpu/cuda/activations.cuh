/* The caller's x and y, which may have any of three types, any length and any alignment. */
#ifndef MK_GPU_CUDA_ACTIVATIONS_CUH
#define MK_GPU_CUDA_ACTIVATIONS_CUH

#include "gpu/cuda/common.cuh"

/* Whether every run of 8 columns can be moved 16 bytes at a time. */
INLINE bool is_aligned(const void *rows, int columns) {
    return (uintptr_t)rows % 16 == 0 && columns % 8 == 0;
}

/* Eight columns from a multiple of 8 on. Those past the row's end are zeros. */
INLINE void load_input(const mk_cuda_call &c, int token, int column, float *values) {
    int64_t at = (int64_t)token * c.hidden + column;
    if (!is_aligned(c.x, c.hidden) || column >= c.hidden) {
        UNROLL for (int i = 0; i < 8; i++) {
            values[i] =
                column + i < c.hidden ? load_typed((const uint8_t *)c.x, c.x_type, at + i) : 0;
        }
        return;
    }
    u32 words[8];
    if (c.x_type == MK_GPU_TYPE_F32) {
        split_words(*(const uint4 *)((const float *)c.x + at), words);
        split_words(*(const uint4 *)((const float *)c.x + at + 4), words + 4);
        UNROLL for (int i = 0; i < 8; i++) values[i] = as_float(words[i]);
        return;
    }
    split_words(*(const uint4 *)((const uint16_t *)c.x + at), words);
    UNROLL for (int i = 0; i < 8; i++) {
        u32 bits = words[i / 2] >> 16 * (i % 2);
        values[i] = c.x_type == MK_GPU_TYPE_BF16 ? low_bf16(bits) : from_f16(bits);
    }
}

INLINE void store_output(const mk_cuda_call &c, int token, int column, const float *values) {
    int64_t at = (int64_t)token * c.hidden + column;
    u32 words[8];
    if (!is_aligned(c.y, c.hidden)) {
        UNROLL for (int i = 0; i < 8; i++) {
            if (column + i < c.hidden) store_typed((uint8_t *)c.y, c.y_type, at + i, values[i]);
        }
    } else if (c.y_type == MK_GPU_TYPE_F32) {
        UNROLL for (int i = 0; i < 8; i++) words[i] = as_uint(values[i]);
        *(uint4 *)((float *)c.y + at) = join_words(words);
        *(uint4 *)((float *)c.y + at + 4) = join_words(words + 4);
    } else {
        UNROLL for (int i = 0; i < 4; i++) {
            float low = values[2 * i], high = values[2 * i + 1];
            words[i] = c.y_type == MK_GPU_TYPE_BF16 ? to_bf16_pair(low, high)
                                                    : to_f16(low) | to_f16(high) << 16;
        }
        *(uint4 *)((uint16_t *)c.y + at) = join_words(words);
    }
}

/* A block writes a token's row of `input`, by column or by position, and its entry of `starts`. A
 * clamp could hide an input that is not finite, so the token's sum then starts from NaN. */
INLINE void round_input(const mk_cuda_call &c, int token, bool by_position) {
    uint16_t *row = c.input + (int64_t)token * c.padded_hidden;
    bool broken = false;
    NO_UNROLL for (int column = 8 * thread_index(); column < c.padded_hidden;
                   column += 8 * block_threads()) {
        float values[8];
        u32 pairs[4];
        load_input(c, token, column, values);
        UNROLL for (int i = 0; i < 8; i++) broken |= !is_finite(values[i]);
        UNROLL for (int i = 0; i < 4; i++) {
            pairs[i] = to_bf16_pair(values[2 * i], values[2 * i + 1]);
            if (by_position) *(u32 *)(row + position_of_column(column + 2 * i)) = pairs[i];
        }
        if (!by_position) *(uint4 *)(row + column) = join_words(pairs);
    }
    broken = block_any(broken);
    if (thread_index() == 0) c.starts[token] = broken ? NOT_A_NUMBER : 0;
}

/* Term 0, 1 or 2 of a float as a sum of three bf16. Cutting rather than rounding makes it exact. */
INLINE u32 bf16_term(float value, int term) {
    UNROLL for (int i = 0; i < 2; i++) {
        if (i < term) value -= high_bf16(as_uint(value));
    }
    return as_uint(value) >> 16;
}

#endif
