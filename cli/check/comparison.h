/* Another engine's output beside moekit's, token by token. */
#ifndef MK_CLI_CHECK_COMPARISON_H
#define MK_CLI_CHECK_COMPARISON_H

#include "check/factor.h"
#include "device.h"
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
    struct mk_npy theirs;
    struct mk_npy their_ids, their_weights; /* their `data` is NULL if they are not given */

    /* By token. */
    float *logits;
    int32_t *our_ids;
    int32_t *ids;   /* what the errors are measured with: theirs if known, else the likeliest */
    float *weights; /* the right ones for `ids` */
    enum routing_verdict *verdicts;
    double *errors, *weight_errors;
    int64_t *worst_first;

    /* With their weights. Some engines leave the routed scale out of them, and apply it to the sum:
     * it is then put in, before they are compared. */
    bool weights_lack_scale;
    struct factor weights_factor;

    /* Scratch. */
    float *y;                         /* for one batch of tokens */
    float *scores, *selection_scores; /* for one token, like the rest */
    float *nudged_weights;
    int32_t *nudged_ids;
    struct mk_pages pages;
};

/* Close the comparison whether this succeeds or not. */
moekit_status comparison_make(struct comparison *comparison, const struct arguments *arguments,
                              moekit_error *error);
void comparison_close(struct comparison *comparison);

static inline const float *logits_of(const struct comparison *comparison, int64_t token) {
    return comparison->logits + token * comparison->job.info.experts;
}

/* For the layers that make mistakes: a device has no separate stages. */
static inline moekit_options cpu_options(const struct comparison *comparison) {
    return without_device(comparison->options);
}

/* Whether `id` is among a token's experts. */
bool has_expert(const int32_t *ids, int64_t top_k, int32_t id);

#endif
