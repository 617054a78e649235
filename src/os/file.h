/* Files read by offset. They are not mapped: a mapping would hold the weights a second time, and
 * would turn a read error into a signal. */
#ifndef MK_OS_FILE_H
#define MK_OS_FILE_H

#include "base/error.h"

struct mk_file {
    char *path; /* NULL while closed, so a zeroed struct is a closed file */
    int descriptor;
    int64_t bytes;
};

/* Opens regular files only. */
moekit_status mk_file_open(struct mk_file *file, const char *path, moekit_error *error);

/* Reads exactly `bytes` or fails. Several threads may read one file at once. */
moekit_status mk_file_read(const struct mk_file *file, int64_t offset, int64_t bytes, void *out,
                           moekit_error *error);

void mk_file_close(struct mk_file *file);

#endif
