#include "mpi/world.h"

#include "mpi/rpc.h"
#include <stdio.h>
#include <stdlib.h>

/* Under another MPI's launcher each process would take itself for the only one. */
static moekit_status check_launcher(moekit_error *error) {
    int ranks = 0;
    MK_TRY(mk_mpi_check(MPI_Comm_size(MPI_COMM_WORLD, &ranks), error));
    if (ranks > 1 || moekit_launched_ranks() == 1) return MOEKIT_OK;
    char name[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    MPI_Get_library_version(name, &(int){0});
    for (char *tab = name; (tab = strchr(tab, '\t')) != NULL;) *tab = ' ';
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "it was started as %" PRId64
                   " ranks that cannot find each other: use the mpirun of the "
                   "MPI that it was built with (%.*s)",
                   moekit_launched_ranks(), (int)strcspn(name, ",\n"), name);
}

/* A rank that runs `moekit serve` begins by sending rank 0 a greeting. The others send an empty
 * message with another tag, so that rank 0 can tell which kind it leads. */
static moekit_status find_servers(bool *servers, moekit_error *error) {
    enum { FOLLOWER_TAG = MOEKIT_CLUSTER_TAG + 1 };
    int rank = 0;
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (rank > 0)
        return mk_mpi_check(MPI_Send(NULL, 0, MPI_BYTE, 0, FOLLOWER_TAG, MPI_COMM_WORLD), error);
    for (int other = 1; other < ranks; other++) {
        MPI_Status first;
        MK_TRY(mk_mpi_check(MPI_Probe(other, MPI_ANY_TAG, MPI_COMM_WORLD, &first), error));
        bool serves = first.MPI_TAG == MOEKIT_CLUSTER_TAG;
        if (other > 1 && serves != *servers)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "either every rank but 0 runs 'moekit serve', or none does");
        *servers = serves;
        if (!serves) MPI_Recv(NULL, 0, MPI_BYTE, other, FOLLOWER_TAG, MPI_COMM_WORLD, &first);
    }
    return MOEKIT_OK;
}

static int run_collectively(main_function *run, int argc, char **argv) {
    moekit_mpi *mpi = NULL;
    moekit_error error;
    int status = EXIT_FAILURE;
    if (moekit_mpi_create(MPI_COMM_WORLD, &mpi, &error) != MOEKIT_OK)
        fprintf(stderr, "moekit: %s\n", error.message);
    else if (mpi->ranks == 1) status = run(&single_process, argc, argv);
    else status = mpi->rank == 0 ? lead(mpi, run, argc, argv) : follow(mpi, argc, argv);
    moekit_mpi_free(mpi);
    return status;
}

int run_on_all_ranks(main_function *run, int argc, char **argv) {
    MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &(int){0});
    moekit_error error;
    bool servers = false;
    /* Where other ranks would never end MPI, this one does not either. The launcher ends them. */
    if (check_launcher(&error) != MOEKIT_OK || find_servers(&servers, &error) != MOEKIT_OK) {
        fprintf(stderr, "moekit: %s\n", error.message);
        return EXIT_FAILURE;
    }
    bool lost = false;
    int status = servers ? lead_cluster(run, argc, argv, &lost) : run_collectively(run, argc, argv);
    if (!lost) MPI_Finalize();
    return status;
}
