#include "packer/draft.h"

#include "checkpoint/paths.h"
#include "store/packed_file.h"
#include <errno.h>
#include <stdlib.h>

static moekit_status fail_writing(const char *path, moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_IO, "cannot write %s: %s", path, strerror(errno));
}

/* A file with a packed file's name may be replaced even if its start is damaged. */
static moekit_status check_replaceable(const char *path, const char *output, moekit_error *error) {
    struct mk_file file;
    if (!mk_path_exists(path)) return MOEKIT_OK;
    MK_TRY(mk_file_open(&file, path, error));
    bool ours = !file.bytes || mk_is_packed_file(&file) || mk_has_suffix(output, MK_PACKED_SUFFIX);
    mk_file_close(&file);
    if (ours) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "%s exists and is no packed file: give the output another name", path);
}

moekit_status mk_draft_open(struct mk_draft *draft, const char *output, moekit_error *error) {
    MK_TRY(mk_atomic_file_locate(&draft->output, output, error));
    if (draft->output.direct)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "%s: a packed file cannot go to a pipe, a device or standard output",
                       output);
    snprintf(draft->path, sizeof draft->path, "%s.partial", draft->output.path);
    MK_TRY(check_replaceable(output, draft->output.path, error));
    MK_TRY(check_replaceable(draft->path, draft->output.path, error));
    int descriptor = mk_open_for_writing(draft->path);
    if (descriptor < 0) return fail_writing(draft->path, error);
    /* Another packer may have finished, and renamed this very file, before the lock was taken. */
    struct mk_file_info opened;
    struct mk_file_info named;
    if (mk_try_lock(descriptor) && mk_descriptor_info(descriptor, &opened) &&
        mk_path_info(draft->path, &named) && mk_same_id(opened.id, named.id)) {
        draft->file =
            (struct mk_file){.path = draft->path, .descriptor = descriptor, .bytes = opened.bytes};
        return MOEKIT_OK;
    }
    mk_close(descriptor);
    return mk_fail(error, MOEKIT_ERR_IO, "%s: another process is packing to it", output);
}

static bool begins_with(const struct mk_file *file, const uint8_t *header, int64_t bytes) {
    uint8_t *found = malloc(bytes);
    bool same = found && mk_file_read(file, 0, bytes, found, NULL) == MOEKIT_OK &&
                memcmp(found, header, bytes) == 0;
    free(found);
    return same;
}

moekit_status mk_draft_begin(struct mk_draft *draft, const uint8_t *header, int64_t header_bytes,
                             int64_t bytes, moekit_error *error) {
    struct mk_file *file = &draft->file;
    draft->resumed = file->bytes == bytes && begins_with(file, header, header_bytes);
    if (draft->resumed) return MOEKIT_OK;
    if (!mk_set_length(file->descriptor, 0)) return fail_writing(draft->path, error);
    char folder[MK_PATH_MAX];
    mk_parent_folder(draft->path, folder);
    int64_t left = mk_disk_space_left(folder);
    if (left < bytes)
        return mk_fail(error, MOEKIT_ERR_IO,
                       "cannot write %s: it needs %" PRId64 " bytes, and the disk has %" PRId64,
                       draft->output.name, bytes, left);
    MK_TRY(mk_draft_write(draft, 0, header_bytes, header, error));
    file->bytes = bytes;
    return mk_set_length(file->descriptor, bytes) ? MOEKIT_OK : fail_writing(draft->path, error);
}

moekit_status mk_draft_write(const struct mk_draft *draft, int64_t offset, int64_t bytes,
                             const void *data, moekit_error *error) {
    if (mk_write_at(draft->file.descriptor, offset, bytes, data)) return MOEKIT_OK;
    return fail_writing(draft->path, error);
}

moekit_status mk_draft_commit(struct mk_draft *draft, moekit_error *error) {
    const struct mk_atomic_file *output = &draft->output;
    if (output->permissions) mk_set_permissions(draft->path, output->permissions);
    if (!mk_sync(draft->file.descriptor) || !mk_rename(draft->path, output->path))
        return fail_writing(output->name, error);
    mk_draft_close(draft, true);
    char folder[MK_PATH_MAX];
    mk_parent_folder(output->path, folder);
    mk_sync_folder(folder);
    return MOEKIT_OK;
}

void mk_draft_close(struct mk_draft *draft, bool keep) {
    if (!draft->file.path) return;
    if (!keep) mk_remove_file(draft->path);
    mk_close(draft->file.descriptor);
    draft->file.path = NULL;
}
