/* The leader's side of a cluster: its members, and the asking and answering that all calls share.
 */
#ifndef MK_CLUSTER_LEADER_H
#define MK_CLUSTER_LEADER_H

#include "cluster/shares.h"
#include "layer/layer.h"
#include <pthread.h>
#include <stdatomic.h>

struct moekit_cluster {
    const struct mk_remote *functions; /* first, for mk_remote_of() */
    atomic_llong references;           /* the caller's, and one for each layer */
    struct mk_link *link;
    int ranks;
    struct mk_member *members;

    /* Replies come in the order of their orders, so one call at a time may be waiting for any. */
    pthread_mutex_t turn;
    bool closed;
    bool divided; /* the shares are fixed */
    bool streams; /* some server's experts have been seen not to fit */
    int32_t serials;
    moekit_cluster_info info;
    struct mk_pages round;
};

struct mk_remote_layer {
    moekit_cluster *cluster;
    int32_t serial;           /* 0 until the servers have been told of it */
    struct mk_share shares[]; /* [ranks] */
};

/* Fails at once if a rank is lost. Otherwise mk_end_turn() must follow. */
moekit_status mk_begin_turn(moekit_cluster *cluster, moekit_error *error);
void mk_end_turn(moekit_cluster *cluster);

/* Drops a reference. */
void mk_cluster_release(moekit_cluster *cluster);

/* Returns a message with room for a body of `bytes`, or NULL when out of memory. */
struct mk_message *mk_order_create(const moekit_layer *layer, struct mk_order order, int64_t bytes);

/* Waits for a server's reply, and copies out its body, which must have `bytes` bytes.
 *
 * A call must take all its replies even after one has failed, or the next call would find them. So
 * this takes the call's `status` so far, and keeps it and its `error` if that is a failure. */
moekit_status mk_take_reply(moekit_cluster *cluster, int rank, void *body, int64_t bytes,
                            moekit_status status, moekit_error *error);

extern const struct mk_remote mk_remote_functions;

/* Two of those functions, which have files of their own. */
moekit_status mk_remote_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                const struct mk_experts_io *io, moekit_error *error);
moekit_status mk_remote_matmul(const moekit_layer *layer, moekit_workspace *workspace,
                               const struct mk_grouped_io *io, moekit_error *error);

#endif
