/* `run` and `inspect` for a saved MLP model. */
#ifndef MK_CLI_MLP_H
#define MK_CLI_MLP_H

#include "command.h"

/* Refuses the flags of `run` that mean nothing here. */
moekit_status check_mlp_flags(const struct arguments *arguments, moekit_error *error);

moekit_status run_mlp(const struct arguments *arguments, moekit_error *error);
moekit_status inspect_mlp(const struct arguments *arguments, moekit_error *error);

#endif
