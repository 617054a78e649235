/* The calls that `bench` times. Each takes fresh input and the next layer of a set. */
#ifndef MK_CLI_BENCH_CALLS_H
#define MK_CLI_BENCH_CALLS_H

#include "bench/layer_set.h"
#include "caching.h"
#include "os/pages.h"

enum { MOST_COUNTS = 64 };

struct plan {
    int64_t counts[MOST_COUNTS]; /* of tokens */
    int count;
    double seconds, skew;
};

moekit_status read_plan(const struct arguments *arguments, struct plan *plan, moekit_error *error);

struct calls {
    struct plan plan;
    struct caching caching;
    struct layer_set set;
    moekit_workspace *workspace;
    struct mk_pages pages;
    uint64_t random;
    int64_t tokens, turn;
    float *x, *y, *weights;
    int32_t *token_ids, *ids;
    int64_t *offsets, *requests;

    /* With a device: a copy of x, then room for y, then a copy of the token ids. */
    moekit_device_array on_device;
    int64_t device_bytes;
    moekit_error upload; /* how the last copy went */
};

/* Close them whether this succeeds or not. */
moekit_status calls_open(struct calls *calls, const struct arguments *arguments,
                         moekit_error *error);
void calls_close(struct calls *calls);

moekit_status calls_set_tokens(struct calls *calls, int64_t tokens, moekit_error *error);

static inline const moekit_layer *calls_layer(const struct calls *calls) {
    return calls->set.layers[calls->turn % calls->set.count];
}

static inline struct summed_counters calls_totals(const struct calls *calls) {
    return calls->set.processes->count(calls->set.layers[0]);
}

void calls_fill_input(struct calls *calls);
moekit_status calls_route(struct calls *calls, moekit_error *error);

/* The two halves of a struct timed_call. */
void calls_advance(void *context);
moekit_status calls_forward(void *context, moekit_error *error);

/* The worst token's error on the first layer, against the reference, which routes for itself unless
 * a lossy rule is on. */
moekit_status calls_verify(struct calls *calls, double *worst, moekit_error *error);

#endif
