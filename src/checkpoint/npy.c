#include "checkpoint/npy.h"

#include "base/numbers.h"
#include "checkpoint/foreign.h"
#include <stdio.h>
#include <stdlib.h>

static const char MAGIC[] = "\x93NUMPY";
enum { MAGIC_BYTES = sizeof MAGIC - 1, MAX_TEXT_BYTES = 65535, HEADER_ALIGNMENT = 64 };
enum { CHUNK_BYTES = 16384 };

/* How the file stores the array. */
struct storage {
    char descr[32];
    char kind; /* 'f', 'i' or 'u' */
    int item_bytes;
    bool big_endian, column_major;
    int64_t data_start;
};

static const char *skip_spaces(const char *at) { return at + strspn(at, " \t\r\n"); }

/* Finds a key's value in the header, which is a Python dict literal. Returns "" if there is
 * none. */
static const char *find_value(const char *text, const char *key) {
    const char *at = strstr(text, key);
    if (!at) return "";
    at += strlen(key);
    if (*at != '\'' && *at != '"') return "";
    at = skip_spaces(at + 1);
    return *at == ':' ? skip_spaces(at + 1) : "";
}

static moekit_status fail_header(const char *path, const char *key, moekit_error *error) {
    return mk_fail(error, MOEKIT_ERR_FORMAT, "%s: the .npy header has no valid '%s'", path, key);
}

static moekit_status parse_shape(const char *path, const char *at, struct mk_npy *array,
                                 moekit_error *error) {
    if (*at != '(') return fail_header(path, "shape", error);
    int64_t extent = 1; /* without the empty axes, so that no partial product can overflow */
    array->count = 1;
    for (at = skip_spaces(at + 1); *at != ')'; at = skip_spaces(at + (*at == ','))) {
        if (*at < '0' || *at > '9') return fail_header(path, "shape", error);
        if (array->ndim == MK_NPY_MAX_NDIM)
            return mk_fail(error, MOEKIT_ERR_LIMIT, "%s: more dimensions than the limit of %d",
                           path, MK_NPY_MAX_NDIM);
        char *end;
        int64_t size = strtoll(at, &end, 10);
        if (__builtin_mul_overflow(extent, mk_max(size, 1), &extent) || extent > INT64_MAX / 16)
            return mk_fail(error, MOEKIT_ERR_FORMAT, "%s: the array's shape overflows", path);
        array->shape[array->ndim++] = size;
        array->count *= size;
        at = skip_spaces(end + (*end == 'L')); /* Python 2's long integers */
        if (*at != ',' && *at != ')') return fail_header(path, "shape", error);
    }
    return MOEKIT_OK;
}

static moekit_status parse_type(const char *path, const char *at, enum mk_npy_kind kind,
                                struct storage *storage, moekit_error *error) {
    if (!*at) return fail_header(path, "descr", error);
    if (sscanf(at, "%*1['\"]%31[^'\"]", storage->descr) != 1)
        snprintf(storage->descr, sizeof storage->descr, "structured");
    const char *type = storage->descr + strspn(storage->descr, "<>|=");
    bool floats = kind == MK_NPY_FLOAT32;
    if (strlen(type) != 2 || !strchr(floats ? "f" : "iu", type[0]) ||
        !strchr(floats ? "248" : "1248", type[1]))
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s: the dtype is '%s'%s, but must be %s",
                       path, storage->descr, type[0] == 'O' ? " (pickled objects)" : "",
                       floats ? "float16, float32 or float64" : "an integer type");
    storage->kind = type[0];
    storage->item_bytes = type[1] - '0';
    storage->big_endian = storage->descr[0] == '>';
    return MOEKIT_OK;
}

static moekit_status parse_header(const char *path, const char *text, struct mk_npy *array,
                                  struct storage *storage, moekit_error *error) {
    MK_TRY(parse_type(path, find_value(text, "descr"), array->kind, storage, error));
    const char *order = find_value(text, "fortran_order");
    storage->column_major = strncmp(order, "True", 4) == 0;
    if (!storage->column_major && strncmp(order, "False", 5) != 0)
        return fail_header(path, "fortran_order", error);
    return parse_shape(path, find_value(text, "shape"), array, error);
}

static moekit_status read_header(const struct mk_file *file, struct mk_npy *array,
                                 struct storage *storage, moekit_error *error) {
    uint8_t start[MAGIC_BYTES + 6] = {0};
    MK_TRY(mk_file_read(file, 0, mk_min(file->bytes, sizeof start), start, error));
    if (file->bytes < (int64_t)sizeof start || memcmp(start, MAGIC, MAGIC_BYTES) != 0)
        return mk_fail_foreign(file, "a NumPy .npy file", error);
    int version = start[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s: .npy version %d is not supported",
                       file->path, version);
    const uint8_t *length_field = start + MAGIC_BYTES + 2;
    int64_t length = version == 1 ? mk_load_u16(length_field) : mk_load_u32(length_field);
    if (length > MAX_TEXT_BYTES)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%s: a header of %" PRId64 " bytes is past the limit of %d", file->path,
                       length, MAX_TEXT_BYTES);
    int64_t text_start = MAGIC_BYTES + (version == 1 ? 4 : 6);
    storage->data_start = text_start + length;
    char *text = calloc(length + 1, 1);
    if (!text) return mk_fail_memory(error, "a .npy header");
    moekit_status status = mk_file_read(file, text_start, length, text, error);
    if (status == MOEKIT_OK) status = parse_header(file->path, text, array, storage, error);
    free(text);
    return status;
}

