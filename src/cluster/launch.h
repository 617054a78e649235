/* Joins the ranks that a launcher has started. */
#ifndef MK_CLUSTER_LAUNCH_H
#define MK_CLUSTER_LAUNCH_H

#include "base/error.h"
#include "cluster/transport/transport.h"
#include <moekit/cluster.h>

/* Loads the transport, and starts MPI unless it is running. */
moekit_status mk_open_endpoint(const moekit_cluster_options *options,
                               const struct mk_transport **transport, struct mk_endpoint *endpoint,
                               moekit_error *error);

#endif
