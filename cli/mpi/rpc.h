/* Rank 0 runs the command. Before each collective call it broadcasts which one, as a remote
 * procedure call, so that the other ranks join it with no tokens of their own. */
#ifndef MK_CLI_MPI_RPC_H
#define MK_CLI_MPI_RPC_H

#include "mpi/group.h"
#include "process_group.h"
#include <moekit/cluster.h>

enum rpc_kind { RPC_CACHE, RPC_LAYER, RPC_LOAD, RPC_RESIDENT, RPC_EXPERTS, RPC_COUNT, RPC_EXIT };

struct rpc {
    int32_t kind;
    int32_t serial;   /* the layer, counted from 1 in the order of making; 0 for none */
    int32_t argument; /* a new layer's index, a call's top_k, or the exit status */
};

/* Rank 0 sends it and the others receive it. */
static inline moekit_status broadcast_rpc(moekit_mpi *mpi, struct rpc *rpc, moekit_error *error) {
    return mk_mpi_broadcast(mpi, rpc, sizeof *rpc, 0, error);
}

/* Collective, as RPC_LOAD and RPC_COUNT ask. */
moekit_status load_on_all_ranks(moekit_mpi *mpi, const moekit_layer *layer, moekit_error *error);
struct summed_counters count_on_all_ranks(moekit_mpi *mpi, const moekit_layer *layer);

/* Rank 0's side and the other ranks'. Both return the exit status. */
int lead(moekit_mpi *mpi, main_function *run, int argc, char **argv);
int follow(moekit_mpi *mpi, int argc, char **argv);

/* Rank 0's side if the others run `moekit serve` instead. Says whether one of them was `lost`. */
int lead_cluster(main_function *run, int argc, char **argv, bool *lost);

#endif
