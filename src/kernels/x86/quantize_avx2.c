#include "kernels/x86/avx2.h"
#include "kernels/x86/chains.h"

/* Compares the magnitudes as integers, which keeps their order and makes NaN the largest. */
MK_INLINE float largest_magnitude(const float *x, int64_t kblocks) {
    __m256i most = _mm256_setzero_si256();
    for (int64_t i = 0; i < kblocks * MK_KBLOCK; i += 8)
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

/* Rounds a K-block to int8, and gives the sums of its first and last 16 codes. */
MK_INLINE void round_kblock(const float *x, __m256 inverse, int8_t *out, int sums[2]) {
    __m256i codes[4];
    for (int64_t i = 0; i < 4; i++)
        codes[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * i) * inverse);
    __m256i bytes = narrow_to_bytes(codes);
    _mm256_storeu_si256((__m256i *)out, bytes);

    /* `vpsadbw` sums eight unsigned bytes, so each code has 128 added first. */
    __m256i raised = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    raised = _mm256_add_epi32(raised, _mm256_srli_si256(raised, 8));
    sums[0] = _mm256_cvtsi256_si32(raised) - 16 * 128;
    sums[1] = _mm256_extract_epi32(raised, 4) - 16 * 128;
}

static void quantize(const float *x, int64_t kblocks, void *blocks) {
    struct mk_q8 *out = blocks;
    for (; kblocks > 0; kblocks--, x += MK_KBLOCK, out++) {
        float largest = largest_magnitude(x, 1);
        int sums[2];
        round_kblock(x, inverse_scale(largest), out->codes, sums);
        out->sums[0] = (float)sums[0];
        out->sums[1] = (float)sums[1];
        out->sums[2] = (float)(sums[0] + sums[1]);
        out->scale = largest / INT8_MAX;
    }
}

/* For values of magnitude up to 127, gives each pair the next integer above the magnitudes of both
 * values and of their sum. */
MK_INLINE __m256 pair_multipliers(__m256 values) {
    __m256 sign = _mm256_set1_ps(-0.0F);
    __m256 others = _mm256_permute_ps(values, _MM_SHUFFLE(2, 3, 0, 1));
    __m256 most = _mm256_max_ps(_mm256_andnot_ps(sign, values), _mm256_andnot_ps(sign, others));
    most = _mm256_max_ps(most, _mm256_andnot_ps(sign, values + others));
    return _mm256_floor_ps(most) + 1;
}

static void quantize_pairs(const float *x, int64_t kblocks, void *blocks) {
    struct mk_q8_pairs *out = blocks;
    for (; kblocks > 0; kblocks--, x += MK_KBLOCK, out++) {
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
        _mm256_storeu_si256((__m256i *)out->kblock.codes, bytes);
        _mm256_storeu_si256((__m256i *)out->multipliers, multipliers);

        __m256i sums =
            _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes), multipliers);
        sums = _mm256_add_epi32(sums, _mm256_srli_si256(sums, 8));
        sums = _mm256_add_epi32(sums, _mm256_srli_si256(sums, 4));
        out->kblock.sums[0] = (float)_mm256_cvtsi256_si32(sums);
        out->kblock.sums[1] = (float)_mm256_extract_epi32(sums, 4);
        out->kblock.sums[2] = out->kblock.sums[0] + out->kblock.sums[1];
        out->kblock.scale = largest / (INT8_MAX * INT8_MAX);
    }
}

static void find_peaks(const int8_t *kblocks, int64_t stride, int16_t found[3]) {
    __m256i peaks[3] = {0};
    for (int i = 0; i < 2 * MK_SUPER_KBLOCKS; i++) {
        __m256i codes = mk_load_vector(kblocks + i / 2 * stride);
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

static void quantize_superblock(const float *x, int64_t kblocks, void *blocks) {
    struct mk_q8_superblock *out = blocks;
    if (kblocks < MK_SUPER_KBLOCKS) *out = (struct mk_q8_superblock){0};
    float largest = largest_magnitude(x, kblocks);
    __m256 inverse = inverse_scale(largest);
    for (int64_t i = 0; i < kblocks; i++) {
        int sums[2];
        round_kblock(x + i * MK_KBLOCK, inverse, out->codes + i * MK_KBLOCK, sums);
        out->sums_by_16[2 * i] = (int16_t)sums[0];
        out->sums_by_16[2 * i + 1] = (int16_t)sums[1];
        out->sums_by_32[i] = (int16_t)(sums[0] + sums[1]);
    }
    find_peaks(out->codes, MK_KBLOCK, out->peaks);
    out->scale = largest / INT8_MAX;
}

static void quantize_subscaled(const float *x, int64_t kblocks, void *blocks) {
    struct mk_q8_subscaled *out = blocks;
    if (kblocks < MK_SUPER_KBLOCKS) *out = (struct mk_q8_subscaled){0};
    float largest = largest_magnitude(x, kblocks);
    bool usable = isfinite(largest) && largest >= MK_LEAST_ACTIVATION * MK_MAX_SUBSCALE;
    float unit = usable ? largest / MK_MAX_SUBSCALE : INFINITY;
    for (int64_t i = 0; i < kblocks; i++, x += MK_KBLOCK) {
        float subscale = usable ? ceilf(largest_magnitude(x, 1) / unit) : 1;
        int sums[2];
        struct mk_subscaled_kblock *kblock = &out->kblocks[i];
        round_kblock(x, inverse_scale(subscale * unit), kblock->codes, sums);
        kblock->subscale[0] = kblock->subscale[1] = (int16_t)subscale;
        kblock->sums[0] = subscale * (float)sums[0];
        kblock->sums[1] = subscale * (float)sums[1];
        kblock->sums[2] = subscale * (float)(sums[0] + sums[1]);
    }
    find_peaks((const int8_t *)out->kblocks, sizeof *out->kblocks, out->peaks);
    out->scale = largest / (MK_MAX_SUBSCALE * INT8_MAX);
}

void mk_packers_avx2(struct mk_kernels *kernels) {
    kernels->pack[MK_FORM_KBLOCKS] = quantize;
    kernels->pack[MK_FORM_PAIRS] = quantize_pairs;
    kernels->pack[MK_FORM_SUPERBLOCKS] = quantize_superblock;
    kernels->pack[MK_FORM_SUBSCALED] = quantize_subscaled;
}
