#ifndef MK_CLI_MPI_WORLD_H
#define MK_CLI_MPI_WORLD_H

#include "team.h"

/* Starts MPI, runs the program on rank 0 with the other ranks as its team, and ends MPI. */
int run_on_all_ranks(program *run, int argc, char **argv);

#endif
