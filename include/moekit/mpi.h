/* A layer whose experts are spread over the ranks of a communicator. Every rank may bring tokens,
 * and gets the bits that one process would. Link with moekit_mpi in place of moekit.
 *
 * A collective call must be made by every rank, in the same order, by one thread at a time. If it
 * fails on one rank it fails on all, with the status and message of the lowest that failed, and
 * they may go on to the next call. Only a NULL `mpi` and a failure of MPI itself are not passed on.
 *
 * A rank that is lost is left to the launcher. Only the calling thread uses MPI, so
 * MPI_THREAD_FUNNELED is enough. These layers have no backward pass.
 *
 * In CMake, use find_package(moekit-mpi) and moekit::mpi. For pkg-config, the name is
 * moekit-mpi. */
#ifndef MOEKIT_MPI_H
#define MOEKIT_MPI_H

#include <moekit/moekit.h>
#include <mpi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A copy of a communicator, and the buffers for what passes over it. */
typedef struct moekit_mpi moekit_mpi;

/* Both are collective. Free it before MPI_Finalize(). */
MOEKIT_API moekit_status moekit_mpi_create(MPI_Comm communicator, moekit_mpi **mpi,
                                           moekit_error *error);
MOEKIT_API void moekit_mpi_free(moekit_mpi *mpi);

/* Collective. Passes on the outcome of a step that each rank took alone, such as opening a model:
 * `status` and `error` are that step's. */
MOEKIT_API moekit_status moekit_mpi_agree(moekit_mpi *mpi, moekit_status status,
                                          moekit_error *error);

/* This rank holds experts `first` to `first + count` of a layer that has `experts`. The count may
 * be 0. */
MOEKIT_API void moekit_mpi_shard(const moekit_mpi *mpi, int64_t experts, int64_t *first,
                                 int64_t *count);

/* Collective. Like moekit_cache_create(), but the ranks of one machine divide an automatic budget
 * between them. */
MOEKIT_API moekit_status moekit_mpi_cache_create(moekit_mpi *mpi,
                                                 const moekit_cache_options *options,
                                                 moekit_cache **cache, moekit_error *error);

/* Collective. These give a layer that holds the routers, the shared expert and this rank's experts.
 * It routes, loads, prefetches, pins and is freed as any other. The ranks must agree on the layer,
 * the precision, `quantize` and the instruction set. By default, ranks that share CPUs divide them.
 */
MOEKIT_API moekit_status moekit_mpi_model_layer(moekit_mpi *mpi, moekit_model *model, int64_t index,
                                                const moekit_options *options, moekit_layer **layer,
                                                moekit_error *error);

/* Other ranks' experts need their shapes and formats in `spec`, but their data is never read. */
MOEKIT_API moekit_status moekit_mpi_layer_create(moekit_mpi *mpi, const moekit_layer_spec *spec,
                                                 const moekit_options *options,
                                                 moekit_layer **layer, moekit_error *error);

/* Collective. moekit_forward() for this rank's tokens, of which there may be none. */
MOEKIT_API moekit_status moekit_mpi_forward(moekit_mpi *mpi, const moekit_layer *layer,
                                            moekit_workspace *workspace, const float *x,
                                            const int32_t *token_ids, int64_t tokens, float *y,
                                            moekit_error *error);

/* Collective. The same for moekit_experts(). Every rank must give the same top_k. */
MOEKIT_API moekit_status moekit_mpi_experts(moekit_mpi *mpi, const moekit_layer *layer,
                                            moekit_workspace *workspace, moekit_experts_part part,
                                            const float *x, int64_t tokens, const int32_t *ids,
                                            const float *weights, int64_t top_k, float *y,
                                            moekit_error *error);

/* Collective. Which experts are in memory on any rank, [experts], for a moekit_resident_rule. */
MOEKIT_API moekit_status moekit_mpi_resident(moekit_mpi *mpi, const moekit_layer *layer,
                                             bool *resident, moekit_error *error);

/* This rank's totals over all its calls of moekit_mpi_forward() and moekit_mpi_experts(). */
typedef struct moekit_mpi_counters {
    size_t size;
    int64_t rounds;                                 /* times that tokens went out and came back */
    int64_t tokens;                                 /* its own */
    MOEKIT_RENAMED(int64_t, remote_tokens, guests); /* other ranks' tokens that it computed */
    int64_t token_bytes, result_bytes;              /* sent as its tokens, and as others' results */
    int64_t bytes_sent;                             /* both, and the counts that precede them */
    int64_t scratch_bytes;                          /* reserved now, in addition to the workspace */
} moekit_mpi_counters;

static inline moekit_mpi_counters moekit_default_mpi_counters(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_mpi_counters);
}

MOEKIT_API void moekit_mpi_count(const moekit_mpi *mpi, moekit_mpi_counters *counters);

#ifdef __cplusplus
}
#endif
#endif
