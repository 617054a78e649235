/* Rank 0's process group: each function broadcasts its call, and then makes the call itself. */
#include "layer/layer.h"
#include "mpi/rpc.h"

static moekit_mpi *world;

static moekit_status send_rpc(enum rpc_kind kind, const moekit_layer *layer, int64_t argument,
                              moekit_error *error) {
    return broadcast_rpc(world, &(struct rpc){kind, layer ? layer->serial : 0, (int32_t)argument},
                         error);
}

/* The other ranks first read their arguments and open their model, and may fail at that. */
static moekit_status send_rpc_and_agree(enum rpc_kind kind, int64_t argument, moekit_error *error) {
    MK_TRY(send_rpc(kind, NULL, argument, error));
    return moekit_mpi_agree(world, MOEKIT_OK, error);
}

static moekit_status cache_create(const moekit_cache_options *options, moekit_cache **cache,
                                  moekit_error *error) {
    MK_TRY(send_rpc_and_agree(RPC_CACHE, 0, error));
    return moekit_mpi_cache_create(world, options, cache, error);
}

static moekit_status model_layer(moekit_model *model, int64_t index, const moekit_options *options,
                                 moekit_layer **layer, moekit_error *error) {
    MK_TRY(send_rpc_and_agree(RPC_LAYER, index, error));
    return moekit_mpi_model_layer(world, model, index, options, layer, error);
}

static moekit_status layer_create(const moekit_layer_spec *spec, const moekit_options *options,
                                  moekit_layer **layer, moekit_error *error) {
    MK_TRY(send_rpc_and_agree(RPC_LAYER, spec->index, error));
    return moekit_mpi_layer_create(world, spec, options, layer, error);
}

static moekit_status layer_load(const moekit_layer *layer, moekit_error *error) {
    MK_TRY(send_rpc(RPC_LOAD, layer, 0, error));
    return load_on_all_ranks(world, layer, error);
}

static moekit_status layer_resident(const moekit_layer *layer, bool *resident,
                                    moekit_error *error) {
    MK_TRY(send_rpc(RPC_RESIDENT, layer, 0, error));
    return moekit_mpi_resident(world, layer, resident, error);
}

static moekit_status experts(const moekit_layer *layer, moekit_workspace *workspace,
                             moekit_experts_part part, const float *x, int64_t tokens,
                             const int32_t *ids, const float *weights, int64_t top_k, float *y,
                             moekit_error *error) {
    MK_TRY(send_rpc(RPC_EXPERTS, layer, top_k, error));
    return moekit_mpi_experts(world, layer, workspace, part, x, tokens, ids, weights, top_k, y,
                              error);
}

static struct summed_counters count(const moekit_layer *layer) {
    bool sent = send_rpc(RPC_COUNT, layer, 0, NULL) == MOEKIT_OK;
    return sent ? count_on_all_ranks(world, layer) : single_process.count(layer);
}

int lead(moekit_mpi *mpi, main_function *run, int argc, char **argv) {
    world = mpi;
    struct process_group processes = {mpi->ranks,     mpi->machines, cache_create,
                                      model_layer,    layer_create,  layer_load,
                                      layer_resident, experts,       count};
    /* A launcher may kill all ranks once one has failed, so none exits before rank 0 has printed
     * why. */
    int status = run(&processes, argc, argv);
    send_rpc(RPC_EXIT, NULL, status, NULL);
    return status;
}
