#include "kernels/x86/avx2.h"

/* Magnitudes order like their bits, with NaN on top. */
MK_INLINE float largest_magnitude(const float *x, int64_t steps) {
    __m256i most = _mm256_setzero_si256();
    for (int64_t i = 0; i < steps * MK_STEP; i += 8)
        most = _mm256_max_epi32(most, mk_load_vector(x + i) & _mm256_set1_epi32(INT32_MAX));
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(most), _mm256_extracti128_si256(most, 1));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, _MM_SHUFFLE(1, 0, 3, 2)));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, _MM_SHUFFLE(2, 3, 0, 1)));
    return _mm_cvtss_f32(_mm_castsi128_ps(four));
}

MK_INLINE __m256 inverse_scale(float largest) {
    return _mm256_set1_ps(largest >= MK_LEAST_ACTIVATION ? INT8_MAX / largest : 0);
}

MK_INLINE __m256i narrow_to_bytes(const __m256i codes[4]) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                       _mm256_packs_epi32(codes[2], codes[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* Also gives the sums of the first and the last 16 codes. */
MK_INLINE void round_step(const float *x, __m256 inverse, int8_t *out, int sums[2]) {
    __m256i codes[4];
    for (int64_t i = 0; i < 4; i++)
        codes[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * i) * inverse);
    __m256i bytes = narrow_to_bytes(codes);
    _mm256_storeu_si256((__m256i *)out, bytes);

    /* Sums of eight codes, each raised by 128. */
    __m256i raised = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    raised = _mm256_add_epi32(raised, _mm256_srli_si256(raised, 8));
    sums[0] = _mm256_cvtsi256_si32(raised) - 16 * 128;
    sums[1] = _mm256_extract_epi32(raised, 4) - 16 * 128;
}

static void quantize(const float *x, int64_t steps, struct mk_q8 *out) {
    for (; steps > 0; steps--, x += MK_STEP, out++) {
        float largest = largest_magnitude(x, 1);
        int sums[2];
        round_step(x, inverse_scale(largest), out->codes, sums);
        out->sums[0] = (float)sums[0];
        out->sums[1] = (float)sums[1];
        out->sums[2] = (float)(sums[0] + sums[1]);
        out->scale = largest / INT8_MAX;
    }
}

/* Of values up to 127: the next whole number above either of a pair and above their sum. */
MK_INLINE __m256 pair_multipliers(__m256 values) {
    __m256 sign = _mm256_set1_ps(-0.0F);
    __m256 others = _mm256_permute_ps(values, _MM_SHUFFLE(2, 3, 0, 1));
    __m256 most = _mm256_max_ps(_mm256_andnot_ps(sign, values), _mm256_andnot_ps(sign, others));
    most = _mm256_max_ps(most, _mm256_andnot_ps(sign, values + others));
    return _mm256_floor_ps(most) + 1;
}

static void quantize_pairs(const float *x, int64_t steps, struct mk_q8_pairs *out) {
    for (; steps > 0; steps--, x += MK_STEP, out++) {
        float largest = largest_magnitude(x, 1);
        __m256 inverse = inverse_scale(largest);
        __m256i codes[4];
        __m256i twice[4]; /* each multiplier, for both of its codes */
        for (int64_t i = 0; i < 4; i++) {
            __m256 values = _mm256_loadu_ps(x + 8 * i) * inverse;
            __m256 multipliers = pair_multipliers(values);
            codes[i] = _mm256_cvtps_epi32(values * INT8_MAX / multipliers);
            twice[i] = _mm256_sub_epi32(_mm256_cvtps_epi32(multipliers), _mm256_set1_epi32(128));
        }
        __m256i bytes = narrow_to_bytes(codes);
        __m256i multipliers =
            _mm256_add_epi16(_mm256_srai_epi16(narrow_to_bytes(twice), 8), _mm256_set1_epi16(128));
        _mm256_storeu_si256((__m256i *)out->step.codes, bytes);
        _mm256_storeu_si256((__m256i *)out->multipliers, multipliers);

        __m256i sums =
            _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes), multipliers);
        sums = _mm256_add_epi32(sums, _mm256_srli_si256(sums, 8));
        sums = _mm256_add_epi32(sums, _mm256_srli_si256(sums, 4));
        out->step.sums[0] = (float)_mm256_cvtsi256_si32(sums);
        out->step.sums[1] = (float)_mm256_extract_epi32(sums, 4);
        out->step.sums[2] = out->step.sums[0] + out->step.sums[1];
        out->step.scale = largest / (INT8_MAX * INT8_MAX);
    }
}

