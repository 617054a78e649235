/* Keeps a command's outputs off its inputs, off any checkpoint, and off each other. */
#ifndef MK_CLI_OVERWRITES_H
#define MK_CLI_OVERWRITES_H

#include "command.h"

/* Call it before anything is written. Files are compared by identity, so that no link or other
 * spelling of a path gets past. An output that cannot be written at all is left for its writer to
 * report. */
moekit_status refuse_overwrites(const struct command *command, const struct arguments *arguments,
                                moekit_error *error);

#endif
