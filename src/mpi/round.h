/* One rank's work in one round, between the messages.
 *
 * A token is sent to each rank that holds any of its experts. A sum of floats depends on its order,
 * so only the rank with the token's first experts may add their outputs up. Each later expert's
 * output comes back as a sum of its own, and the rank that owns the token adds those in ascending
 * id. */
#ifndef MK_MPI_ROUND_H
#define MK_MPI_ROUND_H

#include "mpi/group.h"
#include "mpi/wire.h"

struct mk_round {
    /* The caller sets these before mk_round_carve(). */
    moekit_mpi *mpi;
    const moekit_layer *layer;
    int threads;
    int64_t top_k;
    bool shared;
    int64_t capacity; /* tokens of all ranks together */

    struct mk_experts_io own; /* this rank's tokens, which the caller sets for each round */

    uint8_t *buffers[MK_FLOWS];
    struct mk_request *requests;          /* [tokens, top_k], by ascending expert */
    struct mk_token_counts *token_counts; /* [tokens] */
    uint8_t **copies;                     /* [tokens, top_k]: where each token's values go */
    struct mk_sum *awaited;               /* [tokens, top_k + 1] */
    int *cursors[2];                      /* [ranks] */
    struct mk_partial partial;
    struct mk_activations rows; /* one for each thread */
};

/* The most bytes that one token adds to any one buffer, and to all scratch memory. */
struct mk_token_cost {
    int64_t buffer, scratch;
};

struct mk_token_cost mk_round_cost(const struct mk_round *round);

void mk_round_carve(void *object, struct mk_arena *arena);

/* The steps of a round, in order. The first may be repeated with fewer tokens. */

/* Finds each token's ranks, and writes in the headers how many tokens each rank gets. */
void mk_round_plan(struct mk_round *round);

/* Fills the buffer of outgoing tokens, once the headers have been exchanged. */
void mk_round_pack(struct mk_round *round);

/* Runs this rank's experts for the tokens that have arrived and for its own. */
moekit_status mk_round_serve(struct mk_round *round, moekit_workspace *workspace,
                             moekit_error *error);

/* Writes the routed experts' y, once the sums have arrived. */
void mk_round_combine(const struct mk_round *round);

#endif
