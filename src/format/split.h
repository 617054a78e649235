#ifndef MK_FORMAT_SPLIT_H
#define MK_FORMAT_SPLIT_H

#include "base/arena.h"
#include "format/matrix.h"

/* Takes the arrays for a row of `columns` in that layout, with room to pad its last group. */
struct mk_row mk_row_take(struct mk_arena *arena, const struct mk_layout *layout, int64_t columns);

/* Returns the row of the weights' view that holds row `row` of the matrix. */
int64_t mk_stored_row(const moekit_matrix *matrix, int64_t row);

/* Splits a row into codes and scales. Its weights start at `stored`, and the other parts are read
 * from `matrix`. */
void mk_split_row(const moekit_matrix *matrix, const struct mk_layout *layout, int64_t row,
                  const uint8_t *stored, const struct mk_row *out);

#endif
