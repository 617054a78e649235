#include "os/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static moekit_status fail_writing(const struct mk_atomic_file *file, moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_IO, "cannot write %s: %s", file->name, strerror(errno));
}

moekit_status mk_atomic_file_locate(struct mk_atomic_file *file, const char *name,
                                    moekit_error *error) {
    *file = (struct mk_atomic_file){.name = name};
    struct stat facts;
    if (stat(name, &facts) == 0) {
        errno = EISDIR;
        if (S_ISDIR(facts.st_mode) || access(name, W_OK) != 0) return fail_writing(file, error);
        struct stat ours;
        file->standard_output = fstat(STDOUT_FILENO, &ours) == 0 && ours.st_dev == facts.st_dev &&
                                ours.st_ino == facts.st_ino;
        file->direct = file->standard_output || !S_ISREG(facts.st_mode);
        file->mode = facts.st_mode & 0777;
        return file->direct || realpath(name, file->path) ? MOEKIT_OK : fail_writing(file, error);
    }
    if (errno != ENOENT || !*name || name[strlen(name) - 1] == '/')
        return fail_writing(file, error);
    char copy[PATH_MAX];
    char folder[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", name);
    if (!realpath(dirname(copy), folder) || access(folder, W_OK) != 0)
        return fail_writing(file, error);
    const char *slash = strrchr(name, '/');
    snprintf(file->path, sizeof file->path, "%s/%s", folder, slash ? slash + 1 : name);
    return MOEKIT_OK;
}

static bool name_temporary(char *name, size_t room, const char *folder, int folder_length) {
    static atomic_int temporaries;
    return (size_t)snprintf(name, room, "%.*s/.moekit-%d-%d", folder_length, folder, (int)getpid(),
                            temporaries++) < room;
}

static FILE *open_stream(struct mk_atomic_file *file) {
    if (file->standard_output) return fdopen(dup(STDOUT_FILENO), "wb");
    if (file->direct) return fopen(file->name, "wbe");
    int folder_length = (int)(strrchr(file->path, '/') - file->path);
    FILE *stream = NULL;
    do { /* a killed process with the same id, as containers give, may have left its drafts */
        name_temporary(file->unfinished, sizeof file->unfinished, file->path, folder_length);
        stream = fopen(file->unfinished, "wbxe");
    } while (!stream && errno == EEXIST);
    if (!stream) file->unfinished[0] = '\0';
    else if (file->mode) fchmod(fileno(stream), file->mode);
    return stream;
}

moekit_status mk_atomic_file_write(struct mk_atomic_file *file, mk_writer *write,
                                   const void *context, moekit_error *error) {
    FILE *stream = open_stream(file);
    if (!stream) return fail_writing(file, error);
    bool written = write(stream, context) && !ferror(stream);
    return fclose(stream) == 0 && written ? MOEKIT_OK : fail_writing(file, error);
}

moekit_status mk_atomic_file_commit(struct mk_atomic_file *file, moekit_error *error) {
    if (file->unfinished[0] && rename(file->unfinished, file->path) != 0)
        return fail_writing(file, error);
    file->unfinished[0] = '\0';
    return MOEKIT_OK;
}

bool mk_make_temporary_folder(const char *place, char folder[PATH_MAX]) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", place);
    const char *parent = dirname(copy);
    do {
        errno = ENAMETOOLONG;
        if (name_temporary(folder, PATH_MAX, parent, PATH_MAX) && mkdir(folder, 0777) == 0)
            return true;
    } while (errno == EEXIST);
    return false;
}

bool mk_is_temporary_name(const char *name) {
    int length = 0;
    (void)sscanf(name, ".moekit-%*[0-9]-%*[0-9]%n", &length);
    return length && !name[length];
}

FILE *mk_open_spool(const struct mk_atomic_file *file) {
    const char *folder = file->direct ? getenv("TMPDIR") : file->path;
    if (!folder || !*folder) folder = P_tmpdir;
    int length = (int)(file->direct ? strlen(folder) : (size_t)(strrchr(folder, '/') - folder));
    char name[2 * PATH_MAX];
    int descriptor = -1;
    do {
        errno = ENAMETOOLONG;
        if (name_temporary(name, sizeof name, folder, length))
            descriptor = open(name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    } while (descriptor < 0 && errno == EEXIST);
    if (descriptor < 0) return NULL;
    unlink(name);
    FILE *spool = fdopen(descriptor, "w+b");
    if (!spool) close(descriptor);
    return spool;
}

/* The last holder removes the lock's file, perhaps while this process was waiting for it. */
static bool still_has_its_name(const struct mk_file_lock *lock) {
    struct stat locked;
    struct stat named;
    if (fstat(lock->descriptor, &locked) != 0) return false;
    return stat(lock->path, &named) == 0 && named.st_ino == locked.st_ino;
}

void mk_file_lock(struct mk_file_lock *lock, const char *path) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    snprintf(lock->path, sizeof lock->path, "%.*s.moekit-lock-%s", (int)(name - path), path, name);
    while ((lock->descriptor = open(lock->path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)) >= 0) {
        bool locked = flock(lock->descriptor, LOCK_EX) == 0;
        if (locked ? still_has_its_name(lock) : errno != EINTR) return;
        flock(lock->descriptor, LOCK_UN);
        close(lock->descriptor);
    }
}

void mk_file_unlock(struct mk_file_lock *lock) {
    if (lock->descriptor < 0) return;
    unlink(lock->path);
    flock(lock->descriptor, LOCK_UN); /* closing is not enough if a forked child has a copy */
    close(lock->descriptor);
    lock->descriptor = -1;
}

moekit_status mk_output_path(const char *name, char **path, moekit_error *error) {
    struct mk_atomic_file file;
    MK_TRY(mk_atomic_file_locate(&file, name, error));
    *path = strdup(file.direct ? name : file.path);
    return *path ? MOEKIT_OK : mk_fail_memory(error, "a file name");
}

moekit_status mk_write_file(const char *name, mk_writer *write, const void *context,
                            moekit_error *error) {
    struct mk_atomic_file file;
    MK_TRY(mk_atomic_file_locate(&file, name, error));
    moekit_status status = mk_atomic_file_write(&file, write, context, error);
    if (status == MOEKIT_OK) status = mk_atomic_file_commit(&file, error);
    mk_atomic_file_discard(&file);
    return status;
}
