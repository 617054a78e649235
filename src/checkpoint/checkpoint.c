#include "checkpoint/checkpoint.h"

#include "base/numbers.h"
#include "checkpoint/folder.h"
#include "checkpoint/foreign.h"
#include "checkpoint/gguf.h"
#include "checkpoint/paths.h"
#include <stdlib.h>

/* The content decides before the name does, since Ollama and others keep GGUF files under names of
 * their own. */
static moekit_status choose_container(const struct mk_file *file, enum mk_container *container,
                                      moekit_error *error) {
    char magic[4] = {0};
    MK_TRY(mk_file_read(file, 0, mk_min(file->bytes, sizeof magic), magic, error));
    if (memcmp(magic, "GGUF", sizeof magic) == 0) *container = MK_GGUF;
    else if (mk_has_suffix(file->path, ".safetensors") || mk_has_suffix(file->path, ".json"))
        *container = MK_SAFETENSORS;
    else return mk_fail_foreign(file, "a GGUF file or part of a safetensors checkpoint", error);
    return MOEKIT_OK;
}

static moekit_status open_from_file(struct mk_checkpoint *checkpoint, const char *path,
                                    moekit_error *error) {
    struct mk_file file;
    MK_TRY(mk_file_open(&file, path, error));
    moekit_status status = choose_container(&file, &checkpoint->container, error);
    mk_file_close(&file);
    MK_TRY(status);
    if (checkpoint->container == MK_GGUF) return mk_gguf_open(checkpoint, path, error);
    const char *name = mk_base_name(path);
    struct mk_path folder;
    MK_TRY(mk_path_format(&folder, error, "%.*s", (int)(name - path), path));
    return mk_folder_open(checkpoint, name > path ? folder.text : "./", name, error);
}

moekit_status mk_checkpoint_open(struct mk_checkpoint *checkpoint, const char *path,
                                 moekit_error *error) {
    if (!mk_path_is_folder(path)) return open_from_file(checkpoint, path, error);
    struct mk_path folder;
    MK_TRY(mk_path_format(&folder, error, "%s%s", path, *mk_base_name(path) ? "/" : ""));
    checkpoint->container = MK_SAFETENSORS;
    return mk_folder_open(checkpoint, folder.text, "", error);
}

moekit_status mk_checkpoint_add_file(struct mk_checkpoint *checkpoint, const char *path,
                                     const struct mk_file **file, moekit_error *error) {
    if (checkpoint->file_count == MK_MAX_SHARDS)
        return mk_fail(error, MOEKIT_ERR_LIMIT, "%s: more shards than the limit of %d", path,
                       MK_MAX_SHARDS);
    MK_TRY(mk_file_open(&checkpoint->files[checkpoint->file_count], path, error));
    *file = &checkpoint->files[checkpoint->file_count++];
    return MOEKIT_OK;
}

static void close_own_files(struct mk_checkpoint *checkpoint) {
    json_object_put(checkpoint->keys);
    json_object_put(checkpoint->stamps);
    json_object_put(checkpoint->metadata);
    mk_tensors_free(&checkpoint->tensors);
    for (int64_t i = 0; i < checkpoint->file_count; i++) mk_file_close(&checkpoint->files[i]);
}

void mk_checkpoint_close(struct mk_checkpoint *checkpoint) {
    if (checkpoint->adapter) close_own_files(checkpoint->adapter);
    free(checkpoint->adapter);
    close_own_files(checkpoint);
}
