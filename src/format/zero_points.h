/* Zero points, which neighbouring rows keep in the same 32-bit words. Each function takes a
 * completed matrix whose offsets are I32 and in memory. */
#ifndef MK_FORMAT_ZERO_POINTS_H
#define MK_FORMAT_ZERO_POINTS_H

#include "format/matrix.h"

/* What a checkpoint's config says of its matrices. In a symmetric one, every zero point is the
 * middle code. */
enum mk_symmetry { MK_NONE_SYMMETRIC, MK_SOME_SYMMETRIC, MK_ALL_SYMMETRIC };

/* Returns the nibble in which AWQ stores a row. */
static inline int mk_awq_nibble(int64_t row) { return (int)(row % 8 / 2 + row % 2 * 4); }

/* Gives the zero point of each group in one row of groups. */
void mk_split_zero_points(const moekit_matrix *matrix, int64_t row, uint8_t *zero_points);

/* Says whether every zero point is meant to be the middle code. Writers of symmetric GPTQ disagree
 * on how to store that, since most engines never look. `spare` has room for a row's zero points. */
bool mk_is_symmetric(const moekit_matrix *matrix, enum mk_symmetry stated, uint8_t *spare);

#endif
