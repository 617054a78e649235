#include "checkpoint/tensors.h"

#include "checkpoint/bounds.h"
#include <stdlib.h>

moekit_status mk_tensor_set_shape(struct mk_tensor *tensor, const int64_t *shape, int ndim,
                                  moekit_error *error) {
    tensor->ndim = ndim;
    tensor->elements = 1;
    for (int i = 0; i < ndim; i++) {
        if (i < MK_KEPT_NDIM) tensor->shape[i] = shape[i];
        /* The margin lets callers multiply the count by the bits of any element without
         * overflow. */
        if (shape[i] < 0 || __builtin_mul_overflow(tensor->elements, shape[i], &tensor->elements) ||
            tensor->elements > INT64_MAX / 64)
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "%s: the shape of tensor '%s' is negative or overflows",
                           tensor->file->path, tensor->name);
    }
    return MOEKIT_OK;
}

/* Returns the bucket that holds `name`, or the empty one where it belongs. */
static int32_t *find_bucket(const struct mk_tensors *table, const char *name) {
    /* The hash is seeded with a randomised address, so that no file can be built to make names
     * collide. */
    uint64_t hash = (uintptr_t)table->buckets;
    for (const char *at = name; *at; at++) {
        hash = (hash ^ (uint8_t)*at) * 0x9E3779B97F4A7C15U;
        hash ^= hash >> 32;
    }
    for (;; hash++) {
        int32_t *bucket = &table->buckets[hash & (2 * table->capacity - 1)];
        if (!*bucket || strcmp(table->items[*bucket - 1].name, name) == 0) return bucket;
    }
}

static moekit_status grow(struct mk_tensors *table, moekit_error *error) {
    int64_t capacity = table->capacity ? 2 * table->capacity : 256;
    struct mk_tensor *items = realloc(table->items, capacity * sizeof *items);
    if (!items) return mk_fail_memory(error, "the tensor table");
    table->items = items;
    int32_t *buckets = calloc(2 * capacity, sizeof *buckets);
    if (!buckets) return mk_fail_memory(error, "the tensor table");
    free(table->buckets);
    table->buckets = buckets;
    table->capacity = capacity;
    for (int32_t i = 0; i < table->count; i++) *find_bucket(table, items[i].name) = i + 1;
    return MOEKIT_OK;
}

moekit_status mk_tensors_add(struct mk_tensors *table, const struct mk_tensor *tensor,
                             moekit_error *error) {
    const char *path = tensor->file->path;
    if (table->count == MK_MAX_TENSORS)
        return mk_fail(error, MOEKIT_ERR_LIMIT, "%s: more tensors than the limit of %d", path,
                       MK_MAX_TENSORS);
    if (strlen(tensor->name) > MK_MAX_NAME_BYTES)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%s: the tensor name '%.60s...' is longer than the limit of %d bytes", path,
                       tensor->name, MK_MAX_NAME_BYTES);
    if (table->count == table->capacity) MK_TRY(grow(table, error));
    int32_t *bucket = find_bucket(table, tensor->name);
    if (*bucket)
        return mk_fail(error, MOEKIT_ERR_FORMAT, "%s: duplicate tensor '%s', already seen in %s",
                       path, tensor->name, table->items[*bucket - 1].file->path);
    struct mk_tensor *item = &table->items[table->count];
    *item = *tensor;
    item->name = strdup(tensor->name);
    if (!item->name) return mk_fail_memory(error, "a tensor name");
    *bucket = (int32_t)++table->count;
    return MOEKIT_OK;
}

struct extent {
    int64_t offset;
    const struct mk_tensor *tensor;
};

static int by_offset(const void *left, const void *right) {
    const struct extent *a = left;
    const struct extent *b = right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static moekit_status check_apart(const struct mk_tensor *tensors, int64_t count,
                                 moekit_error *error) {
    struct extent *extents = malloc((count + 1) * sizeof *extents);
    if (!extents) return mk_fail_memory(error, "the tensor table");
    int64_t filled = 0;
    for (int64_t i = 0; i < count; i++)
        if (tensors[i].bytes) extents[filled++] = (struct extent){tensors[i].offset, &tensors[i]};
    qsort(extents, filled, sizeof *extents, by_offset);
    moekit_status status = MOEKIT_OK;
    for (int64_t i = 1; i < filled && status == MOEKIT_OK; i++) {
        const struct mk_tensor *before = extents[i - 1].tensor;
        if (before->offset + before->bytes > extents[i].offset)
            status = mk_fail(
                error, MOEKIT_ERR_FORMAT, "%s: tensors '%s' and '%s' overlap at offset %" PRId64,
                before->file->path, before->name, extents[i].tensor->name, extents[i].offset);
    }
    free(extents);
    return status;
}

moekit_status mk_tensors_place(struct mk_tensors *table, int64_t first, int64_t data_start,
                               moekit_error *error) {
    if (first == table->count) return MOEKIT_OK;
    for (int64_t i = first; i < table->count; i++) {
        struct mk_tensor *tensor = &table->items[i];
        int64_t room = tensor->file->bytes - data_start;
        /* Subtract, because offset + bytes can wrap. */
        if (tensor->offset < 0 || tensor->offset > room || tensor->bytes > room - tensor->offset)
            return mk_fail(error, MOEKIT_ERR_FORMAT,
                           "%s: the file is truncated (an unfinished download?): tensor '%s' needs "
                           "%" PRId64 " bytes at data offset %" PRIu64
                           ", past the end of a file of %" PRId64 " bytes",
                           tensor->file->path, tensor->name, tensor->bytes,
                           (uint64_t)tensor->offset, tensor->file->bytes);
        tensor->offset += data_start;
    }
    return check_apart(table->items + first, table->count - first, error);
}

const struct mk_tensor *mk_tensors_find(const struct mk_tensors *table, const char *name) {
    int32_t bucket = table->count ? *find_bucket(table, name) : 0;
    return bucket ? &table->items[bucket - 1] : NULL;
}

void mk_tensors_free(struct mk_tensors *table) {
    for (int64_t i = 0; i < table->count; i++) free((void *)table->items[i].name);
    free(table->items);
    free(table->buckets);
    *table = (struct mk_tensors){0};
}
