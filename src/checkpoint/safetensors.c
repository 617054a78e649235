#include "checkpoint/safetensors.h"

#include "base/numbers.h"
#include "checkpoint/foreign.h"
#include <stdio.h>

enum { LENGTH_BYTES = 8, KEPT_METADATA = 64 };

/* A tensor of any other type is checked only by its offsets, and no layer can use it. */
static const struct {
    const char *name;
    int bytes, format;
} types[] = {
    {"BF16", 2, MOEKIT_BF16},        {"F32", 4, MOEKIT_F32},      {"F16", 2, MOEKIT_F16},
    {"F8_E4M3", 1, MOEKIT_FP8_E4M3}, {"F8_E8M0", 1, MOEKIT_E8M0}, {"I32", 4, MOEKIT_I32},
    {"I64", 8, MOEKIT_I64},          {"U8", 1, MK_NO_FORMAT},     {"I8", 1, MK_NO_FORMAT},
    {"U32", 4, MK_NO_FORMAT},        {"BOOL", 1, MK_NO_FORMAT},   {"I16", 2, MK_NO_FORMAT},
    {"U16", 2, MK_NO_FORMAT},        {"U64", 8, MK_NO_FORMAT},    {"F8_E5M2", 1, MK_NO_FORMAT},
    {"F64", 8, MK_NO_FORMAT},
};

struct shard {
    struct mk_checkpoint *checkpoint;
    const struct mk_file *file;
};

/* Returns false unless `list` is at most `room` integers, none of them negative. */
static bool read_sizes(const json_object *list, int64_t *sizes, int64_t room) {
    if (!json_object_is_type(list, json_type_array) || mk_json_length(list) > room) return false;
    for (int64_t i = 0; i < mk_json_length(list); i++) {
        const json_object *item = json_object_array_get_idx(list, i);
        sizes[i] = json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
        if (sizes[i] < 0) return false;
    }
    return true;
}

static moekit_status fail_field(const struct mk_tensor *tensor, const char *field,
                                moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_FORMAT, "%s: tensor '%.255s' has no valid '%s'",
                   tensor->file->path, tensor->name, field);
}

static moekit_status set_type(struct mk_tensor *tensor, const char *type, moekit_error *error) {
    if (!type) return fail_field(tensor, "dtype", error);
    snprintf(tensor->type, sizeof tensor->type, "%s", type);
    for (int64_t i = 0; i < MK_COUNT(types); i++) {
        if (strcmp(type, types[i].name) != 0) continue;
        tensor->format = types[i].format;
        if (tensor->bytes == tensor->elements * types[i].bytes) break;
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: the dtype and shape of tensor '%.255s' need %" PRId64
                       " bytes, but its data_offsets span %" PRId64,
                       tensor->file->path, tensor->name, tensor->elements * types[i].bytes,
                       tensor->bytes);
    }
    return MOEKIT_OK;
}

static moekit_status add_tensor(const struct shard *shard, const char *name,
                                const json_object *entry, moekit_error *error) {
    struct mk_tensor tensor = {.name = name, .file = shard->file, .format = MK_NO_FORMAT};
    const json_object *dimensions = mk_json_member(entry, "shape");
    if (mk_json_length(dimensions) > MK_MAX_NDIM)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%s: tensor '%.255s' has more dimensions than the limit of %d",
                       shard->file->path, name, MK_MAX_NDIM);
    int64_t shape[MK_MAX_NDIM];
    if (!read_sizes(dimensions, shape, MK_MAX_NDIM)) return fail_field(&tensor, "shape", error);
    MK_TRY(mk_tensor_set_shape(&tensor, shape, (int)mk_json_length(dimensions), error));
    int64_t range[2] = {0, -1};
    if (!read_sizes(mk_json_member(entry, "data_offsets"), range, 2) || range[1] < range[0])
        return fail_field(&tensor, "data_offsets", error);
    tensor.offset = range[0];
    tensor.bytes = range[1] - range[0];
    MK_TRY(set_type(&tensor, mk_json_string(mk_json_member(entry, "dtype")), error));
    return mk_tensors_add(&shard->checkpoint->tensors, &tensor, error);
}

static moekit_status visit_stamp(struct mk_json *json, const char *name, void *stamps,
                                 moekit_error *error) {
    if (json_object_object_length(stamps) == MK_MAX_TENSORS)
        return mk_fail(error, MOEKIT_ERR_LIMIT, "%s: more format stamps than the limit of %d",
                       json->path, MK_MAX_TENSORS);
    json_object *format;
    MK_TRY(mk_json_value(json, &format, error));
    if (mk_json_string(format)) return mk_json_set(stamps, name, format, error);
    json_object_put(format);
    return mk_fail(error, MOEKIT_ERR_FORMAT, "%s: the format stamp of '%.255s' is not a string",
                   json->path, name);
}

