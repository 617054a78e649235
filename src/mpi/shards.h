#ifndef MK_MPI_SHARDS_H
#define MK_MPI_SHARDS_H

#include "layer/layer.h"
#include "mpi/group.h"

/* Refuses a layer that is not this rank's shard. */
moekit_status mk_check_shard(const moekit_mpi *mpi, const moekit_layer *layer, moekit_error *error);

/* Refuses a call for another layer than rank 0's. */
moekit_status mk_check_serial(int32_t own, int32_t first, moekit_error *error);

#endif
