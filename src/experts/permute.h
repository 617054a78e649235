#ifndef MK_EXPERTS_PERMUTE_H
#define MK_EXPERTS_PERMUTE_H

#include "base/error.h"
#include "base/numbers.h"
#include <moekit/stages.h>

/* Refuses a shape past the limits, and an id outside [-1, experts). */
moekit_status mk_check_ids(const int32_t *ids, int64_t tokens, int64_t top_k, int64_t experts,
                           moekit_error *error);

/* moekit_sort() for `count` ids that have been checked. */
void mk_sort(const int32_t *ids, int64_t count, int64_t experts, int64_t *offsets,
             int64_t *requests);

/* The same order for at most MOEKIT_MAX_TOP_K ids, such as one token's. Its time does not depend on
 * the number of experts, but grows with the square of `count`. Returns how many ids are not -1. */
int64_t mk_sort_short(const int32_t *ids, int64_t count, int64_t *requests);

/* Consecutive sorted requests for one expert. */
struct mk_batch {
    int64_t expert;
    int64_t first, count; /* positions in the sorted order */
};

/* Passes that keep arrays between their matmuls take the sorted requests a segment at a time, which
 * bounds those arrays. This gives the end of the segment that starts at position `begin`: it has as
 * many whole experts before number `experts` as fit in `capacity` requests, or else that many
 * requests of one expert. */
int64_t mk_segment_end(const int64_t *offsets, int64_t experts, int64_t begin, int64_t capacity);

/* An expert's requests between positions `begin` and `end`. There may be none. */
static inline struct mk_batch mk_batch_within(const int64_t *offsets, int64_t expert, int64_t begin,
                                              int64_t end) {
    int64_t first = mk_max(offsets[expert], begin);
    return (struct mk_batch){expert, first, mk_max(0, mk_min(offsets[expert + 1], end) - first)};
}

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