static moekit_status read_stamps(const struct shard *shard, const char *text, moekit_error *error) {
    json_object **stamps = &shard->checkpoint->stamps;
    if (!*stamps) *stamps = json_object_new_object();
    if (!*stamps) return mk_fail_memory(error, "format stamps");
    struct mk_json json;
    moekit_status status = mk_json_open_text(&json, "colibri.fmt", text, error);
    if (status == MOEKIT_OK) status = mk_json_document(&json, visit_stamp, *stamps, error);
    if (status != MOEKIT_OK) mk_add_context(error, "%s", shard->file->path);
    mk_json_close(&json);
    return status;
}

static moekit_status visit_metadata(struct mk_json *json, const char *key, void *shard,
                                    moekit_error *error) {
    json_object *value;
    MK_TRY(mk_json_value(json, &value, error));
    const char *text = mk_json_string(value);
    moekit_status status = MOEKIT_OK;
    if (text && strcmp(key, "colibri.fmt") == 0) status = read_stamps(shard, text, error);
    json_object *kept = ((struct shard *)shard)->checkpoint->metadata;
    if (status == MOEKIT_OK && text && kept && json_object_object_length(kept) < KEPT_METADATA)
        return mk_json_set(kept, key, value, error);
    json_object_put(value);
    return status;
}

static moekit_status visit_entry(struct mk_json *json, const char *name, void *shard,
                                 moekit_error *error) {
    if (strcmp(name, "__metadata__") == 0)
        return mk_json_members(json, visit_metadata, shard, error);
    json_object *entry;
    MK_TRY(mk_json_value(json, &entry, error));
    moekit_status status = add_tensor(shard, name, entry, error);
    json_object_put(entry);
    return status;
}

static moekit_status read_header_length(const struct mk_file *file, int64_t *length,
                                        moekit_error *error) {
    char start[LENGTH_BYTES + 1] = {0};
    MK_TRY(mk_file_read(file, 0, mk_min(file->bytes, sizeof start), start, error));
    uint64_t stated = mk_load_u64(start);
    /* The format has no magic number, but its header must start like a JSON object. */
    char first = start[LENGTH_BYTES];
    if (first != '{' && (!first || !strchr(" \t\r\n", first) || stated > UINT32_MAX))
        return mk_fail_foreign(file, "a safetensors file", error);
    if (stated > MK_MAX_HEADER_BYTES)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%s: a header of %" PRIu64 " bytes is past the limit of %d", file->path,
                       stated, MK_MAX_HEADER_BYTES);
    *length = (int64_t)stated;
    if (*length <= file->bytes - LENGTH_BYTES) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "%s: the file is truncated (an unfinished download?): it has %" PRId64
                   " bytes, and its header alone needs %" PRId64,
                   file->path, file->bytes, LENGTH_BYTES + *length);
}

/* Extra bytes mean that the data has shifted, as after a download that resumed at the wrong
 * place. */
static moekit_status check_no_excess(const struct shard *shard, int64_t first, int64_t data_start,
                                     moekit_error *error) {
    const struct mk_tensors *tensors = &shard->checkpoint->tensors;
    int64_t end = data_start;
    for (int64_t i = first; i < tensors->count; i++)
        end = mk_max(end, tensors->items[i].offset + tensors->items[i].bytes);
    if (end == shard->file->bytes) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "%s: %" PRId64 " bytes follow the last tensor (a damaged download?)",
                   shard->file->path, shard->file->bytes - end);
}

moekit_status mk_safetensors_add(struct mk_checkpoint *checkpoint, const char *path,
                                 moekit_error *error) {
    struct shard shard = {.checkpoint = checkpoint};
    int64_t length;
    MK_TRY(mk_checkpoint_add_file(checkpoint, path, &shard.file, error));
    MK_TRY(read_header_length(shard.file, &length, error));
    int64_t first = checkpoint->tensors.count;
    struct mk_json json;
    moekit_status status = mk_json_open_range(&json, shard.file, LENGTH_BYTES, length, error);
    if (status == MOEKIT_OK) status = mk_json_document(&json, visit_entry, &shard, error);
    mk_json_close(&json);
    MK_TRY(status);
    MK_TRY(mk_tensors_place(&checkpoint->tensors, first, LENGTH_BYTES + length, error));
    return check_no_excess(&shard, first, LENGTH_BYTES + length, error);
}
