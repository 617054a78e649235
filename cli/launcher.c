#include "launcher.h"

#include "base/error.h"
#include "base/numbers.h"
#include "os/process.h"
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

int launched_ranks(void) {
    /* Slurm counts the tasks of every job, so its count stands only where it offers PMIx. */
    const char *const names[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE",
                                 getenv("PMIX_RANK") ? "SLURM_STEP_NUM_TASKS" : ""};
    const char *wanted = getenv("MOEKIT_MPI");
    if (wanted && !strcmp(wanted, "0")) return 1;
    for (int i = 0; i < MK_COUNT(names); i++) {
        const char *text = getenv(names[i]);
        if (text) return (int)mk_max(1, mk_min(strtol(text, NULL, 10), INT_MAX));
    }
    return 1;
}

int hand_over_to_mpi(char **argv) {
    static const char sibling[] = "moekit-mpi";
    char path[MK_PATH_MAX + sizeof sibling] = "";
    bool found = mk_program_path(path);
    memcpy(path + (found ? mk_base_name(path) - path : 0), sibling, sizeof sibling);
    if (found) mk_replace_program(path, argv);
    moekit_error error;
    mk_set_error(&error, MOEKIT_ERR_UNSUPPORTED, "cannot start %s: %s", path, strerror(errno));
    fprintf(stderr,
            "moekit: it was started as %d ranks, but its MPI part is missing (%s). Install MPI and "
            "build again, or set MOEKIT_MPI=0 to run separate copies.\n",
            launched_ranks(), error.message);
    return EXIT_FAILURE;
}
