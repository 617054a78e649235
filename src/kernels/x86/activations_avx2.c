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

/* Within 2e-7 of e^x, which is 2^n e^r with |r| <= ln(2) / 2. It is infinite from 88.4 on. */
MK_INLINE __m256 exponential(__m256 x) {
    x = _mm256_max_ps(_mm256_set1_ps(-87), _mm256_min_ps(_mm256_set1_ps(89), x));
    __m256 n = _mm256_round_ps(_mm256_mul_ps(x, _mm256_set1_ps(1.44269504F)),
                               _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 r = _mm256_fnmadd_ps(n, _mm256_set1_ps(0x1.62e4p-1F), x); /* ln 2, in two parts */
    r = _mm256_fnmadd_ps(n, _mm256_set1_ps(0x1.7f7d1cp-20F), r);
    static const float series[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    __m256 sum = _mm256_set1_ps(1.0F / 5040);
    for (int i = 0; i < MK_COUNT(series); i++)
        sum = _mm256_fmadd_ps(sum, r, _mm256_set1_ps(series[i]));
    __m256i power =
        _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127)), 23);
    return _mm256_mul_ps(sum, _mm256_castsi256_ps(power));
}

/* min and max return their second operand when either is NaN. */
MK_INLINE __m256 activate_eight(struct mk_gating gating, __m256 g, __m256 u) {
    __m256 limit = _mm256_set1_ps(gating.limit);
    __m256 one = _mm256_set1_ps(1);
    u = _mm256_max_ps(_mm256_set1_ps(-gating.limit), _mm256_min_ps(limit, u));
    if (gating.curve == MK_CURVE_RELU_SQUARED) {
        u = _mm256_max_ps(_mm256_setzero_ps(), u);
        return _mm256_mul_ps(u, u);
    }
    g = _mm256_min_ps(limit, g);
    __m256 below = _mm256_add_ps(one, exponential(_mm256_mul_ps(g, _mm256_set1_ps(-gating.slope))));
    return _mm256_mul_ps(_mm256_div_ps(gating.curve == MK_CURVE_SILU ? g : one, below),
                         _mm256_add_ps(u, _mm256_set1_ps(gating.shift)));
}

MK_INLINE __m256i first_lanes(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

static void activate(const struct mk_gating *gating, const float *gate, const float *up,
                     int64_t count, float *h) {
    struct mk_gating copy = *gating; /* which the stores cannot alias */
    int64_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(h + i,
                         activate_eight(copy, _mm256_loadu_ps(gate + i), _mm256_loadu_ps(up + i)));
    if (i == count) return;
    __m256i mask = first_lanes(count - i);
    _mm256_maskstore_ps(
        h + i, mask,
        activate_eight(copy, _mm256_maskload_ps(gate + i, mask), _mm256_maskload_ps(up + i, mask)));
}

MK_INLINE void differentiate_eight(struct mk_gating gating, __m256 d, __m256 *gate, __m256 *up) {
    __m256 limit = _mm256_set1_ps(gating.limit);
    __m256 u = _mm256_max_ps(-limit, _mm256_min_ps(limit, *up));
    bool squared = gating.curve == MK_CURVE_RELU_SQUARED;
    __m256 u_clamped =
        _mm256_or_ps(_mm256_cmp_ps(u, limit, _CMP_GE_OQ),
                     _mm256_cmp_ps(u, squared ? _mm256_setzero_ps() : -limit, _CMP_LE_OQ));
    if (squared) {
        *gate = *up = _mm256_andnot_ps(u_clamped, 2 * u * d);
        return;
    }
    __m256 g = _mm256_min_ps(limit, *gate);
    __m256 sigmoid = 1 / (1 + exponential(g * -gating.slope));
    __m256 silu = g * sigmoid;
    __m256 slope = sigmoid + gating.slope * silu * (1 - sigmoid);
    *gate = _mm256_andnot_ps(_mm256_cmp_ps(g, limit, _CMP_GE_OQ), d * (u + gating.shift) * slope);
    *up = _mm256_andnot_ps(u_clamped, d * silu);
}

void mk_differentiate_avx2(const struct mk_gating *gating, const float *dh, float scale,
                           int64_t count, float *gate, float *up) {
    struct mk_gating copy = *gating;
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
        __m256 g = _mm256_loadu_ps(gate + i);
        __m256 u = _mm256_loadu_ps(up + i);
        differentiate_eight(copy, scale * _mm256_loadu_ps(dh + i), &g, &u);
        _mm256_storeu_ps(gate + i, g);
        _mm256_storeu_ps(up + i, u);
    }
    if (i == count) return;
    __m256i mask = first_lanes(count - i);
    __m256 g = _mm256_maskload_ps(gate + i, mask);
    __m256 u = _mm256_maskload_ps(up + i, mask);
    differentiate_eight(copy, scale * _mm256_maskload_ps(dh + i, mask), &g, &u);
    _mm256_maskstore_ps(gate + i, mask, g);
    _mm256_maskstore_ps(up + i, mask, u);
}

static void accumulate(mk_panel_sums *sums, const float *weights, const int32_t *rows,
                       int64_t tokens, mk_panel_sums *totals) {
    for (int64_t t = 0; t < tokens; t++) {
        float *total = totals[rows[t]];
        float weight = weights ? weights[t] : 1;
        for (int i = 0; i < MK_PANEL; i += 8)
            _mm256_store_ps(total + i,
                            _mm256_load_ps(total + i) + _mm256_load_ps(sums[t] + i) * weight);
    }
}

void mk_kernels_init_avx2(struct mk_kernels *kernels) {
    mk_one_level_kernels_avx2(kernels->integer);
    mk_two_level_kernels_avx2(kernels->integer);
    mk_signed_kernels_avx2(kernels->integer);
    kernels->quantize_super = quantize_super;
    kernels->floating = mk_panel_floating_avx2;
    kernels->quantize = quantize;
    kernels->quantize_pairs = quantize_pairs;
    kernels->quantize_graded = quantize_graded;
    kernels->accumulate = accumulate;
    kernels->activate = activate;
    mk_training_kernels_avx2(&kernels->training);
    kernels->norm = mk_norm_avx2;
}
