/* Loads BF16 and FP8 weights as lines of bf16, for AVX512-BF16 and AMX. A line is one vector. */
#ifndef MK_KERNELS_X86_BF16_LINES_H
#define MK_KERNELS_X86_BF16_LINES_H

#include "kernels/x86/avx512.h"

#include "kernels/vector/bf16_blocks.h"

MK_INLINE mk_shorts load_line(enum mk_values kind, const struct block *block, int64_t kblock,
                              int64_t line) {
    const uint8_t *bytes = line_at(kind, block, kblock, line);
    if (kind == MK_BFLOAT16) return (mk_shorts)mk_load_bytes(bytes);
    mk_shorts codes = (mk_shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)bytes));
    mk_shorts normal = (codes << FP8_SHIFT & 0x7F << FP8_SHIFT) | FP8_BIAS;
    __m512i subnormal =
        _mm512_permutexvar_epi16((__m512i)codes, (__m512i)(mk_shorts){FP8_SUBNORMALS});
    __mmask32 is_normal = _mm512_test_epi16_mask((__m512i)codes, (__m512i)((mk_shorts){0} + 0x78));
    return (mk_shorts)_mm512_mask_mov_epi16(subnormal, is_normal, (__m512i)normal) |
           (codes & 0x8000);
}

#endif
