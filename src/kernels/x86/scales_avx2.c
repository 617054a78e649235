/* Widens stored scales to f32, so that one multiplying kernel serves every kind of scale. */
#include "kernels/x86/avx2.h"

MK_INLINE __m128i load_eight_bytes(const uint8_t *bytes, int64_t half) {
    return _mm_loadl_epi64((const __m128i *)(bytes + 8 * half));
}

MK_INLINE __m128i load_eight_halves(const uint8_t *bytes, int64_t half) {
    return _mm_loadu_si128((const __m128i *)bytes + half);
}

MK_INLINE __m256 widen_unsigned(const uint8_t *bytes, int half) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(load_eight_bytes(bytes, half)));
}

MK_INLINE __m256 widen(enum mk_scaling scaling, const uint8_t *bytes, int half) {
    switch (scaling) {
    case MK_SCALE_F32: return _mm256_loadu_ps((const float *)bytes + (int64_t)8 * half);
    case MK_SCALE_F16: return _mm256_cvtph_ps(load_eight_halves(bytes, half));
    case MK_SCALE_BF16:
        return _mm256_castsi256_ps(
            _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_eight_halves(bytes, half)), 16));
    case MK_SCALE_E8M0: {
        __m256i bits = _mm256_slli_epi32(_mm256_cvtepu8_epi32(load_eight_bytes(bytes, half)), 23);
        return _mm256_castsi256_ps(_mm256_max_epi32(bits, _mm256_set1_epi32(0x400000)));
    }
    case MK_SCALE_E4M3: {
        __m256i halves = mk_e4m3_as_halves(
            _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)bytes)), 8));
        halves |=
            _mm256_cmpeq_epi16(_mm256_slli_epi16(halves, 1), _mm256_set1_epi16(0x7F00)); /* NaN */
        return _mm256_cvtph_ps(half ? _mm256_extracti128_si256(halves, 1)
                                    : _mm256_castsi256_si128(halves)) *
               256;
    }
    case MK_SCALE_SUB_I8:
        return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_eight_bytes(bytes, half)));
    default: return widen_unsigned(bytes, half);
    }
}

/* `d` and `m` are the first level's factors, with m negated. */
MK_INLINE void widen_record(enum mk_scaling scaling, enum mk_offset offset, const uint8_t *record,
                            int half, __m256 d, __m256 m, __m256 minus_zero,
                            struct mk_terms *terms) {
    const uint8_t *offsets = record + MK_PANEL * mk_scale_bytes(scaling);
    __m256 scale;
    __m256 minimum;
    if (scaling == MK_SCALE_SUB_U4) {
        __m256i both = _mm256_cvtepu8_epi32(load_eight_bytes(record, half));
        scale = _mm256_mul_ps(d, _mm256_cvtepi32_ps(_mm256_and_si256(both, _mm256_set1_epi32(15))));
        minimum = _mm256_mul_ps(m, _mm256_cvtepi32_ps(_mm256_srli_epi32(both, 4)));
    } else if (scaling == MK_SCALE_SUB_U8) {
        scale = _mm256_mul_ps(d, widen_unsigned(record, half));
        minimum = _mm256_mul_ps(m, widen_unsigned(offsets, half));
    } else {
        scale = widen(scaling, record, half);
        if (scaling == MK_SCALE_SUB_I8) scale = _mm256_mul_ps(d, scale);
        if (offset == MK_OFFSET_ZERO_POINT)
            minus_zero = _mm256_sub_ps(minus_zero, widen_unsigned(offsets, half));
        minimum = offset == MK_OFFSET_MINIMUM
                      ? _mm256_fmadd_ps(scale, minus_zero, widen(scaling, offsets, half))
                      : _mm256_mul_ps(scale, minus_zero);
    }
    terms->scales[half] = scale;
    terms->minimums[half] = minimum;
}

MK_INLINE void next_terms(enum mk_scaling scaling, enum mk_offset offset,
                          const struct mk_layout *layout, struct mk_scale_cursor *cursor,
                          int64_t span, int64_t count, struct mk_terms *terms) {
    const uint8_t *record = cursor->record;
    int64_t left = cursor->columns_left;
    int64_t group = layout->group;
    int64_t record_bytes =
        MK_PANEL * (mk_scale_bytes(scaling) +
                    mk_offset_bytes(&(struct mk_layout){.scaling = scaling, .offset = offset}));
    __m256 minus_zero = _mm256_set1_ps(-layout->zero);
    __m256 supers[2][2] = {0};
    for (int64_t i = 0; i < mk_super_count(scaling); i++, record += MK_PANEL * sizeof(uint16_t))
        for (int half = 0; half < 2; half++)
            supers[i][half] =
                _mm256_xor_ps(widen(MK_SCALE_F16, record, half), _mm256_set1_ps(i ? -0.0F : 0));
    for (int64_t i = 0; i < count; i++) {
        __builtin_prefetch(record + MK_PREFETCH_BYTES);
        widen_record(scaling, offset, record, 0, supers[0][0], supers[1][0], minus_zero, terms + i);
        widen_record(scaling, offset, record, 1, supers[0][1], supers[1][1], minus_zero, terms + i);
        left -= span;
        if (left == 0) {
            left = group;
            record += record_bytes;
        }
    }
    *cursor = (struct mk_scale_cursor){record, left};
}

void mk_next_terms_avx2(const struct mk_layout *layout, struct mk_scale_cursor *cursor,
                        int64_t span, int64_t count, struct mk_terms *terms) {
#define NEXT(scaling, offset) next_terms(scaling, offset, layout, cursor, span, count, terms)
#define WITH_ANY_OFFSET(scaling)                                                                   \
    if (layout->offset == MK_OFFSET_NONE) NEXT(scaling, MK_OFFSET_NONE);                           \
    else if (layout->offset == MK_OFFSET_MINIMUM) NEXT(scaling, MK_OFFSET_MINIMUM);                \
    else NEXT(scaling, MK_OFFSET_ZERO_POINT)
    switch (layout->scaling) {
    case MK_SCALE_NONE: break;
    case MK_SCALE_F32: WITH_ANY_OFFSET(MK_SCALE_F32); break;
    case MK_SCALE_F16: WITH_ANY_OFFSET(MK_SCALE_F16); break;
    case MK_SCALE_BF16: WITH_ANY_OFFSET(MK_SCALE_BF16); break;
    case MK_SCALE_E8M0: WITH_ANY_OFFSET(MK_SCALE_E8M0); break;
    case MK_SCALE_E4M3: WITH_ANY_OFFSET(MK_SCALE_E4M3); break;
    case MK_SCALE_SUB_I8: NEXT(MK_SCALE_SUB_I8, MK_OFFSET_NONE); break;
    case MK_SCALE_SUB_U8: NEXT(MK_SCALE_SUB_U8, MK_OFFSET_MINIMUM); break;
    case MK_SCALE_SUB_U4: NEXT(MK_SCALE_SUB_U4, MK_OFFSET_NONE); break;
    }
}
