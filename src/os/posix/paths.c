#include "os/paths.h"

#include "os/descriptor.h"
#include "os/primitives.h"
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

_Static_assert(MK_PATH_MAX >= PATH_MAX, "realpath() may write PATH_MAX bytes");

const char mk_separators[] = "/";

size_t mk_root_length(const char *path) { return *path == '/'; }

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + time.tv_nsec);
}

static struct mk_file_info info_from(const struct stat *facts) {
    return (struct mk_file_info){.kind = S_ISREG(facts->st_mode)   ? MK_REGULAR_FILE
                                         : S_ISDIR(facts->st_mode) ? MK_FOLDER
                                                                   : MK_SPECIAL_FILE,
                                 .bytes = facts->st_size,
                                 .modified = nanoseconds(facts->st_mtim),
                                 .changed = nanoseconds(facts->st_ctim),
                                 .id = {facts->st_dev, facts->st_ino},
                                 .permissions = facts->st_mode & 07777};
}

bool mk_path_info(const char *path, struct mk_file_info *info) {
    struct stat facts;
    if (stat(path, &facts) != 0) return false;
    *info = info_from(&facts);
    return true;
}

bool mk_descriptor_info(int descriptor, struct mk_file_info *info) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0) return false;
    *info = info_from(&facts);
    return true;
}

bool mk_path_exists(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0;
}

bool mk_path_is_link(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0 && S_ISLNK(facts.st_mode);
}

bool mk_path_is_writable(const char *path) { return access(path, W_OK) == 0; }

bool mk_resolve_path(const char *path, char resolved[MK_PATH_MAX]) {
    return realpath(path, resolved);
}

bool mk_read_folder(const char *folder, bool (*visit)(const char *name, void *context),
                    void *context) {
    DIR *entries = opendir(folder);
    if (!entries) return false;
    const struct dirent *entry = NULL;
    do {
        errno = 0; /* which tells the end from a failure */
        entry = readdir(entries);
    } while (entry && visit(entry->d_name, context));
    int cause = errno;
    closedir(entries);
    errno = cause;
    return !entry && !cause;
}

bool mk_make_folder(const char *path) { return mkdir(path, 0777) == 0; }

bool mk_remove_folder(const char *path) { return rmdir(path) == 0; }

bool mk_remove_file(const char *path) { return unlink(path) == 0; }

bool mk_rename(const char *from, const char *to) { return rename(from, to) == 0; }

bool mk_set_permissions(const char *path, unsigned permissions) {
    return chmod(path, (mode_t)permissions) == 0;
}

void mk_sync_folder(const char *folder) {
    int descriptor = mk_open_for_reading(folder);
    if (descriptor < 0) return;
    fsync(descriptor);
    close(descriptor);
}

void mk_temporary_folder(char folder[MK_PATH_MAX]) {
    const char *chosen = getenv("TMPDIR");
    snprintf(folder, MK_PATH_MAX, "%s", chosen && *chosen ? chosen : P_tmpdir);
}

int64_t mk_disk_space_left(const char *folder) {
    struct statvfs disk;
    if (statvfs(folder, &disk) != 0 || !disk.f_blocks) return INT64_MAX;
    return (int64_t)((uint64_t)disk.f_bavail * disk.f_frsize);
}