static uint64_t load_item(const struct storage *storage, const uint8_t *item) {
    uint64_t bits = 0;
    memcpy(&bits, item, storage->item_bytes);
    return storage->big_endian ? __builtin_bswap64(bits) >> (64 - 8 * storage->item_bytes) : bits;
}

static float to_float(const struct storage *storage, uint64_t bits) {
    if (storage->item_bytes == 2) return mk_from_f16((uint16_t)bits);
    if (storage->item_bytes == 4) return mk_from_bits((uint32_t)bits);
    double wide;
    memcpy(&wide, &bits, sizeof wide);
    return (float)wide;
}

/* Returns false if the value does not fit. */
static bool to_int32(const struct storage *storage, uint64_t bits, int32_t *out) {
    int unused = 64 - 8 * storage->item_bytes;
    int64_t value = (int64_t)(bits << unused) >> unused;
    if (storage->kind == 'u') value = bits <= INT32_MAX ? (int64_t)bits : INT64_MAX;
    *out = (int32_t)value;
    return *out == value;
}

/* Returns where the file's element number `stored` belongs in a row-major array. */
static int64_t position_of(const struct mk_npy *array, const struct storage *storage,
                           int64_t stored) {
    if (!storage->column_major) return stored;
    int64_t position = 0;
    for (int axis = 0; axis < array->ndim; axis++) {
        position = position * array->shape[axis] + stored % array->shape[axis];
        stored /= array->shape[axis];
    }
    return position;
}

static moekit_status convert(const struct mk_file *file, const struct storage *storage,
                             struct mk_npy *array, moekit_error *error) {
    uint8_t chunk[CHUNK_BYTES];
    int64_t item_bytes = storage->item_bytes;
    for (int64_t first = 0; first < array->count; first += CHUNK_BYTES / item_bytes) {
        int64_t count = mk_min(array->count - first, CHUNK_BYTES / item_bytes);
        MK_TRY(mk_file_read(file, storage->data_start + first * item_bytes, count * item_bytes,
                            chunk, error));
        for (int64_t i = 0; i < count; i++) {
            uint64_t bits = load_item(storage, chunk + i * item_bytes);
            int64_t at = position_of(array, storage, first + i);
            if (array->kind == MK_NPY_FLOAT32) ((float *)array->data)[at] = to_float(storage, bits);
            else if (!to_int32(storage, bits, (int32_t *)array->data + at))
                return mk_fail(error, MOEKIT_ERR_FORMAT,
                               "%s: element %" PRId64 " is outside the range of int32", file->path,
                               at);
        }
    }
    return MOEKIT_OK;
}

static moekit_status read_array(const struct mk_file *file, struct mk_npy *array,
                                moekit_error *error) {
    struct storage storage = {0};
    MK_TRY(read_header(file, array, &storage, error));
    int64_t bytes = array->count * storage.item_bytes;
    if (bytes > file->bytes - storage.data_start)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: the file is truncated: its shape needs %" PRId64
                       " bytes of data, but it has %" PRId64,
                       file->path, bytes, file->bytes - storage.data_start);
    if (bytes < file->bytes - storage.data_start)
        return mk_fail(error, MOEKIT_ERR_FORMAT,
                       "%s: %" PRId64 " bytes follow the array (several arrays in one file?)",
                       file->path, file->bytes - storage.data_start - bytes);
    array->data = malloc(mk_max(array->count, 1) * sizeof(float));
    if (!array->data) return mk_fail_memory(error, file->path);
    bool as_stored = storage.item_bytes == 4 && storage.kind != 'u' && !storage.big_endian &&
                     !storage.column_major;
    if (as_stored) return mk_file_read(file, storage.data_start, bytes, array->data, error);
    return convert(file, &storage, array, error);
}

moekit_status mk_npy_read(const char *path, enum mk_npy_kind kind, struct mk_npy *array,
                          moekit_error *error) {
    struct mk_file file;
    *array = (struct mk_npy){.kind = kind};
    MK_TRY(mk_file_open(&file, path, error));
    moekit_status status = read_array(&file, array, error);
    mk_file_close(&file);
    if (status != MOEKIT_OK) {
        free(array->data);
        *array = (struct mk_npy){.kind = kind};
    }
    return status;
}

size_t mk_npy_header(const struct mk_npy *array, char header[MK_NPY_HEADER_BYTES]) {
    enum { TEXT_START = MAGIC_BYTES + 4 };
    int64_t end = TEXT_START;
    end += snprintf(header + end, MK_NPY_HEADER_BYTES - end,
                    "{'descr': '<%c4', 'fortran_order': False, 'shape': (",
                    array->kind == MK_NPY_FLOAT32 ? 'f' : 'i');
    for (int axis = 0; axis < array->ndim; axis++)
        end += snprintf(header + end, MK_NPY_HEADER_BYTES - end, "%s%" PRId64, axis ? ", " : "",
                        array->shape[axis]);
    end += snprintf(header + end, MK_NPY_HEADER_BYTES - end, "%s), }", array->ndim == 1 ? "," : "");
    int64_t total = mk_round_up(end + 1, HEADER_ALIGNMENT);
    memset(header + end, ' ', total - end);
    header[total - 1] = '\n';
    const uint8_t version_and_length[] = {1, 0, (uint8_t)(total - TEXT_START),
                                          (uint8_t)((total - TEXT_START) >> 8)};
    memcpy(header, MAGIC, MAGIC_BYTES);
    memcpy(header + MAGIC_BYTES, version_and_length, sizeof version_and_length);
    return total;
}
