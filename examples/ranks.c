/* Spreads a layer's experts over all ranks. Each rank brings one token of its own.
 *
 *     mpicc ranks.c $(pkg-config --cflags --libs moekit-mpi) -o ranks
 *     mpirun -n 2 ./ranks MODEL LAYER */
#include <moekit/mpi.h>
#include <stdio.h>
#include <stdlib.h>

static moekit_status run(moekit_mpi *mpi, const moekit_layer *layer, moekit_workspace *workspace,
                         int rank, moekit_error *error) {
    static float x[MOEKIT_MAX_DIMENSION];
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    for (int64_t i = 0; i < info.hidden; i++) x[i] = (float)((i + rank) % 7 - 3) / 2;

    int32_t token_id = 0;
    moekit_status status = moekit_mpi_forward(mpi, layer, workspace, x, &token_id, 1, x, error);
    if (status == MOEKIT_OK) printf("rank %d: y = %g %g %g ...\n", rank, x[0], x[1], x[2]);
    return status;
}

int main(int argc, char **argv) {
    int rank = 0;
    int provided = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const char *path = argc > 1 ? argv[1] : "model.gguf";
    int64_t index = argc > 2 ? strtoll(argv[2], NULL, 10) : 0;

    moekit_error error;
    moekit_mpi *mpi = NULL;
    moekit_model *model = NULL;
    moekit_layer *layer = NULL;
    moekit_workspace *workspace = NULL;

    moekit_status status = moekit_mpi_create(MPI_COMM_WORLD, &mpi, &error);
    if (status == MOEKIT_OK) {
        status = moekit_model_open(path, &model, &error);
        if (status == MOEKIT_OK) status = moekit_workspace_create(&workspace, &error);
        status = moekit_mpi_agree(mpi, status, &error); /* all ranks go on, or none does */
    }
    if (status == MOEKIT_OK)
        status = moekit_mpi_model_layer(mpi, model, index, NULL, &layer, &error);
    if (status == MOEKIT_OK) status = run(mpi, layer, workspace, rank, &error);
    if (status != MOEKIT_OK && rank == 0) fprintf(stderr, "%s\n", error.message);

    moekit_workspace_free(workspace);
    moekit_layer_free(layer);
    moekit_model_close(model);
    moekit_mpi_free(mpi);
    MPI_Finalize();
    return status == MOEKIT_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
