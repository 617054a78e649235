#include "checkpoint/gguf_header.h"

#include "base/numbers.h"
#include "checkpoint/bounds.h"
#include "checkpoint/foreign.h"
#include "format/gguf/blocks.h"
#include <stdio.h>

enum value_type {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    BOOL,
    STRING,
    ARRAY,
    U64,
    I64,
    F64,
    VALUE_TYPES
};
static const int value_bytes[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

enum { GGUF_MAX_NDIM = 4, DEFAULT_ALIGNMENT = 32, LARGEST_BLOCK = MK_SUPERBLOCK };

#define BLOCK_TYPE(id, definition, gguf_type) {gguf_type, id},
static const struct {
    uint32_t id;
    moekit_format format;
} tensor_formats[] = {{0, MOEKIT_F32},           {1, MOEKIT_F16},   {26, MOEKIT_I32},
                      {27, MOEKIT_I64},          {30, MOEKIT_BF16}, {43, MOEKIT_FP8_E4M3},
                      MK_GGUF_BLOCKS(BLOCK_TYPE)};

/* These types are not supported. Their names are for the message when a layer uses one. */
static const char *const other_types[] = {
    [9] = "Q8_1",
    [15] = "Q8_K",
    [24] = "I8",
    [25] = "I16",
    [28] = "F64",
    /* ik_llama.cpp's */
    [97] = "Q8_0_X4",
    [98] = "Q8_1_X4",
    [99] = "Q8_2_X4",
    [134] = "IQ1_BN",
    [135] = "IQ2_BN",
    [136] = "Q8_K64",
    [142] = "IQ2_TN",
    [143] = "IQ1_TN",
    [147] = "Q8_K16",
    [148] = "Q8_K32",
    [149] = "Q8_KR8",
    [150] = "Q8_K128",
    [151] = "Q8_KV",
    [153] = "IQ2_KT",
    [154] = "IQ3_KT",
    [155] = "IQ4_KT",
    [157] = "IQ2_KL",
    [158] = "IQ1_KT",
    [202] = "Q4_0_R8",
    [206] = "Q5_0_R4",
    [208] = "Q8_0_R8",
    [210] = "Q2_K_R4",
    [211] = "Q3_K_R4",
    [212] = "Q4_K_R4",
    [213] = "Q5_K_R4",
    [214] = "Q6_K_R4",
    [216] = "IQ2_XXS_R4",
    [217] = "IQ2_XS_R4",
    [218] = "IQ3_XXS_R4",
    [219] = "IQ1_S_R4",
    [220] = "IQ4_NL_R4",
    [221] = "IQ3_S_R4",
    [222] = "IQ2_S_R4",
    [223] = "IQ4_XS_R8",
    [229] = "IQ1_M_R4",
    [230] = "BF16_R16",
    [233] = "Q6_0_R4",
    [335] = "IQ2_BN_R4",
    [337] = "IQ2_K_R4",
    [338] = "IQ3_K_R4",
    [339] = "IQ4_K_R4",
    [340] = "IQ5_K_R4",
    [344] = "IQ4_KS_R4",
    [352] = "IQ5_KS_R4",
    [353] = "MXFP4_R8",
    [397] = "Q8_K_R16",
    [398] = "Q8_KV_R8",
    [399] = "Q8_K_R8",
};

/* A header's length is known only once it has been parsed, so it is read through a window. */
struct cursor {
    const struct mk_file *file;
    moekit_error *error;
    int64_t position;
    int64_t list_items; /* kept so far */
    int64_t window_start, window_end;
    uint8_t window[16384];
};

static moekit_status skip(struct cursor *cursor, uint64_t count, int64_t item_bytes) {
    const struct mk_file *file = cursor->file;
    if (count > (uint64_t)((file->bytes - cursor->position) / item_bytes))
        return mk_fail(cursor->error, MOEKIT_ERR_FORMAT,
                       "%s: the file is truncated (an unfinished download?) or damaged: the header "
                       "field at offset %" PRId64 " runs past the end, at %" PRId64 " bytes",
                       file->path, cursor->position, file->bytes);
    cursor->position += (int64_t)count * item_bytes;
    if (cursor->position <= MK_MAX_HEADER_BYTES) return MOEKIT_OK;
    return mk_fail(cursor->error, MOEKIT_ERR_LIMIT,
                   "%s: the header is longer than the limit of %d bytes", file->path,
                   MK_MAX_HEADER_BYTES);
}

/* `bytes` must fit the window. */
static moekit_status take(struct cursor *cursor, void *out, int64_t bytes) {
    int64_t start = cursor->position;
    MK_TRY(skip(cursor, bytes, 1));
    if (cursor->position > cursor->window_end) {
        int64_t length = mk_min(sizeof cursor->window, cursor->file->bytes - start);
        MK_TRY(mk_file_read(cursor->file, start, length, cursor->window, cursor->error));
        cursor->window_start = start;
        cursor->window_end = start + length;
    }
    memcpy(out, cursor->window + (start - cursor->window_start), bytes);
    return MOEKIT_OK;
}

static moekit_status take_unsigned(struct cursor *cursor, int bytes, uint64_t *value) {
    *value = 0;
    return take(cursor, value, bytes);
}

struct string {
    uint64_t length; /* in the file */
    char text[MK_MAX_NAME_BYTES + 1];
};

static moekit_status take_string(struct cursor *cursor, struct string *string) {
    MK_TRY(take_unsigned(cursor, 8, &string->length));
    uint64_t kept = string->length < MK_MAX_NAME_BYTES ? string->length : MK_MAX_NAME_BYTES;
    string->text[kept] = '\0';
    MK_TRY(take(cursor, string->text, (int64_t)kept));
    return skip(cursor, string->length - kept, 1);
}

static moekit_status take_name(struct cursor *cursor, const char *kind, struct string *name) {
    MK_TRY(take_string(cursor, name));
    if (name->length > MK_MAX_NAME_BYTES)
        return mk_fail(cursor->error, MOEKIT_ERR_LIMIT,
                       "%s: the %s name '%.60s...' is longer than the limit of %d bytes",
                       cursor->file->path, kind, name->text, MK_MAX_NAME_BYTES);
    if (name->length > 0 && strlen(name->text) == name->length) return MOEKIT_OK;
    return mk_fail(cursor->error, MOEKIT_ERR_FORMAT,
                   "%s: the %s name before offset %" PRId64 " is empty or holds a NUL",
                   cursor->file->path, kind, cursor->position);
}

static moekit_status take_value_type(struct cursor *cursor, const char *key, uint64_t *type) {
    MK_TRY(take_unsigned(cursor, 4, type));
    if (*type < VALUE_TYPES) return MOEKIT_OK;
    return mk_fail(cursor->error, MOEKIT_ERR_FORMAT,
                   "%s: key '%s' has the unknown value type %" PRIu64, cursor->file->path, key,
                   *type);
}

static json_object *new_number(uint64_t type, uint64_t bits) {
    double wide;
    memcpy(&wide, &bits, sizeof wide);
    switch (type) {
    case BOOL: return json_object_new_boolean(bits != 0);
    case F32: return json_object_new_double(mk_from_bits((uint32_t)bits));
    case F64: return json_object_new_double(wide);
    case I8: return json_object_new_int64((int8_t)bits);
    case I16: return json_object_new_int64((int16_t)bits);
    case I32: return json_object_new_int64((int32_t)bits);
    case I64: return json_object_new_int64((int64_t)bits);
    default: return json_object_new_uint64(bits);
    }
}

static moekit_status skip_strings(struct cursor *cursor, uint64_t count) {
    /* Each string has a length field, so the file's size bounds their number before any is read. */
    int64_t start = cursor->position;
    MK_TRY(skip(cursor, count, 8));
    cursor->position = start;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t length;
        MK_TRY(take_unsigned(cursor, 8, &length));
        MK_TRY(skip(cursor, length, 1));
    }
    return MOEKIT_OK;
}

