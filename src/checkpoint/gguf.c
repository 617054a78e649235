/* Joins the parts of a split GGUF model. */
#include "checkpoint/gguf.h"

#include "checkpoint/gguf_header.h"
#include "checkpoint/paths.h"

/* All of these are 0 in a file that is not split. */
struct split {
    int64_t index, count, tensors;
};

static struct split split_of(const json_object *keys) {
    return (struct split){json_object_get_int64(mk_json_member(keys, "split.no")),
                          json_object_get_int64(mk_json_member(keys, "split.count")),
                          json_object_get_int64(mk_json_member(keys, "split.tensors.count"))};
}

static moekit_status peek_split(const char *path, struct split *split, moekit_error *error) {
    struct mk_file file;
    json_object *keys;
    MK_TRY(mk_file_open(&file, path, error));
    moekit_status status = mk_gguf_read_header(&file, &keys, NULL, error);
    *split = split_of(keys);
    json_object_put(keys);
    mk_file_close(&file);
    return status;
}

/* The first part's keys are the model's. */
static moekit_status add_part(struct mk_checkpoint *checkpoint, const char *path,
                              struct split *split, moekit_error *error) {
    const struct mk_file *file;
    json_object *keys;
    MK_TRY(mk_checkpoint_add_file(checkpoint, path, &file, error));
    moekit_status status = mk_gguf_read_header(file, &keys, &checkpoint->tensors, error);
    *split = split_of(keys);
    if (checkpoint->keys) json_object_put(keys);
    else checkpoint->keys = keys;
    return status;
}

static moekit_status add_parts(struct mk_checkpoint *checkpoint, const struct mk_shard_name *name,
                               int64_t tensors, moekit_error *error) {
    for (int number = 1; number <= name->count; number++) {
        struct mk_path path;
        struct split split;
        MK_TRY(mk_shard_sibling(name, number, &path, error));
        MK_TRY(add_part(checkpoint, path.text, &split, error));
        if (split.index != number - 1 || split.count != name->count)
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "%s: split.no is %" PRId64 " and split.count %" PRId64
                           ", which do not fit part %d of %d",
                           path.text, split.index, split.count, number, name->count);
    }
    if (tensors == 0 || tensors == checkpoint->tensors.count) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "%s: split.tensors.count is %" PRId64 ", but the parts hold %" PRId64
                   " tensors (parts of different models?)",
                   name->name, tensors, checkpoint->tensors.count);
}

moekit_status mk_gguf_open(struct mk_checkpoint *checkpoint, const char *path,
                           moekit_error *error) {
    struct split split;
    MK_TRY(peek_split(path, &split, error));
    if (split.count <= 1) return add_part(checkpoint, path, &split, error);
    if (split.count > MK_MAX_SHARDS)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%s: split.count is %" PRId64 ", past the limit of %d shards", path,
                       split.count, MK_MAX_SHARDS);
    struct mk_shard_name name;
    if (!mk_shard_name_parse(path, &name) || name.count != split.count)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: this is one part of a split model, and the other shards can be found "
                       "only under names like NAME-00001-of-%05" PRId64 ".gguf",
                       path, split.count);
    return add_parts(checkpoint, &name, split.tensors, error);
}
