#include "os/descriptor.h"

#include "os/primitives.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

int mk_open_for_reading(const char *path) {
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

void mk_close(int descriptor) { close(descriptor); }

/* macOS refuses to read or write more than INT_MAX bytes. */
static size_t at_once(int64_t bytes) { return bytes < 1 << 30 ? bytes : 1 << 30; }

int64_t mk_read_at(int descriptor, int64_t offset, int64_t bytes, void *out) {
    return pread(descriptor, out, at_once(bytes), offset);
}

void *mk_map_descriptor(int descriptor, int64_t offset, int64_t bytes) {
    void *data = mmap(NULL, bytes, PROT_READ, MAP_SHARED, descriptor, offset);
    return data == MAP_FAILED ? NULL : data;
}

void mk_unmap_descriptor(void *data, int64_t bytes) { munmap(data, bytes); }

void mk_mapping_prefetch(const void *data, int64_t bytes) {
    int64_t before = (int64_t)((uintptr_t)data % mk_page_bytes());
    madvise((char *)data - before, before + bytes, MADV_WILLNEED);
}

int mk_open_for_writing(const char *path) { return open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666); }

bool mk_write_at(int descriptor, int64_t offset, int64_t bytes, const void *from) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t put =
            pwrite(descriptor, (const char *)from + done, at_once(bytes - done), offset + done);
        if (put < 0 && errno == EINTR) continue;
        if (put == 0) errno = ENOSPC;
        if (put <= 0) return false;
        done += put;
    }
    return true;
}

bool mk_set_length(int descriptor, int64_t bytes) { return ftruncate(descriptor, bytes) == 0; }

bool mk_sync(int descriptor) {
#ifdef F_FULLFSYNC /* on macOS, fsync() leaves the bytes in the disk's own cache */
    if (fcntl(descriptor, F_FULLFSYNC) == 0) return true;
#endif
    return fsync(descriptor) == 0;
}

bool mk_try_lock(int descriptor) {
    return flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

static FILE *stream_of(int descriptor, const char *mode) {
    if (descriptor < 0) return NULL;
    FILE *stream = fdopen(descriptor, mode);
    if (!stream) close(descriptor);
    return stream;
}

FILE *mk_open_stream(const char *path, enum mk_opening opening) {
    int flags = O_CREAT | O_CLOEXEC | (opening == MK_OVERWRITE ? O_TRUNC : O_EXCL);
    if (opening != MK_CREATE_SCRATCH) return stream_of(open(path, flags | O_WRONLY, 0666), "wb");
    int descriptor = open(path, flags | O_RDWR, 0600);
    if (descriptor >= 0) unlink(path);
    return stream_of(descriptor, "w+b");
}

static bool has_name(int descriptor, const char *path) {
    struct mk_file_info opened;
    struct mk_file_info named;
    return mk_descriptor_info(descriptor, &opened) && mk_path_info(path, &named) &&
           mk_same_id(opened.id, named.id);
}

bool mk_is_standard_output(const char *path) { return has_name(STDOUT_FILENO, path); }

FILE *mk_open_standard_output(void) {
    return stream_of(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0), "wb");
}

bool mk_sync_stream(FILE *stream) { return fflush(stream) == 0 && mk_sync(fileno(stream)); }

void mk_lock_stream(FILE *stream) { flockfile(stream); }

void mk_unlock_stream(FILE *stream) { funlockfile(stream); }

int mk_lock_path(const char *path) {
    for (;;) {
        int descriptor = mk_open_for_writing(path);
        if (descriptor < 0) return descriptor;
        /* The last holder removes the file, perhaps while this process was waiting for it. */
        bool locked = flock(descriptor, LOCK_EX) == 0;
        if (locked ? has_name(descriptor, path) : errno != EINTR) return descriptor;
        flock(descriptor, LOCK_UN);
        close(descriptor);
    }
}

void mk_unlock_path(const char *path, int descriptor) {
    unlink(path);
    flock(descriptor, LOCK_UN); /* closing is not enough if a forked child has a copy */
    close(descriptor);
}
