/* Files read by offset. A checkpoint is not mapped: a mapping would hold the weights a second time,
 * and would turn a read error into a signal. */
#ifndef MK_OS_FILE_H
#define MK_OS_FILE_H

#include "base/error.h"
#include "os/descriptor.h"

struct mk_file {
    char *path; /* NULL while closed, so a zeroed struct is a closed file */
    int descriptor;
    int64_t bytes;
    int64_t modified, changed; /* as in struct mk_file_info, when it was opened */
    struct mk_file_id id;
};

/* Opens regular files only. */
moekit_status mk_file_open(struct mk_file *file, const char *path, moekit_error *error);

/* Reads exactly `bytes` or fails. Several threads may read one file at once. */
moekit_status mk_file_read(const struct mk_file *file, int64_t offset, int64_t bytes, void *out,
                           moekit_error *error);

/* As mk_read_direct_at(). */
static inline int64_t mk_file_read_direct(const struct mk_file *file, int64_t offset, int64_t bytes,
                                          void *out) {
    return mk_read_direct_at(file->descriptor, offset, bytes, out);
}

void mk_file_close(struct mk_file *file);

/* A file's bytes as read-only memory, shared with the page cache. A zeroed one is empty. */
struct mk_mapping {
    const uint8_t *data;
    int64_t bytes;
    int64_t before; /* bytes that are mapped ahead of `data`, for alignment */
};

/* Maps a range of the file, at any offset. The mapping stays valid after the file is closed. */
moekit_status mk_file_map(const struct mk_file *file, int64_t offset, int64_t bytes,
                          struct mk_mapping *mapping, moekit_error *error);
void mk_mapping_free(struct mk_mapping *mapping);

#endif
