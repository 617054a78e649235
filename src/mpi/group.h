/* The ranks of a communicator, the collective operations on them, and how a failure on one reaches
 * all. */
#ifndef MK_MPI_GROUP_H
#define MK_MPI_GROUP_H

#include "cluster/round.h"
#include "os/pages.h"
#include <moekit/mpi.h>

/* What one rank tells another before each round. */
struct mk_round_header {
    int32_t failed;
    int32_t serial, top_k; /* the layer's serial number and the call's top_k */
    int32_t capacity;      /* the most tokens of all ranks that it can take in a round */
    int32_t tokens, more;  /* its own tokens in this round, and whether more follow */
    int32_t remote_tokens; /* how many of them it sends to the receiver of this header */
};

struct moekit_mpi {
    MPI_Comm communicator;
    int rank, ranks, machines;
    int memory_sharers, cpu_sharers; /* ranks that share them, including this one */
    int32_t serials;
    moekit_mpi_counters counters;

    /* These are allocated once, so that a rank that has run out of memory can still tell the
     * others. */
    struct mk_pages lists;
    struct mk_round_header *sent_headers, *received_headers; /* [ranks] */
    struct mk_traffic traffic;

    struct mk_pages routing, round;
};

/* Rank 0 holds the last experts, because it is the likeliest to bring the tokens. The rank with a
 * token's first experts can return their sum as one row, so that saving should go to another
 * rank. */
static inline int mk_rank_of_part(int ranks, int64_t part) { return (int)((part + 1) % ranks); }

static inline struct mk_shard mk_own_shard(const moekit_mpi *mpi) {
    return (struct mk_shard){(mpi->rank + mpi->ranks - 1) % mpi->ranks, mpi->ranks,
                             .sharers = mpi->memory_sharers};
}

/* Turns what an MPI function returned into a status. */
moekit_status mk_mpi_check(int code, moekit_error *error);

/* These are collective. They may wait for long, and leave the CPU to others while they do. */
moekit_status mk_mpi_broadcast(const moekit_mpi *mpi, void *data, int bytes, int root,
                               moekit_error *error);
moekit_status mk_mpi_reduce(const moekit_mpi *mpi, void *values, int count, MPI_Datatype type,
                            MPI_Op operation, moekit_error *error);
moekit_status mk_mpi_exchange_headers(moekit_mpi *mpi, moekit_error *error);

/* Collective. Sends buffer `out` and receives the one after it in enum mk_flow. It does not sleep,
 * so call it only when the ranks have just synchronised. */
moekit_status mk_mpi_transfer(const moekit_mpi *mpi, enum mk_flow out, const uint8_t *from,
                              uint8_t *to, moekit_error *error);

#endif
