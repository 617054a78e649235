/* What the AVX2 kernels share. A panel is two vectors: rows 0 to 7, and rows 8 to 15. */
#ifndef MK_KERNELS_X86_AVX2_H
#define MK_KERNELS_X86_AVX2_H

#if !defined(__AVX2__) || !defined(__FMA__) || !defined(__F16C__)
#error "compile with -mavx2 -mfma -mf16c"
#endif

#include "kernels/loops.h"
#include <immintrin.h>

/* Makes a value opaque, so that it is loaded or computed once and then kept in a register. */
#define MK_PIN(vector) __asm__("" : "+x"(vector))

/* Keeps gcc from copying what a pointer points to, or addresses near it, to the stack. */
#define MK_HIDE_POINTER(pointer) __asm__ volatile("" : "+r"(pointer))

enum { MK_HALF = 32 };

MK_INLINE __m256i mk_load_vector(const void *from) { return _mm256_loadu_si256(from); }

/* The codes of half a quad; `half` points into a step at that half's rows. */
MK_INLINE __m256i mk_quad_codes(const uint8_t *half, int64_t plane_stride, int quad, int bits) {
    if (bits == 8) return mk_load_vector(half + mk_wide_quad_offset(plane_stride, bits, quad));
    __m256i codes = _mm256_setzero_si256();
    MK_UNROLL
    for (int i = 0; i < MK_PIECES; i++) {
        struct mk_piece piece = mk_code_piece(bits, quad, i);
        if (!piece.width) continue;
        __m256i line = mk_load_vector(half + piece.plane * plane_stride);
        if (piece.from > piece.to) line = _mm256_srli_epi16(line, piece.from - piece.to);
        codes |= line & _mm256_set1_epi8((char)(((1 << piece.width) - 1) << piece.to));
    }
    return codes;
}

MK_INLINE __m256i mk_load_table(const int8_t *table) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
}

/* The FP8 numbers in the high bytes of 16 words, as halves 256 times too small. Their NaN becomes a
 * number. */
MK_INLINE __m256i mk_e4m3_as_halves(__m256i words) {
    return _mm256_srai_epi16(words, 1) & _mm256_set1_epi16((short)0xBF80);
}

/* For a span of a panel: weight / unit = scale * value + minimum. */
struct mk_terms {
    __m256 scales[2], minimums[2];
};

/* The terms of the next `count` spans. With two levels, a call takes one run of MK_SUPER columns.
 */
void mk_next_terms_avx2(const struct mk_layout *layout, struct mk_scale_cursor *cursor,
                        int64_t span, int64_t count, struct mk_terms *terms);

void mk_one_level_kernels_avx2(mk_panel_kernel *kernels[MK_CODING_COUNT]);
void mk_signed_kernels_avx2(mk_panel_kernel *kernels[MK_CODING_COUNT]);
void mk_two_level_kernels_avx2(mk_panel_kernel *kernels[MK_CODING_COUNT]);
mk_panel_kernel mk_panel_floating_avx2;
void mk_widen_avx2(const struct mk_packed *w, int64_t panel, int64_t first, float *out);
void mk_differentiate_avx2(const struct mk_gating *gating, const float *dh, float scale,
                           int64_t count, float *gate, float *up);

#endif
