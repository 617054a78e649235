/* Rank 0's process group if the other ranks run `moekit serve`. Its layers get the cluster, and are
 * then used as one process's. */
#include "base/error.h"
#include "mpi/rpc.h"
#include <stdio.h>
#include <stdlib.h>

static moekit_cluster *cluster;
static int64_t tokens_run;

static moekit_status cache_create(const moekit_cache_options *options, moekit_cache **cache,
                                  moekit_error *error) {
    moekit_cache_options own = *options;
    if (!own.memory) own.memory = moekit_cluster_budget(cluster, own.reserve);
    return moekit_cache_create(&own, cache, error);
}

static moekit_status model_layer(moekit_model *model, int64_t index, const moekit_options *options,
                                 moekit_layer **layer, moekit_error *error) {
    moekit_options own = *options;
    own.cluster = cluster;
    return moekit_model_layer(model, index, &own, layer, error);
}

static moekit_status layer_create(const moekit_layer_spec *spec, const moekit_options *options,
                                  moekit_layer **layer, moekit_error *error) {
    (void)spec, (void)options, (void)layer;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "'moekit serve' needs a model: for a preset, give every rank the same command");
}

static moekit_status experts(const moekit_layer *layer, moekit_workspace *workspace,
                             moekit_experts_part part, const float *x, int64_t tokens,
                             const int32_t *ids, const float *weights, int64_t top_k, float *y,
                             moekit_error *error) {
    tokens_run += tokens;
    return moekit_experts(layer, workspace, part, x, tokens, ids, weights, top_k, y, error);
}

static moekit_cluster_info describe(void) {
    moekit_cluster_info info = moekit_default_cluster_info();
    moekit_cluster_describe(cluster, &info);
    return info;
}

static struct summed_counters count(const moekit_layer *layer) {
    struct summed_counters totals = single_process.count(layer);
    moekit_cluster_info info = describe();
    totals.tokens = tokens_run;
    totals.bytes_sent = info.bytes_sent + info.bytes_received;
    return totals;
}

int lead_cluster(main_function *run, int argc, char **argv, bool *lost) {
    moekit_error error;
    *lost = moekit_cluster_create(NULL, &cluster, &error) != MOEKIT_OK;
    if (*lost) {
        fprintf(stderr, "moekit: %s\n", error.message);
        return EXIT_FAILURE;
    }
    struct process_group processes = single_process;
    processes.ranks = (int)describe().ranks;
    processes.machines = (int)describe().machines;
    processes.cache_create = cache_create;
    processes.model_layer = model_layer;
    processes.layer_create = layer_create;
    processes.experts = experts;
    processes.count = count;
    int status = run(&processes, argc, argv);
    *lost = moekit_cluster_close(cluster, &error) != MOEKIT_OK;
    if (*lost && status == EXIT_SUCCESS) fprintf(stderr, "moekit: %s\n", error.message);
    moekit_cluster_free(cluster);
    return *lost ? EXIT_FAILURE : status;
}
