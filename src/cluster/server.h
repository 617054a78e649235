#ifndef MK_CLUSTER_SERVER_H
#define MK_CLUSTER_SERVER_H

#include "cluster/link.h"

/* moekit_cluster_serve() on a link that is open, for options of this release's size. Closes the
 * link if it succeeds, and gives the counters of the server's cache as the leader left it. */
moekit_status mk_serve(struct mk_link *link, moekit_model *model,
                       const moekit_cluster_options *options, const moekit_options *layer_options,
                       moekit_cache_counters *counters, moekit_error *error);

#endif
