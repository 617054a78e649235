#include "format/matrix.h"
#include "kernels/x86/avx2.h"

enum { TILE_ROWS = 6, STEPS_A_FETCH = 8, FILLING_ROWS = 4 };

MK_INLINE __m256 widen_halves(moekit_format format, __m128i halves) {
    if (format == MOEKIT_F16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

MK_INLINE __m256 load_eight(moekit_format format, const uint8_t *from) {
    if (format == MOEKIT_F32) return _mm256_castsi256_ps(mk_load_vector(from));
    return widen_halves(format, _mm_loadu_si128((const void *)from));
}

MK_INLINE __m256 load_fours(moekit_format format, const uint8_t *low, const uint8_t *high) {
    if (format == MOEKIT_F32)
        return _mm256_castsi256_ps(_mm256_loadu2_m128i((const void *)high, (const void *)low));
    return widen_halves(format,
                        _mm_set_epi64x((int64_t)mk_load_u64(high), (int64_t)mk_load_u64(low)));
}

/* Transposes four numbers from each of eight columns into one vector in each of four rows of a
 * panel. */
MK_INLINE void transpose(moekit_format format, const uint8_t *from, int64_t stride, float *to) {
    __m256 in[4];
    MK_UNROLL
    for (int i = 0; i < 4; i++)
        in[i] = load_fours(format, from + i * stride, from + (i + 4) * stride);
    __m256 low[2] = {_mm256_unpacklo_ps(in[0], in[1]), _mm256_unpacklo_ps(in[2], in[3])};
    __m256 high[2] = {_mm256_unpackhi_ps(in[0], in[1]), _mm256_unpackhi_ps(in[2], in[3])};
    _mm256_store_ps(to, _mm256_shuffle_ps(low[0], low[1], 0x44));
    _mm256_store_ps(to + MK_PANEL, _mm256_shuffle_ps(low[0], low[1], 0xEE));
    _mm256_store_ps(to + (int64_t)2 * MK_PANEL, _mm256_shuffle_ps(high[0], high[1], 0x44));
    _mm256_store_ps(to + (int64_t)3 * MK_PANEL, _mm256_shuffle_ps(high[0], high[1], 0xEE));
}

/* With `by_rows` the source is row-major. Otherwise it is column-major, and the depth is a multiple
 * of four. */
MK_INLINE void fill_from(moekit_format format, moekit_strided_view from, bool by_rows,
                         int64_t depth, float *panel) {
    int64_t bytes = mk_number_bytes(format);
    for (int64_t k = 0; by_rows && k < depth; k++)
        for (int64_t i = 0; i < MK_PANEL; i += 8)
            _mm256_store_ps(panel + k * MK_PANEL + i,
                            load_eight(format, mk_view_at(&from, k, 0) + i * bytes));
    for (int64_t i = 0; !by_rows && i < MK_PANEL; i += 8)
        for (int64_t k = 0; k < depth; k += 4)
            transpose(format, mk_view_at(&from, 0, i) + k * bytes, from.column_stride,
                      panel + k * MK_PANEL + i);
}

void mk_fill_panel_avx2(const moekit_strided_view *from, int64_t depth, int64_t columns,
                        float *panel) {
    int64_t bytes = mk_number_bytes(from->format);
    bool by_rows = from->column_stride == bytes;
    int64_t done =
        columns == MK_PANEL && (by_rows || from->row_stride == bytes) ? depth / 4 * 4 : 0;
    if (from->format == MOEKIT_F32) fill_from(MOEKIT_F32, *from, by_rows, done, panel);
    else if (from->format == MOEKIT_F16) fill_from(MOEKIT_F16, *from, by_rows, done, panel);
    else fill_from(MOEKIT_BF16, *from, by_rows, done, panel);
    if (done == depth) return;
    moekit_strided_view rest = *from;
    rest.data = mk_view_at(from, done, 0);
    mk_fill_panel_portable(&rest, depth - done, columns, panel + done * MK_PANEL);
}

/* Six rows from two pointers and one stride, which x86 can address without further registers. */
struct rows {
    const float *first, *fourth;
    int64_t stride, step;
};

MK_INLINE void add_step(int count, struct rows *a, const float *b, __m256 sums[TILE_ROWS][2]) {
    __m256 low = _mm256_load_ps(b);
    __m256 high = _mm256_load_ps(b + 8);
    MK_UNROLL
    for (int i = 0; i < count; i++) {
        __m256 value = _mm256_set1_ps((i < 3 ? a->first : a->fourth)[i % 3 * a->stride]);
        /* This is assembly because with intrinsics, compilers move the sums between registers. */
        __asm__("vfmadd231ps %2, %3, %0\n\tvfmadd231ps %2, %4, %1"
                : "+&x"(sums[i][0]), "+&x"(sums[i][1])
                : "x"(value), "x"(low), "x"(high));
    }
    a->first += a->step;
    a->fourth += a->step;
    __asm__("" : "+r"(a->first), "+r"(a->fourth));
}

MK_INLINE void store_tile(const struct mk_tiles *t, int count, __m256 sums[TILE_ROWS][2],
                          float *c) {
    int64_t stride = t->c_stride;
    if (t->add) {
        MK_UNROLL
        for (int64_t i = 0; i < (int64_t)2 * count; i++)
            sums[i / 2][i % 2] += _mm256_loadu_ps(c + i / 2 * stride + i % 2 * 8);
    }
    MK_UNROLL
    for (int64_t i = 0; i < (int64_t)2 * count; i++)
        _mm256_storeu_ps(c + i / 2 * stride + i % 2 * 8, sums[i / 2][i % 2]);
}

/* With `fills`, this copies each row of the panel just before its use, which hides the cost of the
 * copy. */
MK_INLINE void multiply_rows(const struct mk_tiles *t, int64_t row, int count, bool fills) {
    struct mk_lookahead ahead = *t->ahead;
    const float *first = t->a + row * t->a_stride;
    float *b = t->b;
    moekit_strided_view source = fills ? *t->source : (moekit_strided_view){0};
    for (int64_t panel = 0; panel < t->panels; panel++) {
        struct rows a = {first, first + (count > 3 ? 3 * t->a_stride : 0), t->a_stride, t->a_step};
        float *c = t->c + row * t->c_stride + panel * MK_PANEL;
        const float *soon = t->panels > 1 ? c + 2 * (int64_t)MK_PANEL : c;
        __m256 sums[TILE_ROWS][2];
        MK_UNROLL
        for (int i = 0; i < count; i++) {
            sums[i][0] = sums[i][1] = _mm256_setzero_ps();
            __builtin_prefetch(soon + i * t->c_stride);
        }
        for (int64_t left = t->depth / STEPS_A_FETCH; left > 0; left--) {
            if (!fills) mk_fetch_ahead(&ahead);
            MK_UNROLL
            for (int k = 0; k < STEPS_A_FETCH; k++, b += MK_PANEL) {
                if (fills) fill_from(MOEKIT_F32, source, true, 1, b);
                if (fills) source.data = mk_view_at(&source, 1, 0);
                add_step(count, &a, b, sums);
            }
        }
        for (int64_t left = t->depth % STEPS_A_FETCH; left > 0; left--, b += MK_PANEL)
            add_step(count, &a, b, sums);
        store_tile(t, count, sums, c);
    }
    *t->ahead = ahead;
}

/* Fills the panel, and returns how many rows of c it has multiplied while doing so. */
static int64_t fill_first(const struct mk_tiles *t) {
    const moekit_strided_view *from = t->source;
    if (from->format == MOEKIT_F32 && from->column_stride == sizeof(float) &&
        t->rows >= FILLING_ROWS && t->depth % STEPS_A_FETCH == 0) {
        multiply_rows(t, 0, FILLING_ROWS, true);
        return FILLING_ROWS;
    }
    mk_fill_panel_avx2(from, t->depth, MK_PANEL, t->b);
    return 0;
}

static void multiply(const struct mk_tiles *t) {
    for (int64_t row = t->source ? fill_first(t) : 0, count = 0; row < t->rows; row += count) {
        int64_t left = t->rows - row;
        /* The last two tiles divide their rows evenly, because a tile of under four rows cannot
         * hide the latency of its sums. */
        count = left >= 2 * (int64_t)TILE_ROWS ? TILE_ROWS : left - (left > TILE_ROWS) * (left / 2);
        if (count == 1) multiply_rows(t, row, 1, false);
        if (count == 2) multiply_rows(t, row, 2, false);
        if (count == 3) multiply_rows(t, row, 3, false);
        if (count == 4) multiply_rows(t, row, 4, false);
        if (count == 5) multiply_rows(t, row, 5, false);
        if (count == 6) multiply_rows(t, row, 6, false);
    }
}

void mk_training_kernels_avx2(struct mk_training_kernels *kernels) {
    kernels->multiply = multiply;
    kernels->fill_panel = mk_fill_panel_avx2;
}
