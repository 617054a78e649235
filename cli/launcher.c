#include "launcher.h"

#include "base/error.h"
#include "os/process.h"
#include "sibling.h"
#include <errno.h>
#include <limits.h>
#include <moekit/cluster.h>
#include <stdio.h>
#include <stdlib.h>

int hand_over_to_mpi(char **argv) {
    char path[MK_PATH_MAX] = "moekit-mpi";
    if (sibling_path("moekit-mpi", path)) mk_replace_program(path, argv);
    moekit_error error;
    mk_set_error(&error, MOEKIT_ERR_UNSUPPORTED, "cannot start %s: %s", path, strerror(errno));
    fprintf(stderr,
            "moekit: it was started as %" PRId64
            " ranks, but its MPI part is missing (%s). Install MPI and "
            "build again, or set MOEKIT_MPI=0 to run separate copies.\n",
            moekit_launched_ranks(), error.message);
    return EXIT_FAILURE;
}
