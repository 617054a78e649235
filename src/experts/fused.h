/* The fused pass: the experts of one chunk of tokens, whose requests have been sorted into
 * batches. */
#ifndef MK_EXPERTS_FUSED_H
#define MK_EXPERTS_FUSED_H

#include "experts/partial.h"
#include "experts/permute.h"
#include "options/workspace.h"

struct mk_pass {
    const moekit_layer *layer;
    int threads;
    int64_t capacity; /* the most tokens in a chunk */

    struct mk_experts_io io; /* of the current chunk */
    /* If this is not NULL, its sums are written instead of the routed experts' y, and its remote
     * tokens follow those of `io`. */
    const struct mk_partial *partial;

    /* The shared expert's requests follow the routed ones, and so do its batches. */
    int64_t routed_requests, routed_batches, batch_count;
    int32_t *sorted_tokens;
    /* The sum that each request adds to. Outside a partial pass, this is `sorted_tokens`. */
    int32_t *sorted_sums;
    float *sorted_weights;
    struct mk_batch *batches;

    struct mk_fused_scratch *scratch;
};

static inline int64_t mk_most_batches(const struct mk_pass *pass) {
    int64_t requests = pass->capacity * (pass->io.top_k + 1);
    return pass->layer->info.experts + 1 + requests / MK_MAX_TOKENS;
}

static inline int64_t mk_pass_tokens(const struct mk_pass *pass) {
    return pass->io.tokens + (pass->partial ? pass->partial->remote_count : 0);
}

static inline int mk_batch_kind(const struct mk_pass *pass, const struct mk_batch *batch) {
    return batch->expert == pass->layer->info.experts ? MK_SHARED : MK_ROUTED;
}

/* Takes the pass's `scratch`, for up to `capacity` tokens. */
struct mk_fused_scratch *mk_fused_take_scratch(const struct mk_pass *pass, struct mk_arena *arena);

/* Computes y from x and the batches. It reads all of x before it writes y. A token's experts are
 * added in ascending id, and the shared one last. */
moekit_status mk_fused_run(const struct mk_pass *pass, moekit_error *error);

#endif
