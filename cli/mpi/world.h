#ifndef MK_CLI_MPI_WORLD_H
#define MK_CLI_MPI_WORLD_H

#include "process_group.h"

/* Starts MPI, runs the program on rank 0 with the other ranks as its process group, and ends MPI.
 */
int run_on_all_ranks(main_function *run, int argc, char **argv);

#endif
