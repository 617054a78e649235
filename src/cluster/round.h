/* One rank's work in one round, between the messages.
 *
 * A token is sent to each rank that holds any of its experts. A sum of floats depends on its order,
 * so only the rank with the token's first experts may add their outputs up. Each later expert's
 * output comes back as a sum of its own, and the rank that owns the token adds those in ascending
 * id. */
#ifndef MK_CLUSTER_ROUND_H
#define MK_CLUSTER_ROUND_H

#include "cluster/wire.h"

/* Where each peer's bytes lie in a buffer, as MPI_Alltoallv() takes it. */
struct mk_blocks {
    int *bytes, *starts; /* [peers] */
};

/* The four buffers of a round: tokens sent, tokens received, sums sent and sums received. */
enum mk_flow { MK_TOKENS_OUT, MK_TOKENS_IN, MK_SUMS_OUT, MK_SUMS_IN, MK_FLOWS };

/* What passes between this rank and each peer in a round. A peer is a rank, or a slice of one. */
struct mk_traffic {
    int peers, own;                  /* `own` is this rank's number among them */
    int32_t *tokens_out, *tokens_in; /* [peers] */
    struct mk_blocks blocks[MK_FLOWS];
};

void mk_traffic_take(struct mk_traffic *traffic, struct mk_arena *arena);

struct mk_round {
    /* The caller sets these before mk_round_carve(). */
    struct mk_traffic *traffic;
    /* Says who computes an expert for one of this rank's tokens. Each peer has a run of them. */
    int (*peer_of)(const struct mk_round *round, int64_t token, int32_t expert);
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
    int *cursors[2];                      /* [peers] */
    struct mk_partial partial;
    struct mk_activations rows; /* one for each thread */
};

/* Sets `capacity` to the most tokens that a round may have. */
moekit_status mk_round_choose_capacity(struct mk_round *round, moekit_error *error);

void mk_round_carve(void *object, struct mk_arena *arena);

/* The same for a rank without tokens of its own, which supplies the buffers itself. */
void mk_round_carve_for_server(struct mk_round *round, struct mk_arena *arena);

/* Refuses bytes that are not `capacity` tokens for this layer's own experts, and gives the size of
 * their sums. */
moekit_status mk_round_check_tokens(const struct mk_round *round, const uint8_t *tokens,
                                    int64_t bytes, int64_t *sum_bytes, moekit_error *error);

/* The steps of a round, in order. The first may be repeated with fewer tokens. */

/* Finds each token's peers, and counts the traffic's `tokens_out`. */
void mk_round_plan(struct mk_round *round);

/* Fills the buffer of outgoing tokens, once the traffic's `tokens_in` are known. */
void mk_round_pack(struct mk_round *round);

/* Runs this rank's experts for the tokens that have arrived and for its own. */
moekit_status mk_round_serve(struct mk_round *round, moekit_workspace *workspace,
                             moekit_error *error);

/* Writes the routed experts' y, once the sums have arrived. */
void mk_round_combine(const struct mk_round *round);

#endif
