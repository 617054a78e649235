/* One pass of the experts over a chunk of routed tokens. */
#ifndef MK_EXPERTS_PASS_H
#define MK_EXPERTS_PASS_H

#include "experts/partial.h"
#include "options/workspace.h"

/* Up to MK_MAX_TOKENS sorted requests for one expert. */
struct mk_batch {
    int64_t expert;
    int64_t first, count; /* sorted positions */
};

struct mk_pass {
    const moekit_layer *layer;
    int threads;
    int64_t capacity; /* tokens */
    int64_t top_k;
    bool shared;

    int64_t tokens;
    const float *x;
    float *y;
    const struct mk_partial *partial; /* if not NULL, its sums stand in place of y */

    /* The shared expert's requests follow the routed ones, and so do its batches. */
    int64_t routed_requests, routed_batches, batch_count;
    int32_t *sorted_tokens;
    int32_t *sorted_sums; /* the same array, but in a partial pass */
    float *sorted_weights;
    struct mk_batch *batches;

    void *scratch; /* carved by the method below, which alone knows its type */
};

static inline int64_t mk_most_batches(const struct mk_pass *pass) {
    int64_t requests = pass->capacity * (pass->top_k + 1);
    return pass->layer->info.experts + 1 + requests / MK_MAX_TOKENS;
}

/* Of the tokens, those in x. */
static inline int64_t mk_own_tokens(const struct mk_pass *pass) {
    return pass->partial ? pass->partial->own_tokens : pass->tokens;
}

/* How many rows add up for this many tokens. */
static inline int64_t mk_sum_count(const struct mk_pass *pass, int64_t tokens) {
    return pass->partial ? pass->partial->sum_count : tokens;
}

static inline int mk_batch_kind(const struct mk_pass *pass, const struct mk_batch *batch) {
    return batch->expert == pass->layer->info.experts ? MK_SHARED : MK_ROUTED;
}

/* A way to compute y from x and the batches. It reads all of x before it writes y. A token's
 * experts add up in ascending id, the shared one last. */
struct mk_method {
    void *(*take_scratch)(const struct mk_pass *pass, struct mk_arena *arena);
    moekit_status (*run)(const struct mk_pass *pass, moekit_error *error);
};

extern const struct mk_method mk_fused_method, mk_reference_method;

#endif
