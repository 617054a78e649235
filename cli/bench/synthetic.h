/* Random weights in any format, for benchmarks and tests. */
#ifndef MK_CLI_BENCH_SYNTHETIC_H
#define MK_CLI_BENCH_SYNTHETIC_H

#include "base/error.h"
#include "base/random.h"
#include <moekit/matrix.h>

/* Bell-shaped, with mean 0. */
void fill_random(uint64_t *state, float deviation, float *values, int64_t count);

/* A way that checkpoints store a matrix. */
struct recipe {
    const char *name;
    moekit_format weights, scales;
    int64_t group_rows, group_columns;
    enum { NO_OFFSETS, MINIMUMS, ZERO_POINTS } offsets;
    bool scattered;
    const char *down; /* the down projections' recipe, if they have another */
};

/* The plain and GGUF formats, then those of safetensors. False past the last. */
bool recipe_at(int index, struct recipe *recipe);

/* Letter case does not matter. "A+B" has B for the down projections, and points into `name`. */
moekit_status find_recipe(const char *name, struct recipe *recipe, moekit_error *error);

/* Weights whose root mean square is near 1 / sqrt(columns). Free the matrix with
 * free_random_matrix() whether this succeeds or not. */
moekit_status random_matrix(const struct recipe *recipe, int64_t rows, int64_t columns,
                            uint64_t *state, moekit_matrix *matrix, moekit_error *error);
void free_random_matrix(moekit_matrix *matrix);

#endif