static moekit_status take_list(struct cursor *cursor, const char *key, json_object *list) {
    uint64_t type;
    uint64_t count;
    MK_TRY(take_value_type(cursor, key, &type));
    MK_TRY(take_unsigned(cursor, 8, &count));
    if (type == ARRAY)
        return mk_fail(cursor->error, MOEKIT_ERR_LIMIT,
                       "%s: key '%s' is an array of arrays, past the limit on nesting",
                       cursor->file->path, key);
    if (type == STRING) return skip_strings(cursor, count);
    if (count > MK_MAX_LAYERS) return skip(cursor, count, value_bytes[type]);
    cursor->list_items += (int64_t)count;
    if (cursor->list_items > MK_MAX_CONFIG_VALUES)
        return mk_fail(cursor->error, MOEKIT_ERR_LIMIT,
                       "%s: the keys hold more values than the limit of %d", cursor->file->path,
                       MK_MAX_CONFIG_VALUES);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t bits;
        MK_TRY(take_unsigned(cursor, value_bytes[type], &bits));
        json_object *item = new_number(type, bits);
        if (item && json_object_array_add(list, item) == 0) continue;
        json_object_put(item);
        return mk_fail_memory(cursor->error, "a checkpoint's keys");
    }
    return MOEKIT_OK;
}

