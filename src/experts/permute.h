#ifndef MK_EXPERTS_PERMUTE_H
#define MK_EXPERTS_PERMUTE_H

#include "base/error.h"
#include <moekit/stages.h>

/* Refuses a shape past the limits, and an id outside [-1, experts). */
moekit_status mk_check_ids(const int32_t *ids, int64_t tokens, int64_t top_k, int64_t experts,
                           moekit_error *error);

/* moekit_sort() for `count` ids that have been checked. */
void mk_sort(const int32_t *ids, int64_t count, int64_t experts, int64_t *offsets,
             int64_t *requests);

/* The arguments of moekit_combine(). */
struct mk_combination {
    const float *rows;
    int64_t row_count, columns;
    const int64_t *positions;
    const float *weights;
    int64_t tokens, top_k;
};

moekit_status mk_check_combination(const struct mk_combination *combination, moekit_error *error);

void mk_combine_token(const struct mk_combination *combination, int64_t token, float *y);

#endif
