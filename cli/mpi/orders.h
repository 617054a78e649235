/* Rank 0 runs the command. Before each collective step it sends an order, so that the other ranks
 * take the same step, with no tokens of their own. */
#ifndef MK_CLI_MPI_ORDERS_H
#define MK_CLI_MPI_ORDERS_H

#include "mpi/group.h"
#include "team.h"

enum order_kind {
    ORDER_CACHE,
    ORDER_LAYER,
    ORDER_LOAD,
    ORDER_RESIDENT,
    ORDER_EXPERTS,
    ORDER_COUNT,
    ORDER_EXIT
};

struct order {
    int32_t kind;
    int32_t serial; /* of the layer that it is about */
    int32_t number; /* a new layer's index, the slots of a call, or the exit status */
};

/* Rank 0 sends it and the others receive it. */
static inline moekit_status pass_order(moekit_mpi *mpi, struct order *order, moekit_error *error) {
    return mk_mpi_broadcast(mpi, order, sizeof *order, 0, error);
}

/* Collective, as ORDER_LOAD and ORDER_COUNT ask. */
moekit_status load_together(moekit_mpi *mpi, const moekit_layer *layer, moekit_error *error);
struct totals count_together(moekit_mpi *mpi, const moekit_layer *layer);

/* Rank 0's side and the other ranks'. Both return the exit status. */
int lead(moekit_mpi *mpi, program *run, int argc, char **argv);
int follow(moekit_mpi *mpi, int argc, char **argv);

#endif