static moekit_status take_key(struct cursor *cursor, json_object *keys) {
    struct string key;
    uint64_t type;
    MK_TRY(take_name(cursor, "key", &key));
    MK_TRY(take_value_type(cursor, key.text, &type));
    if (mk_json_member(keys, key.text))
        return mk_fail(cursor->error, MOEKIT_ERR_FORMAT, "%s: duplicate key '%s'",
                       cursor->file->path, key.text);
    if (type == ARRAY) {
        json_object *list = json_object_new_array();
        MK_TRY(mk_json_set(keys, key.text, list, cursor->error));
        return take_list(cursor, key.text, list);
    }
    if (type == STRING) {
        struct string string;
        MK_TRY(take_string(cursor, &string));
        return mk_json_set(keys, key.text, json_object_new_string(string.text), cursor->error);
    }
    uint64_t bits;
    MK_TRY(take_unsigned(cursor, value_bytes[type], &bits));
    return mk_json_set(keys, key.text, new_number(type, bits), cursor->error);
}

static void set_type(struct mk_tensor *tensor, uint64_t id) {
    const char *name = id < (uint64_t)MK_COUNT(other_types) ? other_types[id] : NULL;
    for (int64_t i = 0; i < MK_COUNT(tensor_formats); i++) {
        if (tensor_formats[i].id != id) continue;
        tensor->format = (int)tensor_formats[i].format;
        name = moekit_format_name(tensor_formats[i].format);
    }
    if (name) snprintf(tensor->type, sizeof tensor->type, "%s", name);
    else snprintf(tensor->type, sizeof tensor->type, "id %" PRIu32, (uint32_t)id);
}

static moekit_status set_bytes(struct mk_tensor *tensor, moekit_error *error) {
    if (tensor->format == MK_NO_FORMAT || tensor->elements == 0) return MOEKIT_OK;
    /* The size is computed in two steps, since a tensor that no layer uses may be wider than the
     * limit for a matrix. */
    moekit_format format = (moekit_format)tensor->format;
    int64_t columns = tensor->ndim ? tensor->shape[tensor->ndim - 1] : 1;
    int64_t rest = moekit_row_bytes(format, columns % LARGEST_BLOCK); /* with any row scale */
    if (rest < 0)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: tensor '%s' has rows of %" PRId64
                       " weights, which is not a whole number of %s blocks",
                       tensor->file->path, tensor->name, columns, tensor->type);
    int64_t step = moekit_row_bytes(format, LARGEST_BLOCK) - moekit_row_bytes(format, 0);
    int64_t row_bytes = columns / LARGEST_BLOCK * step + rest;
    tensor->bytes = tensor->elements / columns * row_bytes;
    return MOEKIT_OK;
}

