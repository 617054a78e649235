#include "os/file.h"

#include <errno.h>
#include <stdlib.h>

static moekit_status fail_system(const char *path, moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_IO, "%s: %s", path, strerror(errno));
}

static moekit_status fail_truncated(const struct mk_file *file, int64_t offset, int64_t bytes,
                                    moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "%s: the file is truncated: it ends within the %" PRId64
                   " bytes at offset %" PRId64,
                   file->path, bytes, offset);
}

static moekit_status adopt(struct mk_file *file, const char *path, int descriptor,
                           moekit_error *error) {
    struct mk_file_info info;
    if (!mk_descriptor_info(descriptor, &info)) return fail_system(path, error);
    if (info.kind != MK_REGULAR_FILE)
        return mk_fail(error, MOEKIT_ERR_IO, "%s: not a regular file", path);
    *file = (struct mk_file){strdup(path),  descriptor,   info.bytes,
                             info.modified, info.changed, info.id};
    return file->path ? MOEKIT_OK : mk_fail_memory(error, "a file name");
}

moekit_status mk_file_open(struct mk_file *file, const char *path, moekit_error *error) {
    *file = (struct mk_file){0};
    int descriptor = mk_open_for_reading(path);
    if (descriptor < 0) return fail_system(path, error);
    moekit_status status = adopt(file, path, descriptor, error);
    if (status != MOEKIT_OK) mk_close(descriptor);
    return status;
}

moekit_status mk_file_read(const struct mk_file *file, int64_t offset, int64_t bytes, void *out,
                           moekit_error *error) {
    for (int64_t done = 0; done < bytes;) {
        int64_t got = mk_read_at(file->descriptor, offset + done, bytes - done, (char *)out + done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return fail_system(file->path, error);
        if (got == 0) return fail_truncated(file, offset, bytes, error);
        done += got;
    }
    return MOEKIT_OK;
}

void mk_file_close(struct mk_file *file) {
    if (!file->path) return;
    mk_close(file->descriptor);
    free(file->path);
    *file = (struct mk_file){0};
}

moekit_status mk_file_map(const struct mk_file *file, int64_t offset, int64_t bytes,
                          struct mk_mapping *mapping, moekit_error *error) {
    *mapping = (struct mk_mapping){0};
    if (offset < 0 || bytes < 0 || bytes > file->bytes - offset)
        return fail_truncated(file, offset, bytes, error);
    if (!bytes) return MOEKIT_OK;
    int64_t before = offset % MK_MAPPING_UNIT;
    const uint8_t *data = mk_map_descriptor(file->descriptor, offset - before, before + bytes);
    if (!data)
        return mk_fail(error, errno == ENOMEM ? MOEKIT_ERR_MEMORY : MOEKIT_ERR_IO,
                       "%s: cannot map it: %s", file->path, strerror(errno));
    *mapping = (struct mk_mapping){data + before, bytes, before};
    return MOEKIT_OK;
}

void mk_mapping_free(struct mk_mapping *mapping) {
    if (mapping->data)
        mk_unmap_descriptor((void *)(mapping->data - mapping->before),
                            mapping->before + mapping->bytes);
    *mapping = (struct mk_mapping){0};
}
