/* A whole model over the memory of several machines, started by MPI's launcher.
 *
 * Rank 0 is the leader. It gives its cluster to layers through moekit_options, and uses them as any
 * others, with the same bits. Each other rank is a server: it holds a share of every layer's routed
 * experts, in proportion to its memory, and computes those for the leader.
 *
 * moekit reaches MPI through a small module, its transport, so a program links with no MPI. MPI
 * has no authentication or encryption: use it only on a network that you trust. */
#ifndef MOEKIT_CLUSTER_H
#define MOEKIT_CLUSTER_H

#include <moekit/cache.h>
#include <moekit/model.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MOEKIT_CLUSTER_TAG 19787 /* of all of a cluster's MPI messages */

typedef struct moekit_cluster_options {
    size_t size;
    /* The folder of libmoekit_transport.so. NULL means the libexec/moekit that was installed with
     * the library. $MOEKIT_TRANSPORT_DIR overrides both. */
    const char *transport_dir;
    /* As MPI_Comm_c2f() gives it. Without one it is MPI_COMM_WORLD, and the cluster starts and ends
     * MPI unless that is running. MPI needs MPI_THREAD_SERIALIZED, or MPI_THREAD_MULTIPLE if the
     * program calls it too while the cluster exists. */
    int32_t communicator;
    bool has_communicator;
    /* The seconds after which the leader takes a silent rank for lost, at least 1. A rank that is
     * only busy is not silent. 0 means $MOEKIT_MPI_TIMEOUT, else 30. */
    double timeout;

    /* These are for a server. */
    /* It uses its own instruction set even if the leader has another. Results then differ from one
     * process's in their rounding, and tokens travel as floats. */
    bool unequal_bits;
    int64_t memory; /* its experts' budget; 0: its part of what its machine has free */
} moekit_cluster_options;

static inline moekit_cluster_options moekit_default_cluster_options(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_cluster_options);
}

/* How many ranks a launcher has started this process among, as far as its variables tell. It is 1
 * without a launcher, and with MOEKIT_MPI=0. */
MOEKIT_API int64_t moekit_launched_ranks(void);

/* For rank 0. Waits until every other rank serves. `options` may be NULL.
 *
 * The first layer fixes the shares, and the budget of its cache counts as the leader's memory. A
 * layer of a cluster has no backward pass and no device. Its counters, pins and prefetches cover
 * the leader's own experts. Calls from several threads take turns. A server's failure fails one
 * call. Once a rank is lost, every call fails with MOEKIT_ERR_IO. */
MOEKIT_API moekit_status moekit_cluster_create(const moekit_cluster_options *options,
                                               moekit_cluster **cluster, moekit_error *error);

/* Lets the servers end, after which its layers can only be freed. It fails if a rank is lost. End
 * the process without MPI_Finalize() then, which could wait forever. */
MOEKIT_API moekit_status moekit_cluster_close(moekit_cluster *cluster, moekit_error *error);

/* Closes it too, unless that has been done. */
MOEKIT_API void moekit_cluster_free(moekit_cluster *cluster);

/* The leader's part of moekit_automatic_budget(), if servers share its machine. */
MOEKIT_API int64_t moekit_cluster_budget(const moekit_cluster *cluster, int64_t reserve);

/* The fraction of the experts that a rank holds; 0 until the first layer is made. */
MOEKIT_API double moekit_cluster_share(const moekit_cluster *cluster, int64_t rank);

typedef struct moekit_cluster_info {
    size_t size;
    int64_t ranks, machines;
    bool unequal_bits;   /* some server has used another instruction set */
    int64_t round_trips; /* times that the leader asked any servers to compute, and waited */
    int64_t bytes_sent, bytes_received; /* for those */
    double seconds_waited;              /* for those, with nothing left to compute */
} moekit_cluster_info;

static inline moekit_cluster_info moekit_default_cluster_info(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_cluster_info);
}

MOEKIT_API void moekit_cluster_describe(moekit_cluster *cluster, moekit_cluster_info *info);

/* For the other ranks. Serves the leader's layers from the same model, until the leader closes its
 * cluster or is lost. The precision, `quantize` and the cache are not taken from `layer_options`,
 * since the first two are the leader's. Either options may be NULL. After a failure, end the
 * process without MPI_Finalize(), so that the launcher ends the rest. */
MOEKIT_API moekit_status moekit_cluster_serve(moekit_model *model,
                                              const moekit_cluster_options *options,
                                              const moekit_options *layer_options,
                                              moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