static moekit_status take_tensor(struct cursor *cursor, struct mk_tensors *tensors) {
    struct string name;
    uint64_t ndim;
    MK_TRY(take_name(cursor, "tensor", &name));
    MK_TRY(take_unsigned(cursor, 4, &ndim));
    if (ndim > GGUF_MAX_NDIM)
        return mk_fail(cursor->error, MOEKIT_ERR_LIMIT,
                       "%s: tensor '%s' has %" PRIu64 " dimensions, past GGUF's limit of %d",
                       cursor->file->path, name.text, ndim, GGUF_MAX_NDIM);
    int64_t shape[GGUF_MAX_NDIM];
    for (int i = (int)ndim - 1; i >= 0; i--) MK_TRY(take(cursor, &shape[i], 8));
    struct mk_tensor tensor = {.name = name.text, .file = cursor->file, .format = MK_NO_FORMAT};
    uint64_t type;
    MK_TRY(take_unsigned(cursor, 4, &type));
    MK_TRY(take(cursor, &tensor.offset, 8));
    MK_TRY(mk_tensor_set_shape(&tensor, shape, (int)ndim, cursor->error));
    set_type(&tensor, type);
    MK_TRY(set_bytes(&tensor, cursor->error));
    return mk_tensors_add(tensors, &tensor, cursor->error);
}

static moekit_status take_version(struct cursor *cursor) {
    const char *path = cursor->file->path;
    char magic[4] = {0};
    MK_TRY(take(cursor, magic, mk_min(cursor->file->bytes, sizeof magic)));
    if (memcmp(magic, "GGUF", sizeof magic) != 0)
        return mk_fail_foreign(cursor->file, "a GGUF file", cursor->error);
    uint64_t version;
    MK_TRY(take_unsigned(cursor, 4, &version));
    if (version == 2 || version == 3) return MOEKIT_OK;
    if (version != 0 && (version & 0xFFFF) == 0)
        return mk_fail(cursor->error, MOEKIT_ERR_UNSUPPORTED,
                       "%s: a big-endian GGUF file; moekit reads little-endian ones", path);
    return mk_fail(cursor->error, MOEKIT_ERR_UNSUPPORTED,
                   "%s: GGUF version %" PRIu64 " is not supported; moekit reads versions 2 and 3",
                   path, version);
}

static moekit_status take_count(struct cursor *cursor, const char *what, uint64_t most,
                                uint64_t *count) {
    MK_TRY(take_unsigned(cursor, 8, count));
    if (*count <= most) return MOEKIT_OK;
    return mk_fail(cursor->error, MOEKIT_ERR_LIMIT,
                   "%s: a count of %" PRIu64 " %s is past the limit of %" PRIu64,
                   cursor->file->path, *count, what, most);
}

static moekit_status place_tensors(const struct cursor *cursor, const json_object *keys,
                                   struct mk_tensors *tensors, int64_t first) {
    const char *path = cursor->file->path;
    const json_object *stated = mk_json_member(keys, "general.alignment");
    int64_t alignment = stated ? json_object_get_int64(stated) : DEFAULT_ALIGNMENT;
    if (alignment < 1 || alignment > UINT32_MAX || (alignment & (alignment - 1)) != 0)
        return mk_fail(cursor->error, MOEKIT_ERR_FORMAT,
                       "%s: general.alignment is %" PRId64 ", not a 32-bit power of two", path,
                       alignment);
    for (int64_t i = first; i < tensors->count; i++)
        if (tensors->items[i].offset % alignment != 0)
            return mk_fail(cursor->error, MOEKIT_ERR_FORMAT,
                           "%s: the offset of tensor '%s' breaks the alignment of %" PRId64, path,
                           tensors->items[i].name, alignment);
    return mk_tensors_place(tensors, first, mk_round_up(cursor->position, alignment),
                            cursor->error);
}

moekit_status mk_gguf_read_header(const struct mk_file *file, json_object **keys,
                                  struct mk_tensors *tensors, moekit_error *error) {
    *keys = json_object_new_object();
    if (!*keys) return mk_fail_memory(error, "a checkpoint's keys");
    struct cursor cursor = {.file = file, .error = error};
    uint64_t tensor_count;
    uint64_t key_count;
    MK_TRY(take_version(&cursor));
    MK_TRY(take_count(&cursor, "tensors", MK_MAX_TENSORS, &tensor_count));
    MK_TRY(take_count(&cursor, "keys", MK_MAX_GGUF_KEYS, &key_count));
    for (uint64_t i = 0; i < key_count; i++) MK_TRY(take_key(&cursor, *keys));
    if (!tensors) return MOEKIT_OK;
    int64_t first = tensors->count;
    for (uint64_t i = 0; i < tensor_count; i++) MK_TRY(take_tensor(&cursor, tensors));
    return place_tensors(&cursor, *keys, tensors, first);
}
