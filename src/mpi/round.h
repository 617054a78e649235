/* One rank's work in one round, between the messages.
 *
 * A token visits each rank that holds any of its experts. Sums of floats depend on their order, so
 * only the rank with its first experts may add them up. Each later expert's output is a sum of its
 * own, and the token's home adds those in ascending id. */
#ifndef MK_MPI_ROUND_H
#define MK_MPI_ROUND_H

#include "mpi/group.h"
#include "mpi/wire.h"

struct mk_round {
    /* The caller's, before it carves. */
    moekit_mpi *mpi;
    const moekit_layer *layer;
    int threads;
    int64_t top_k;
    bool shared;
    int64_t capacity; /* tokens of all ranks together */

    /* The caller's, for each round: this rank's tokens. */
    int64_t tokens;
    const float *x, *weights;
    const int32_t *ids;
    float *y;

    uint8_t *buffers[MK_FLOWS];
    struct mk_request *requests;          /* [tokens, top_k], by ascending expert */
    struct mk_token_counts *token_counts; /* [tokens] */
    uint8_t **copies;                     /* [tokens, top_k]: where each token's values go */
    struct mk_sum *awaited;               /* [tokens, top_k + 1] */
    int *cursors[2];                      /* [ranks] */
    struct mk_partial partial;
    struct mk_activations rows; /* one for each thread */
};

/* The most that a token adds to any one buffer, and to all scratch memory. */
struct mk_token_cost {
    int64_t buffer, scratch;
};

struct mk_token_cost mk_round_cost(const struct mk_round *round);

void mk_round_carve(void *object, struct mk_arena *arena);

/* The steps, in order. The first may be repeated with fewer tokens. */

/* Finds each token's ranks, and says in the offers how many guests each gets. */
void mk_round_plan(struct mk_round *round);

/* Once the offers are heard: fills the tokens' buffer. */
void mk_round_pack(struct mk_round *round);

/* Once the guests are in: runs this rank's experts for them and for its own tokens. */
moekit_status mk_round_serve(struct mk_round *round, moekit_workspace *workspace,
                             moekit_error *error);

/* Once the sums are in: writes y. */
void mk_round_combine(const struct mk_round *round);

#endif
