/* Rank 0's team: each function sends its order, and then takes the step itself. */
#include "layer/layer.h"
#include "mpi/orders.h"

static moekit_mpi *group;

static moekit_status order(enum order_kind kind, const moekit_layer *layer, int64_t number,
                           moekit_error *error) {
    return pass_order(group, &(struct order){kind, layer ? layer->serial : 0, (int32_t)number},
                      error);
}

/* The other ranks first read their arguments and open their model, and may fail at that. */
static moekit_status order_new(enum order_kind kind, int64_t number, moekit_error *error) {
    MK_TRY(order(kind, NULL, number, error));
    return moekit_mpi_agree(group, MOEKIT_OK, error);
}

static moekit_status cache_create(const moekit_cache_options *options, moekit_cache **cache,
                                  moekit_error *error) {
    MK_TRY(order_new(ORDER_CACHE, 0, error));
    return moekit_mpi_cache_create(group, options, cache, error);
}

static moekit_status model_layer(moekit_model *model, int64_t index, const moekit_options *options,
                                 moekit_layer **layer, moekit_error *error) {
    MK_TRY(order_new(ORDER_LAYER, index, error));
    return moekit_mpi_model_layer(group, model, index, options, layer, error);
}

static moekit_status layer_create(const moekit_layer_spec *spec, const moekit_options *options,
                                  moekit_layer **layer, moekit_error *error) {
    MK_TRY(order_new(ORDER_LAYER, spec->index, error));
    return moekit_mpi_layer_create(group, spec, options, layer, error);
}

static moekit_status layer_load(const moekit_layer *layer, moekit_error *error) {
    MK_TRY(order(ORDER_LOAD, layer, 0, error));
    return load_together(group, layer, error);
}

static moekit_status layer_resident(const moekit_layer *layer, bool *resident,
                                    moekit_error *error) {
    MK_TRY(order(ORDER_RESIDENT, layer, 0, error));
    return moekit_mpi_resident(group, layer, resident, error);
}

static moekit_status experts(const moekit_layer *layer, moekit_workspace *workspace,
                             moekit_experts_part part, const float *x, int64_t tokens,
                             const int32_t *ids, const float *weights, int64_t top_k, float *y,
                             moekit_error *error) {
    MK_TRY(order(ORDER_EXPERTS, layer, top_k, error));
    return moekit_mpi_experts(group, layer, workspace, part, x, tokens, ids, weights, top_k, y,
                              error);
}

static struct totals count(const moekit_layer *layer) {
    bool heard = order(ORDER_COUNT, layer, 0, NULL) == MOEKIT_OK;
    return heard ? count_together(group, layer) : alone.count(layer);
}

int lead(moekit_mpi *mpi, program *run, int argc, char **argv) {
    group = mpi;
    struct team team = {mpi->ranks, mpi->machines,  cache_create, model_layer, layer_create,
                        layer_load, layer_resident, experts,      count};
    /* A launcher may kill all ranks once one has failed, so none ends before this has spoken. */
    int status = run(&team, argc, argv);
    order(ORDER_EXIT, NULL, status, NULL);
    return status;
}
