#include "format/zero_points.h"

#include "format/format.h"

/* Adds `addend` to each word before taking a field out of it. Only fields of 3 bits cross into the
 * next word. */
static void split_fields(const moekit_matrix *matrix, int64_t row, uint32_t addend, uint8_t *out) {
    const moekit_strided_view *view = &matrix->offsets;
    int bits = mk_format(matrix->weights.format)->layout.bits;
    int64_t groups = mk_ceil_div(matrix->columns, matrix->group_columns);
    int shift =
        matrix->weights.format == MOEKIT_AWQ4 ? 4 * mk_awq_nibble(row) : (int)(row * bits % 32);
    const uint8_t *words = mk_view_at(view, row * bits / 32, 0);
    for (int64_t i = 0; i < groups; i++) {
        const uint8_t *word = words + i * view->column_stride;
        uint32_t field = (mk_load_u32(word) + addend) >> shift;
        if (shift + bits > 32) field |= mk_load_u32(word + view->row_stride) << (32 - shift);
        out[i] = (uint8_t)(field & ((1U << bits) - 1));
    }
}

void mk_split_zero_points(const moekit_matrix *matrix, int64_t row, uint8_t *zero_points) {
    const struct mk_format *format = mk_format(matrix->weights.format);
    int bits = format->layout.bits;
    /* GPTQ subtracts its ones from the whole word, so a zero point of 0 borrows from its neighbour.
     * Adding them to the whole word carries that back. */
    bool by_word = format->zero_points_less_one && bits != 3;
    split_fields(matrix, row, by_word ? UINT32_MAX / ((1U << bits) - 1) : 0, zero_points);
    if (!format->zero_points_less_one || by_word) return;
    for (int64_t i = 0; i < mk_ceil_div(matrix->columns, matrix->group_columns); i++)
        zero_points[i] = (zero_points[i] + 1) & 7;
}

bool mk_is_symmetric(const moekit_matrix *matrix, enum mk_symmetry stated, uint8_t *spare) {
    if (stated == MK_NONE_SYMMETRIC) return false;
    int middle = 1 << (mk_format(matrix->weights.format)->layout.bits - 1);
    int64_t groups = mk_ceil_div(matrix->columns, matrix->group_columns);
    int64_t least = UINT8_MAX;
    int64_t most = 0;
    for (int64_t row = 0; row < mk_ceil_div(matrix->rows, matrix->group_rows); row++) {
        split_fields(matrix, row, 0, spare);
        for (int64_t i = 0; i < groups; i++) {
            least = mk_min(least, spare[i]);
            most = mk_max(most, spare[i]);
        }
        if (most - least > 1) return false;
    }
    bool uniform = least == most;
    bool central = least >= middle - 1 && most <= middle;
    /* If only some matrices are symmetric, this one must show both signs of it. */
    return stated == MK_ALL_SYMMETRIC ? uniform || central : uniform && central;
}
