#include "os/atomic_file.h"

#include "os/process.h"
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

static moekit_status fail_writing(const struct mk_atomic_file *file, moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_IO, "cannot write %s: %s", file->name, strerror(errno));
}

moekit_status mk_atomic_file_locate(struct mk_atomic_file *file, const char *name,
                                    moekit_error *error) {
    *file = (struct mk_atomic_file){.name = name};
    struct mk_file_info info;
    if (mk_path_info(name, &info)) {
        errno = EISDIR;
        if (info.kind == MK_FOLDER || !mk_path_is_writable(name)) return fail_writing(file, error);
        file->standard_output = mk_is_standard_output(name);
        file->direct = file->standard_output || info.kind != MK_REGULAR_FILE;
        file->permissions = info.permissions & 0777;
        if (file->direct || mk_resolve_path(name, file->path)) return MOEKIT_OK;
        return fail_writing(file, error);
    }
    if (errno != ENOENT || !*mk_base_name(name)) return fail_writing(file, error);
    char parent[MK_PATH_MAX];
    char folder[MK_PATH_MAX];
    mk_parent_folder(name, parent);
    if (!mk_resolve_path(parent, folder) || !mk_path_is_writable(folder))
        return fail_writing(file, error);
    snprintf(file->path, sizeof file->path, "%s%s%s", folder, *mk_base_name(folder) ? "/" : "",
             mk_base_name(name));
    return MOEKIT_OK;
}

static bool name_temporary(char *name, size_t room, const char *folder) {
    static atomic_int temporaries;
    errno = ENAMETOOLONG;
    return (size_t)snprintf(name, room, "%s%s.moekit-%d-%d", folder,
                            *mk_base_name(folder) ? "/" : "", mk_process_id(),
                            temporaries++) < room;
}

static FILE *open_temporary(char *name, size_t room, const char *folder, enum mk_opening opening) {
    FILE *stream = NULL;
    do { /* a killed process with the same id, as containers give, may have left its drafts */
        if (name_temporary(name, room, folder)) stream = mk_open_stream(name, opening);
    } while (!stream && errno == EEXIST);
    return stream;
}

static FILE *open_stream(struct mk_atomic_file *file) {
    if (file->standard_output) return mk_open_standard_output();
    if (file->direct) return mk_open_stream(file->name, MK_OVERWRITE);
    char folder[MK_PATH_MAX];
    mk_parent_folder(file->path, folder);
    FILE *stream = open_temporary(file->unfinished, sizeof file->unfinished, folder, MK_CREATE_NEW);
    if (!stream) file->unfinished[0] = '\0';
    else if (file->permissions) mk_set_permissions(file->unfinished, file->permissions);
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
    if (file->unfinished[0] && !mk_rename(file->unfinished, file->path))
        return fail_writing(file, error);
    file->unfinished[0] = '\0';
    return MOEKIT_OK;
}

bool mk_make_temporary_folder(const char *place, char folder[MK_PATH_MAX]) {
    char parent[MK_PATH_MAX];
    mk_parent_folder(place, parent);
    do {
        if (name_temporary(folder, MK_PATH_MAX, parent) && mk_make_folder(folder)) return true;
    } while (errno == EEXIST);
    return false;
}

bool mk_is_temporary_name(const char *name) {
    int length = 0;
    (void)sscanf(name, ".moekit-%*[0-9]-%*[0-9]%n", &length);
    return length && !name[length];
}

FILE *mk_open_spool(const struct mk_atomic_file *file) {
    char folder[MK_PATH_MAX];
    if (file->direct) mk_temporary_folder(folder);
    else mk_parent_folder(file->path, folder);
    char name[2 * MK_PATH_MAX];
    return open_temporary(name, sizeof name, folder, MK_CREATE_SCRATCH);
}

void mk_file_lock(struct mk_file_lock *lock, const char *path) {
    const char *name = mk_base_name(path);
    snprintf(lock->path, sizeof lock->path, "%.*s.moekit-lock-%s", (int)(name - path), path, name);
    lock->descriptor = mk_lock_path(lock->path);
}

void mk_file_unlock(struct mk_file_lock *lock) {
    if (lock->descriptor >= 0) mk_unlock_path(lock->path, lock->descriptor);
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