static void find_peaks(const int8_t *steps, int64_t stride, int16_t found[3]) {
    __m256i peaks[3] = {0};
    for (int i = 0; i < 2 * MK_SUPER_STEPS; i++) {
        __m256i codes = mk_load_vector(steps + i / 2 * stride);
        if (i % 2) codes = _mm256_sub_epi8(_mm256_setzero_si256(), codes);
        __m256i sums = _mm256_maddubs_epi16(_mm256_max_epi8(codes, _mm256_setzero_si256()),
                                            _mm256_set1_epi8(1));
        sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, _MM_SHUFFLE(2, 3, 0, 1)));
        peaks[0] = _mm256_max_epi16(peaks[0], sums);
        sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, _MM_SHUFFLE(1, 0, 3, 2)));
        peaks[1] = _mm256_max_epi16(peaks[1], sums);
        sums = _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1));
        peaks[2] = _mm256_max_epi16(peaks[2], sums);
    }
    for (int i = 0; i < 3; i++) {
        __m128i eight =
            _mm_max_epi16(_mm256_castsi256_si128(peaks[i]), _mm256_extracti128_si256(peaks[i], 1));
        found[i] = (int16_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(~eight));
    }
}

static void quantize_super(const float *x, int64_t steps, struct mk_q8_super *out) {
    if (steps < MK_SUPER_STEPS) *out = (struct mk_q8_super){0};
    float largest = largest_magnitude(x, steps);
    __m256 inverse = inverse_scale(largest);
    for (int64_t i = 0; i < steps; i++) {
        int sums[2];
        round_step(x + i * MK_STEP, inverse, out->codes + i * MK_STEP, sums);
        out->sums_by_16[2 * i] = (int16_t)sums[0];
        out->sums_by_16[2 * i + 1] = (int16_t)sums[1];
        out->sums_by_32[i] = (int16_t)(sums[0] + sums[1]);
    }
    find_peaks(out->codes, MK_STEP, out->peaks);
    out->scale = largest / INT8_MAX;
}

static void quantize_graded(const float *x, int64_t steps, struct mk_q8_graded *out) {
    if (steps < MK_SUPER_STEPS) *out = (struct mk_q8_graded){0};
    float largest = largest_magnitude(x, steps);
    bool usable = isfinite(largest) && largest >= MK_LEAST_ACTIVATION * MK_HIGHEST_GRADE;
    float unit = usable ? largest / MK_HIGHEST_GRADE : INFINITY;
    for (int64_t i = 0; i < steps; i++, x += MK_STEP) {
        float grade = usable ? ceilf(largest_magnitude(x, 1) / unit) : 1;
        int sums[2];
        struct mk_graded_step *step = &out->steps[i];
        round_step(x, inverse_scale(grade * unit), step->codes, sums);
        step->grade[0] = step->grade[1] = (int16_t)grade;
        step->sums[0] = grade * (float)sums[0];
        step->sums[1] = grade * (float)sums[1];
        step->sums[2] = grade * (float)(sums[0] + sums[1]);
    }
    find_peaks((const int8_t *)out->steps, sizeof *out->steps, out->peaks);
    out->scale = largest / (MK_HIGHEST_GRADE * INT8_MAX);
}

void mk_quantizers_avx2(struct mk_kernels *kernels) {
    kernels->quantize = quantize;
    kernels->quantize_pairs = quantize_pairs;
    kernels->quantize_super = quantize_super;
    kernels->quantize_graded = quantize_graded;
}
