#include "format/matrix.h"

#include "format/format.h"

#define LARGEST_STRIDE ((int64_t)1 << 40) /* times any dimension, this is far from overflow */

static const char *const part_names[MK_PART_COUNT] = {
    "weights", "scales", "offsets", "column groups", "factor", "divisor", "bias"};

static struct mk_shape weights_shape(const moekit_matrix *matrix) {
    const struct mk_format *format = mk_format(matrix->weights.format);
    int64_t rows = matrix->rows;
    int64_t columns = matrix->columns;
    switch (format->storage) {
    case MK_BLOCKS:
    case MK_BIT_STREAM:
        return (struct mk_shape){rows, 1, moekit_row_bytes(matrix->weights.format, columns)};
    case MK_COLUMN_WORDS:
        return (struct mk_shape){rows, mk_ceil_div(columns * format->layout.bits, 32), 4};
    case MK_ROW_WORDS: return (struct mk_shape){mk_ceil_div(rows, 8), columns, 4};
    default: return (struct mk_shape){rows, columns, format->layout.bits / 8};
    }
}

struct mk_shape mk_part_shape(const moekit_matrix *matrix, enum mk_part part) {
    if (part == MK_WEIGHTS) return weights_shape(matrix);
    moekit_format format = mk_matrix_part((moekit_matrix *)matrix, part)->format;
    struct mk_shape shape = {1, 1, moekit_row_bytes(format, 1)};
    if (part == MK_SCALES || part == MK_OFFSETS) {
        shape.rows = mk_ceil_div(matrix->rows, matrix->group_rows);
        shape.columns = mk_ceil_div(matrix->columns, matrix->group_columns);
    }
    if (part == MK_OFFSETS && format == MOEKIT_I32)
        shape.rows = mk_ceil_div(shape.rows * mk_format(matrix->weights.format)->layout.bits, 32);
    if (part == MK_COLUMN_GROUPS) shape.columns = matrix->columns;
    if (part == MK_BIAS) shape.columns = matrix->rows;
    return shape;
}

/* Says whether a format's zero comes from the matrix: from its offsets, or else the middle code. */
static bool takes_offsets(const struct mk_format *format) {
    return format->needs_scales && format->storage != MK_NUMBERS && !format->layout.table;
}

static bool is_float(moekit_format format) {
    return format == MOEKIT_F32 || format == MOEKIT_F16 || format == MOEKIT_BF16;
}

static bool part_fits(const moekit_matrix *matrix, enum mk_part part, moekit_format format) {
    const struct mk_format *weights = mk_format(matrix->weights.format);
    switch (part) {
    case MK_WEIGHTS: return true;
    case MK_SCALES: return weights->needs_scales && mk_scaling_of(format) != MK_SCALE_NONE;
    case MK_OFFSETS:
        if (!takes_offsets(weights)) return false;
        if (format == MOEKIT_I32)
            return weights->storage == MK_COLUMN_WORDS || 32 % weights->layout.bits == 0;
        return weights->storage == MK_BIT_STREAM && is_float(format) &&
               format == matrix->scales.format;
    case MK_COLUMN_GROUPS: return weights->needs_scales && format == MOEKIT_I32;
    default: return is_float(format);
    }
}

static moekit_status check_weights(const moekit_matrix *matrix, mk_parts parts, bool indices,
                                   moekit_error *error) {
    moekit_format id = matrix->weights.format;
    const struct mk_format *format = mk_format(id);
    if (!mk_has_part(parts, MK_WEIGHTS))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the matrix has no weights");
    if (!format) return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "unknown format %d", (int)id);
    if (indices ? id != MOEKIT_I32 && id != MOEKIT_I64 : format->storage == MK_NO_WEIGHTS)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s is no format for %s", format->name,
                       indices ? "indices" : "weights");
    if (format->storage == MK_BLOCKS && matrix->columns % format->block_weights)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "a row of %" PRId64 " is not a whole number of %s blocks of %d",
                       matrix->columns, format->name, format->block_weights);
    if (format->needs_scales && !mk_has_part(parts, MK_SCALES))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s weights need scales", format->name);
    bool words = format->storage == MK_COLUMN_WORDS || format->storage == MK_ROW_WORDS;
    if (words && !mk_has_part(parts, MK_OFFSETS))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s weights need zero points", format->name);
    bool whole_rows = format->storage == MK_BLOCKS || format->storage == MK_BIT_STREAM;
    int64_t stride = matrix->weights.column_stride;
    if (whole_rows && stride && stride != moekit_row_bytes(id, matrix->columns))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s takes no column stride", format->name);
    return MOEKIT_OK;
}

static moekit_status complete_part(moekit_matrix *matrix, enum mk_part part, moekit_error *error) {
    moekit_strided_view *view = mk_matrix_part(matrix, part);
    if (!part_fits(matrix, part, view->format)) {
        const char *name = moekit_format_name(view->format);
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s weights cannot have their %s in %s",
                       moekit_format_name(matrix->weights.format), part_names[part],
                       name ? name : "an unknown format");
    }
    MK_TRY(mk_check_range("a row stride", view->row_stride, 0, LARGEST_STRIDE, error));
    MK_TRY(mk_check_range("a column stride", view->column_stride, 0, LARGEST_STRIDE, error));
    struct mk_shape shape = mk_part_shape(matrix, part);
    if (!view->column_stride) view->column_stride = shape.element_bytes;
    if (!view->row_stride) view->row_stride = shape.columns * shape.element_bytes;
    return MOEKIT_OK;
}

moekit_status mk_matrix_complete(moekit_matrix *matrix, mk_parts parts, bool indices,
                                 moekit_error *error) {
    if (mk_max(matrix->rows, matrix->columns) > MOEKIT_MAX_DIMENSION)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "a shape of %" PRId64 " x %" PRId64 " is past the limit of %d a side",
                       matrix->rows, matrix->columns, MOEKIT_MAX_DIMENSION);
    MK_TRY(mk_check_range("the number of rows", matrix->rows, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(mk_check_range("the row length", matrix->columns, 1, MOEKIT_MAX_DIMENSION, error));
    MK_TRY(mk_check_range("group_rows", matrix->group_rows, 0, INT64_MAX, error));
    MK_TRY(mk_check_range("group_columns", matrix->group_columns, 0, INT64_MAX, error));
    matrix->group_rows = mk_min(mk_max(matrix->group_rows, 1), matrix->rows);
    if (!matrix->group_columns || matrix->group_columns > matrix->columns)
        matrix->group_columns = matrix->columns;
    MK_TRY(check_weights(matrix, parts, indices, error));
    for (int part = 0; part < MK_PART_COUNT; part++)
        if (mk_has_part(parts, part)) MK_TRY(complete_part(matrix, part, error));
    return MOEKIT_OK;
}

struct mk_layout mk_matrix_layout(const moekit_matrix *matrix, mk_parts parts) {
    const struct mk_format *format = mk_format(matrix->weights.format);
    struct mk_layout layout = format->layout;
    if (!layout.group)
        layout.group = format->needs_scales ? matrix->group_columns : matrix->columns;
    if (!format->needs_scales) return layout;
    layout.scaling = mk_scaling_of(matrix->scales.format);
    if (mk_has_part(parts, MK_OFFSETS))
        layout.offset =
            matrix->offsets.format == MOEKIT_I32 ? MK_OFFSET_ZERO_POINT : MK_OFFSET_MINIMUM;
    else if (takes_offsets(format)) layout.zero += (float)(1 << (layout.bits - 1));
    return layout;
}
