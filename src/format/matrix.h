/* The shapes of a matrix's parts. */
#ifndef MK_FORMAT_MATRIX_H
#define MK_FORMAT_MATRIX_H

#include "base/error.h"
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

static inline moekit_grid *mk_matrix_part(moekit_matrix *matrix, enum mk_part part) {
    moekit_grid *grids[] = {&matrix->weights,       &matrix->scales, &matrix->offsets,
                            &matrix->column_groups, &matrix->factor, &matrix->divisor,
                            &matrix->bias};
    return grids[part];
}

#endif
