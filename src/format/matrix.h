/* The parts of a moekit_matrix (weights, scales, offsets and so on), their shapes, and the layout
 * that they make together. */
#ifndef MK_FORMAT_MATRIX_H
#define MK_FORMAT_MATRIX_H

#include "base/error.h"
#include "format/layout.h"
#include <moekit/matrix.h>

enum mk_part {
    MK_WEIGHTS,
    MK_SCALES,
    MK_OFFSETS,
    MK_COLUMN_GROUPS,
    MK_FACTOR,
    MK_DIVISOR,
    MK_BIAS,
    MK_PART_COUNT
};

static inline moekit_strided_view *mk_matrix_part(moekit_matrix *matrix, enum mk_part part) {
    moekit_strided_view *views[] = {&matrix->weights,       &matrix->scales, &matrix->offsets,
                                    &matrix->column_groups, &matrix->factor, &matrix->divisor,
                                    &matrix->bias};
    return views[part];
}

/* A set of parts, with bit p for part p. A part that is still in a file is present although its
 * `data` is NULL. */
typedef unsigned mk_parts;

static inline bool mk_has_part(mk_parts parts, enum mk_part part) { return parts >> part & 1; }

/* A part's shape in elements. A whole row of GGUF blocks or of a bit stream counts as one
 * element. */
struct mk_shape {
    int64_t rows, columns, element_bytes;
};

struct mk_shape mk_part_shape(const moekit_matrix *matrix, enum mk_part part);

/* Returns the bytes of a part's elements, not counting any gaps between them. */
static inline int64_t mk_part_bytes(const moekit_matrix *matrix, enum mk_part part) {
    struct mk_shape shape = mk_part_shape(matrix, part);
    return shape.rows * shape.columns * shape.element_bytes;
}

/* Returns the bytes from a view's first element to the end of its last. */
static inline int64_t mk_view_extent(const moekit_strided_view *view, struct mk_shape shape) {
    return (shape.rows - 1) * view->row_stride + (shape.columns - 1) * view->column_stride +
           shape.element_bytes;
}

static inline const uint8_t *mk_view_at(const moekit_strided_view *view, int64_t row,
                                        int64_t column) {
    return (const uint8_t *)view->data + row * view->row_stride + column * view->column_stride;
}

/* Refuses a matrix that cannot be read, and fills in the strides and group sizes that zeros stand
 * for. It is then called completed. With `indices`, the matrix must hold I32 or I64 instead of
 * weights. */
moekit_status mk_matrix_complete(moekit_matrix *matrix, mk_parts parts, bool indices,
                                 moekit_error *error);

/* The matrix must be completed. */
struct mk_layout mk_matrix_layout(const moekit_matrix *matrix, mk_parts parts);

#endif
