/* Another engine's output beside moekit's, token by token. */
#ifndef MK_CLI_CHECK_COMPARISON_H
#define MK_CLI_CHECK_COMPARISON_H

#include "job.h"
#include "os/pages.h"

enum routing_verdict {
    ROUTING_SAME,     /* or not known */
    ROUTING_NEAR_TIE, /* rounding the logits to bf16 could explain it */
    ROUTING_DIFFERENT,
};

struct comparison {
    struct job job;
    const struct arguments *arguments;
    moekit_options options;
    double tolerance;
    struct mk_npy theirs, their_ids; /* `their_ids.data` may be NULL */

    /* By token. */
    float *logits;
    int32_t *our_ids;
    int32_t *ids; /* what the errors are measured with: theirs if known, else the likeliest */
    enum routing_verdict *verdicts;
    double *errors;
    int64_t *worst_first;

    /* Room for one batch of tokens. */
    float *x, *y, *weights, *scores, *ranks;
    int32_t *batch_ids;
    struct mk_pages pages;
};

/* Close the comparison whether this succeeds or not. */
moekit_status comparison_make(struct comparison *comparison, const struct arguments *arguments,
                              moekit_error *error);
void comparison_close(struct comparison *comparison);

/* The errors of the listed tokens if `layer` computes them, with the comparison's logits and ids.
 * With `weigh_by_rank`, the correction bias enters the weights. */
moekit_status measure_errors(struct comparison *comparison, const moekit_layer *layer,
                             bool weigh_by_rank, const int64_t *tokens, int64_t count,
                             double *errors, moekit_error *error);

/* Whether `id` is among a token's experts. */
bool has_expert(const int32_t *ids, int64_t top_k, int32_t id);

#endif
