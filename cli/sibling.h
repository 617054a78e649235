/* The programs that are installed beside the command. */
#ifndef MK_CLI_SIBLING_H
#define MK_CLI_SIBLING_H

#include "os/process.h"
#include <stdio.h>

/* Gives the path that the program `name` would have, whether it exists or not. */
static inline bool sibling_path(const char *name, char path[MK_PATH_MAX]) {
    if (!mk_program_path(path)) return false;
    size_t folder = (size_t)(mk_base_name(path) - path), room = MK_PATH_MAX - folder;
    return (size_t)snprintf(path + folder, room, "%s", name) < room;
}

#endif
