/* Divides a layer's experts, the memory and the CPUs among the ranks. */
#include "mpi/shards.h"

#include "base/sized.h"
#include "family/model.h"
#include "mpi/identity.h"
#include "threads/parallel.h"
#include <stdlib.h>

void moekit_mpi_shard(const moekit_mpi *mpi, int64_t experts, int64_t *first, int64_t *count) {
    if (!mpi || !first || !count) return;
    int64_t part = mk_own_shard(mpi).part;
    experts = mk_max(0, mk_min(experts, MOEKIT_MAX_EXPERTS));
    *first = mk_shard_start(experts, part, mpi->ranks);
    *count = mk_shard_start(experts, part + 1, mpi->ranks) - *first;
}

static moekit_status read_cache_options(const moekit_mpi *mpi, const moekit_cache_options *given,
                                        moekit_cache_options *options, moekit_error *error) {
    if (given) MK_TRY(mk_sized_read(options, sizeof *options, given, "the cache's options", error));
    if (options->memory) return MOEKIT_OK;
    MK_TRY(mk_check_range("reserve", options->reserve, 0, INT64_MAX, error));
    int64_t sharers = mpi->memory_sharers;
    int64_t reserve = mk_min(options->reserve, INT64_MAX / sharers) * sharers;
    options->memory = mk_max(1, moekit_automatic_budget(reserve) / sharers);
    return MOEKIT_OK;
}

moekit_status moekit_mpi_cache_create(moekit_mpi *mpi, const moekit_cache_options *options,
                                      moekit_cache **cache, moekit_error *error) {
    if (cache) *cache = NULL;
    MK_REQUIRE(mpi, error);
    moekit_error own;
    if (!error) error = &own;
    moekit_cache_options chosen = moekit_default_cache_options();
    moekit_status status = read_cache_options(mpi, options, &chosen, error);
    if (status == MOEKIT_OK) status = moekit_cache_create(&chosen, cache, error);
    status = moekit_mpi_agree(mpi, status, error);
    if (status != MOEKIT_OK && cache) {
        moekit_cache_free(*cache);
        *cache = NULL;
    }
    return status;
}

/* What a layer is made from: a spec, or else a model and an index. */
struct origin {
    bool is_spec;
    const moekit_layer_spec *spec;
    moekit_model *model;
    int64_t index;
};

static moekit_status make_shard(const moekit_mpi *mpi, struct origin origin,
                                const moekit_options *given, moekit_layer **layer,
                                moekit_error *error) {
    moekit_options options = moekit_default_options();
    if (given) MK_TRY(mk_sized_read(&options, sizeof options, given, "options", error));
    if (!options.threads && !getenv("OMP_NUM_THREADS"))
        options.threads = mk_max(1, mk_default_threads() / mpi->cpu_sharers);
    if (origin.is_spec)
        return mk_spec_layer(origin.spec, mk_own_shard(mpi), false, &options, layer, error);
    return mk_model_shard(origin.model, origin.index, mk_own_shard(mpi), &options, layer, error);
}

static moekit_status make_together(moekit_mpi *mpi, struct origin origin,
                                   const moekit_options *options, moekit_layer **layer,
                                   moekit_error *error) {
    if (layer) *layer = NULL;
    MK_REQUIRE(mpi, error);
    moekit_error own; /* other ranks need the message even if this caller does not */
    if (!error) error = &own;
    moekit_status status = make_shard(mpi, origin, options, layer, error);
    status = moekit_mpi_agree(mpi, status, error);
    if (!layer || !*layer) return status;
    if (status == MOEKIT_OK) status = mk_check_same_layer(mpi, *layer, error);
    if (status == MOEKIT_OK) {
        mpi->serials = mpi->serials % INT32_MAX + 1;
        (*layer)->serial = mpi->serials;
    } else {
        moekit_layer_free(*layer);
        *layer = NULL;
    }
    return status;
}

moekit_status moekit_mpi_model_layer(moekit_mpi *mpi, moekit_model *model, int64_t index,
                                     const moekit_options *options, moekit_layer **layer,
                                     moekit_error *error) {
    return make_together(mpi, (struct origin){.model = model, .index = index}, options, layer,
                         error);
}

moekit_status moekit_mpi_layer_create(moekit_mpi *mpi, const moekit_layer_spec *spec,
                                      const moekit_options *options, moekit_layer **layer,
                                      moekit_error *error) {
    return make_together(mpi, (struct origin){true, .spec = spec}, options, layer, error);
}

moekit_status mk_check_shard(const moekit_mpi *mpi, const moekit_layer *layer,
                             moekit_error *error) {
    MK_REQUIRE(layer, error);
    struct mk_shard shard = mk_own_shard(mpi);
    if (layer->shard.parts == shard.parts && layer->shard.part == shard.part) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "the layer was not made for these ranks: see moekit_mpi_model_layer()");
}

moekit_status mk_check_serial(int32_t own, int32_t first, moekit_error *error) {
    if (own == first) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "it was given another layer than rank 0");
}

moekit_status moekit_mpi_resident(moekit_mpi *mpi, const moekit_layer *layer, bool *resident,
                                  moekit_error *error) {
    MK_REQUIRE(mpi, error);
    moekit_error own;
    if (!error) error = &own;
    moekit_status status = mk_check_shard(mpi, layer, error);
    if (status == MOEKIT_OK) status = moekit_layer_resident(layer, resident, error);
    int32_t first = layer ? layer->serial : 0;
    MK_TRY(mk_mpi_broadcast(mpi, &first, sizeof first, 0, error));
    if (status == MOEKIT_OK) status = mk_check_serial(layer->serial, first, error);
    MK_TRY(moekit_mpi_agree(mpi, status, error));
    return mk_mpi_reduce(mpi, resident, (int)layer->info.experts, MPI_C_BOOL, MPI_LOR, error);
}
