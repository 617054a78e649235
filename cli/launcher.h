/* Being started by mpirun or its like, without needing MPI to find that out. */
#ifndef MK_CLI_LAUNCHER_H
#define MK_CLI_LAUNCHER_H

/* How many ranks a launcher says that it has started; 1 if there is none, or MOEKIT_MPI is 0. */
int launched_ranks(void);

/* Becomes the program moekit-mpi that lies beside this one, or returns an exit status. */
int hand_over_to_mpi(char **argv);

#endif
