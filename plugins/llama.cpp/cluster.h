/* Under mpirun the host leads a cluster, whose other ranks hold most of the experts. */
#ifndef CLUSTER_H
#define CLUSTER_H

#include <moekit/cluster.h>

/* Sets `settings.cluster` if a launcher has started other ranks. On a failure, says why and returns
 * false. */
bool cluster_join(void);

/* Loads a new layer on all ranks at once. */
moekit_status cluster_load(const moekit_layer *layer, moekit_error *error);

#endif
