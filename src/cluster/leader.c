#include "cluster/leader.h"

#include "base/sized.h"
#include <stdlib.h>

static moekit_status read_greeting(moekit_cluster *cluster, int rank, moekit_error *error) {
    struct mk_greeting *greeting = &cluster->members[rank].greeting;
    struct mk_message *message = NULL;
    moekit_status status = mk_link_receive(cluster->link, rank, &message, error);
    if (status != MOEKIT_OK) {
        mk_add_context(error, "every rank but 0 must run 'moekit serve MODEL'");
        return status;
    }
    int64_t bytes = message ? message->bytes : 0;
    if (message) memcpy(greeting, message->data, mk_min(bytes, sizeof *greeting));
    free(message);
    greeting->version[MK_NAME_BYTES - 1] = greeting->own_isa[MK_NAME_BYTES - 1] = '\0';
    if (!*greeting->version)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "rank %d does not serve: every rank but 0 must run 'moekit serve MODEL'",
                       rank);
    if (bytes == sizeof *greeting && !strcmp(greeting->version, moekit_version())) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "rank %d: its moekit is %s, but the leader's is %s",
                   rank, greeting->version, moekit_version());
}

static moekit_status meet_servers(moekit_cluster *cluster, moekit_error *error) {
    const struct mk_endpoint *endpoint = mk_link_endpoint(cluster->link);
    if (endpoint->rank != 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "rank %d cannot lead: every rank but 0 must run 'moekit serve MODEL'",
                       endpoint->rank);
    int ranks = cluster->ranks = endpoint->ranks;
    struct mk_member *members = cluster->members = calloc(ranks, sizeof *members);
    if (!members) return mk_fail_memory(error, "the list of ranks");
    members[0].greeting = mk_own_greeting(cluster->link);
    for (int rank = 1; rank < ranks; rank++) MK_TRY(read_greeting(cluster, rank, error));
    cluster->info.ranks = ranks;
    cluster->info.machines = mk_find_neighbours(members, ranks);
    for (int rank = 1; rank < ranks; rank++) {
        struct mk_welcome welcome =
            mk_welcome_for(members, ranks, rank, mk_link_timeout(cluster->link));
        struct mk_message *message = mk_message_create(sizeof welcome);
        if (message) memcpy(message->data, &welcome, sizeof welcome);
        MK_TRY(mk_link_send(cluster->link, rank, message, error));
    }
    return MOEKIT_OK;
}

moekit_status moekit_cluster_create(const moekit_cluster_options *options, moekit_cluster **cluster,
                                    moekit_error *error) {
    MK_REQUIRE(cluster, error);
    *cluster = NULL;
    moekit_cluster_options given = moekit_default_cluster_options();
    if (options)
        MK_TRY(mk_sized_read(&given, sizeof given, options, "the cluster's options", error));
    if (given.memory || given.unequal_bits)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "memory and unequal_bits are a server's options");
    moekit_cluster *made = calloc(1, sizeof *made);
    if (!made) return mk_fail_memory(error, "a cluster");
    made->functions = &mk_remote_functions;
    made->info = moekit_default_cluster_info();
    atomic_init(&made->references, 1);
    pthread_mutex_init(&made->turn, NULL);
    moekit_status status = mk_link_open(&given, &made->link, error);
    if (status == MOEKIT_OK) status = meet_servers(made, error);
    if (status == MOEKIT_OK) *cluster = made;
    else mk_cluster_release(made);
    return status;
}

void mk_cluster_release(moekit_cluster *cluster) {
    if (atomic_fetch_sub(&cluster->references, 1) > 1) return;
    mk_link_free(cluster->link);
    mk_pages_free(&cluster->round);
    pthread_mutex_destroy(&cluster->turn);
    free(cluster->members);
    free(cluster);
}

moekit_status moekit_cluster_close(moekit_cluster *cluster, moekit_error *error) {
    MK_REQUIRE(cluster, error);
    MK_TRY(mk_begin_turn(cluster, error));
    moekit_status status = cluster->closed ? MOEKIT_OK : mk_link_close(cluster->link, error);
    cluster->closed = true;
    mk_end_turn(cluster);
    return status;
}

void moekit_cluster_free(moekit_cluster *cluster) {
    if (!cluster) return;
    moekit_cluster_close(cluster, NULL);
    mk_cluster_release(cluster);
}

int64_t moekit_cluster_budget(const moekit_cluster *cluster, int64_t reserve) {
    int64_t sharers = cluster ? cluster->members[0].sharers : 1;
    return mk_max(1, moekit_automatic_budget(reserve) / sharers);
}

double moekit_cluster_share(const moekit_cluster *cluster, int64_t rank) {
    return cluster && rank >= 0 && rank < cluster->ranks ? cluster->members[rank].share : 0;
}

void moekit_cluster_describe(moekit_cluster *cluster, moekit_cluster_info *info) {
    if (!cluster || !info) return;
    moekit_status status = mk_begin_turn(cluster, NULL);
    moekit_cluster_info now = cluster->info;
    if (status == MOEKIT_OK) mk_end_turn(cluster);
    MK_SIZED_FILL(moekit_cluster_info, info, &now);
}

moekit_status mk_begin_turn(moekit_cluster *cluster, moekit_error *error) {
    MK_TRY(mk_link_status(cluster->link, error));
    pthread_mutex_lock(&cluster->turn);
    return MOEKIT_OK;
}

void mk_end_turn(moekit_cluster *cluster) { pthread_mutex_unlock(&cluster->turn); }

struct mk_message *mk_order_create(const moekit_layer *layer, struct mk_order order,
                                   int64_t bytes) {
    struct mk_message *message = mk_message_create((int64_t)sizeof order + bytes);
    order.serial = layer->remote->serial;
    if (message) memcpy(message->data, &order, sizeof order);
    return message;
}

static moekit_status read_reply(moekit_cluster *cluster, int rank, struct mk_message *message,
                                void *body, int64_t bytes, moekit_error *error) {
    struct mk_reply reply = {0};
    int64_t body_bytes = message ? message->bytes - (int64_t)sizeof reply : -1;
    if (body_bytes >= 0) memcpy(&reply, message->data, sizeof reply);
    if (!message || body_bytes != (reply.failed ? (int64_t)sizeof *error : bytes)) {
        mk_set_error(error, MOEKIT_ERR_IO, "rank %d is lost: %s", rank,
                     message ? "its reply has the wrong size" : "it has left");
        return mk_link_fail(cluster->link, error, error);
    }
    cluster->streams |= reply.streams;
    if (!reply.failed) {
        if (bytes) memcpy(body, mk_reply_body(message), bytes);
        return MOEKIT_OK;
    }
    const moekit_error *cause = mk_reply_body(message);
    return mk_fail(error, cause->status, "rank %d: %.*s", rank, (int)sizeof cause->message,
                   cause->message);
}

moekit_status mk_take_reply(moekit_cluster *cluster, int rank, void *body, int64_t bytes,
                            moekit_status status, moekit_error *error) {
    moekit_error own;
    struct mk_message *message = NULL;
    moekit_status taken = mk_link_receive(cluster->link, rank, &message, &own);
    if (taken == MOEKIT_OK) taken = read_reply(cluster, rank, message, body, bytes, &own);
    free(message);
    if (status != MOEKIT_OK || taken == MOEKIT_OK) return status;
    if (error) *error = own;
    return taken;
}
