#include "mpi/world.h"

#include "launcher.h"
#include "mpi/rpc.h"
#include <stdio.h>
#include <stdlib.h>

/* Under another MPI's launcher each process would take itself for the only one. */
static moekit_status check_launcher(moekit_error *error) {
    int ranks = 0;
    MK_TRY(mk_mpi_check(MPI_Comm_size(MPI_COMM_WORLD, &ranks), error));
    if (ranks > 1 || launched_ranks() == 1) return MOEKIT_OK;
    char name[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    MPI_Get_library_version(name, &(int){0});
    for (char *tab = name; (tab = strchr(tab, '\t')) != NULL;) *tab = ' ';
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "it was started as %d ranks that cannot find each other: use the mpirun of the "
                   "MPI that it was built with (%.*s)",
                   launched_ranks(), (int)strcspn(name, ",\n"), name);
}

int run_on_all_ranks(main_function *run, int argc, char **argv) {
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &(int){0});
    moekit_mpi *mpi = NULL;
    moekit_error error;
    int status = EXIT_FAILURE;
    if (check_launcher(&error) != MOEKIT_OK ||
        moekit_mpi_create(MPI_COMM_WORLD, &mpi, &error) != MOEKIT_OK)
        fprintf(stderr, "moekit: %s\n", error.message);
    else if (mpi->ranks == 1) status = run(&single_process, argc, argv);
    else status = mpi->rank == 0 ? lead(mpi, run, argc, argv) : follow(mpi, argc, argv);
    moekit_mpi_free(mpi);
    MPI_Finalize();
    return status;
}
