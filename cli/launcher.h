/* Being started by mpirun or its like, without needing MPI to find that out. */
#ifndef MK_CLI_LAUNCHER_H
#define MK_CLI_LAUNCHER_H

/* Becomes the program moekit-mpi that lies beside this one, or returns an exit status. */
int hand_over_to_mpi(char **argv);

#endif
