#include "cluster.h"

#include "log.h"
#include "settings.h"
#include "system.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static moekit_cluster_info describe(void) {
    moekit_cluster_info info = moekit_default_cluster_info();
    moekit_cluster_describe(settings.cluster, &info);
    return info;
}

/* The cluster is not freed, since a thread of the host's may still be using a model. */
static void leave(void) {
    moekit_cluster_info info = describe();
    if (settings.stats)
        log_line("cluster: round_trips=%lld bytes_sent=%lld bytes_received=%lld waited=%.3f",
                 (long long)info.round_trips, (long long)info.bytes_sent,
                 (long long)info.bytes_received, info.seconds_waited);
    moekit_cluster_close(settings.cluster, NULL); /* a call has told of any lost rank */
}

/* A launcher may also start copies of the host that have nothing to do with each other. Only Open
 * MPI's tells whether it has started other programs too, so under any other the user must say. */
static bool has_servers(void) {
    const char *wanted = getenv("MOEKIT_MPI");
    const char *programs = getenv("OMPI_NUM_APP_CTX");
    return (wanted && !strcmp(wanted, "1")) || (programs && strcmp(programs, "1") != 0);
}

bool cluster_join(void) {
    if (moekit_launched_ranks() == 1) return true;
    if (!has_servers()) {
        log_line("this rank runs alone. If the others run 'moekit serve', set MOEKIT_MPI=1");
        return true;
    }
    moekit_error error;
    if (moekit_cluster_create(NULL, &settings.cluster, &error) != MOEKIT_OK) {
        log_line("not loaded: %s. MOEKIT_MPI=0 runs without the other ranks", error.message);
        return false;
    }
    settings.wants_cache = true;
    settings.stands_aside = false;
    system_at_exit(leave);
    return true;
}

static void log_shares(void) {
    moekit_cluster_info info = describe();
    char shares[512] = "";
    for (int64_t rank = 0; rank < info.ranks; rank++) {
        size_t used = strlen(shares);
        snprintf(shares + used, sizeof shares - used, " %.0f%%",
                 100 * moekit_cluster_share(settings.cluster, rank));
    }
    log_line("experts are spread over %lld ranks on %lld machine%s, by memory:%s%s",
             (long long)info.ranks, (long long)info.machines, info.machines == 1 ? "" : "s", shares,
             info.unequal_bits ? ". Instruction sets differ, and so will the last bits" : "");
}

moekit_status cluster_load(const moekit_layer *layer, moekit_error *error) {
    static atomic_flag logged = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&logged)) log_shares();
    return moekit_layer_load(layer, error);
}
