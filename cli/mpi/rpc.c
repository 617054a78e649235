#include "mpi/rpc.h"

#include "base/numbers.h"

moekit_status load_on_all_ranks(moekit_mpi *mpi, const moekit_layer *layer, moekit_error *error) {
    return moekit_mpi_agree(mpi, moekit_layer_load(layer, error), error);
}

struct summed_counters count_on_all_ranks(moekit_mpi *mpi, const moekit_layer *layer) {
    struct summed_counters totals = single_process.count(layer);
    moekit_cache_counters *cache = &totals.cache;
    totals.tokens = mpi->counters.tokens;
    totals.bytes_sent = mpi->counters.bytes_sent;
    int64_t *const fields[] = {&totals.tokens,         &totals.bytes_sent,   &cache->budget,
                               &cache->expert_bytes,   &cache->hits,         &cache->misses,
                               &cache->resident_bytes, &cache->pinned_bytes, &cache->prefetches,
                               &cache->evictions,      &cache->bytes_read};
    /* As doubles, in which unlimited budgets do not overflow. */
    double sums[MK_COUNT(fields)];
    for (int i = 0; i < MK_COUNT(fields); i++) sums[i] = (double)*fields[i];
    mk_mpi_reduce(mpi, sums, MK_COUNT(sums), MPI_DOUBLE, MPI_SUM, NULL);
    for (int i = 0; i < MK_COUNT(fields); i++)
        *fields[i] = sums[i] < (double)MOEKIT_UNLIMITED ? (int64_t)sums[i] : MOEKIT_UNLIMITED;
    /* The ranks wait side by side, so the mean is what compares with a call's time. */
    mk_mpi_reduce(mpi, &cache->seconds_waited, 1, MPI_DOUBLE, MPI_SUM, NULL);
    cache->seconds_waited /= mpi->ranks;
    return totals;
}
