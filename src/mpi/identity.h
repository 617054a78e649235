#ifndef MK_MPI_IDENTITY_H
#define MK_MPI_IDENTITY_H

#include "layer/layer.h"
#include "mpi/group.h"

/* Collective. Refuses shards that would not add up to one layer, and names what differs. */
moekit_status mk_check_same_layer(moekit_mpi *mpi, const moekit_layer *layer, moekit_error *error);

#endif
