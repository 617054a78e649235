#include "os/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static moekit_status fail_system(const char *path, moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_IO, "%s: %s", path, strerror(errno));
}

static moekit_status adopt(struct mk_file *file, const char *path, int descriptor,
                           moekit_error *error) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0) return fail_system(path, error);
    if (!S_ISREG(facts.st_mode))
        return mk_fail(error, MOEKIT_ERR_IO, "%s: not a regular file", path);
    *file = (struct mk_file){strdup(path), descriptor, facts.st_size};
    return file->path ? MOEKIT_OK : mk_fail_memory(error, "a file name");
}

moekit_status mk_file_open(struct mk_file *file, const char *path, moekit_error *error) {
    *file = (struct mk_file){0};
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return fail_system(path, error);
    moekit_status status = adopt(file, path, descriptor, error);
    if (status != MOEKIT_OK) close(descriptor);
    return status;
}

moekit_status mk_file_read(const struct mk_file *file, int64_t offset, int64_t bytes, void *out,
                           moekit_error *error) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t got =
            pread(file->descriptor, (char *)out + done, (size_t)(bytes - done), offset + done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return fail_system(file->path, error);
        if (got == 0)
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "%s: the file is truncated: it ends within the %" PRId64
                           " bytes at offset %" PRId64,
                           file->path, bytes, offset);
        done += got;
    }
    return MOEKIT_OK;
}

void mk_file_close(struct mk_file *file) {
    if (!file->path) return;
    close(file->descriptor);
    free(file->path);
    *file = (struct mk_file){0};
}
