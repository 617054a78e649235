#ifndef POSIX_MAGIC_H
#define POSIX_MAGIC_H

#include "os/descriptor.h"
#include <string.h>

/* It reads the host's own descriptor. Opening and closing another would release the host's record
 * locks on that file, which may be a database. */
static inline bool has_magic(int descriptor, const char magic[4]) {
    _Alignas(MK_DISK_BLOCK) char start[MK_DISK_BLOCK]; /* the host may have asked for direct I/O */
    struct mk_file_info info;
    return mk_descriptor_info(descriptor, &info) && info.kind == MK_REGULAR_FILE &&
           mk_read_at(descriptor, 0, sizeof start, start) >= 4 && memcmp(start, magic, 4) == 0;
}

#endif
