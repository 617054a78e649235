/* Counts what ranks send for a token of each preset's shape, when all bring tokens and when rank 0
 * alone does. No byte depends on the intermediate size, so that is made small, to fit any
 * machine. */
#include "bench/presets.h"
#include <moekit/mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 512, BLOCK = 256, INTERMEDIATE = 16 };

static moekit_mpi *mpi;
static moekit_workspace *workspace;
static int rank, ranks;

static moekit_status count(const moekit_layer *layer, float *x, int64_t floats, int64_t tokens,
                           moekit_error *error) {
    moekit_mpi_counters before = moekit_default_mpi_counters();
    moekit_mpi_counters after = before;
    fill_random(&(uint64_t){2 + rank}, 1, x, floats);
    moekit_mpi_count(mpi, &before);
    MK_TRY(moekit_mpi_forward(mpi, layer, workspace, x, NULL, tokens, x, error));
    moekit_mpi_count(mpi, &after);
    int64_t sums[] = {after.bytes_sent - before.bytes_sent, tokens};
    MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf(" %9.1f", (double)sums[0] / (double)sums[1] / 1e3);
    return MOEKIT_OK;
}

static moekit_status count_precisions(const struct preset *preset, struct preset_weights *weights,
                                      float *x, moekit_error *error) {
    for (int64_t i = 0; i < 2 * preset->experts; i++) weights->experts[i].rows = INTERMEDIATE;
    for (int64_t i = 2 * preset->experts; i < 3 * preset->experts; i++)
        weights->experts[i] = moekit_dense_matrix(MOEKIT_F32, preset->hidden, INTERMEDIATE,
                                                  weights->router.weights.data);
    if (rank == 0) printf("%-18s", preset->name);
    moekit_options options = moekit_default_options();
    for (; options.precision <= MOEKIT_PRECISION_BF16; options.precision++) {
        moekit_layer *layer = NULL;
        int64_t floats = TOKENS * preset->hidden;
        MK_TRY(moekit_mpi_layer_create(mpi, &weights->spec, &options, &layer, error));
        moekit_status status = count(layer, x, floats, TOKENS / ranks, error);
        if (status == MOEKIT_OK) status = count(layer, x, floats, rank ? 0 : TOKENS, error);
        moekit_layer_free(layer);
        MK_TRY(status);
    }
    if (rank == 0) putchar('\n');
    return MOEKIT_OK;
}

static moekit_status count_preset(const char *name, moekit_error *error) {
    const struct preset *found = NULL;
    struct recipe recipe;
    MK_TRY(find_preset(name, &found, error));
    MK_TRY(find_recipe(found->format, &recipe, error));
    MK_TRY(mk_check_range("the number of experts", found->experts, INTERMEDIATE, INT32_MAX, error));
    struct preset preset = *found;
    preset.intermediate_size = BLOCK;
    preset.shared_intermediate_size = 0;
    struct preset_weights weights;
    float *x = malloc(TOKENS * preset.hidden * sizeof *x);
    moekit_status status = make_preset_weights(&preset, &recipe, &weights, error);
    if (status == MOEKIT_OK)
        status =
            x ? count_precisions(&preset, &weights, x, error) : mk_fail_memory(error, "tokens");
    free_preset_weights(&weights);
    free(x);
    return status;
}

int main(int argc, char **argv) {
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &(int){0});
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    moekit_error error;
    moekit_status status = moekit_mpi_create(MPI_COMM_WORLD, &mpi, &error);
    if (status == MOEKIT_OK) status = moekit_workspace_create(&workspace, &error);
    if (rank == 0)
        printf("kB a token on %d ranks, from all and from rank 0: in fast, f32 and bf16\n", ranks);
    for (int i = 1; i < argc && status == MOEKIT_OK; i++) status = count_preset(argv[i], &error);
    if (status != MOEKIT_OK) {
        fprintf(stderr, "%s\n", error.message);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    moekit_workspace_free(workspace);
    moekit_mpi_free(mpi);
    return MPI_Finalize();
}
