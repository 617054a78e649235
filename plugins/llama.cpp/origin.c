#include "origin.h"

#include "mappings.h"
#include "os/file.h"
#include "system.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct entry {
    char name[GGML_MAX_NAME];
    int64_t offset;
};

struct gguf_file {
    struct gguf_file *next;
    char path[MK_PATH_MAX];
    struct mk_file_id id;
    struct mk_mapping mapping;
    int64_t count;
    struct entry entries[];
};

static struct gguf_file *read_entries(const char *path) {
    struct gguf_context *header =
        gguf_init_from_file(path, (struct gguf_init_params){.no_alloc = true});
    if (!header) return NULL;
    int64_t count = gguf_get_n_tensors(header);
    struct gguf_file *file = calloc(1, sizeof *file + count * sizeof *file->entries);
    for (; file && file->count < count; file->count++) {
        struct entry *entry = &file->entries[file->count];
        snprintf(entry->name, sizeof entry->name, "%s", gguf_get_tensor_name(header, file->count));
        entry->offset =
            (int64_t)(gguf_get_data_offset(header) + gguf_get_tensor_offset(header, file->count));
    }
    gguf_free(header);
    return file;
}

static bool is_listed(const struct gguf_file *files, struct mk_file_id id) {
    while (files && !mk_same_id(files->id, id)) files = files->next;
    return files != NULL;
}

/* A host may have one file open twice, for buffered and for direct reads. */
static void add_file(const char *way, const char *path, void *context) {
    struct gguf_file **files = context;
    struct mk_file opened;
    if (mk_file_open(&opened, way, NULL) != MOEKIT_OK) return;
    struct gguf_file *file = is_listed(*files, opened.id) ? NULL : read_entries(way);
    if (file && mk_file_map(&opened, 0, opened.bytes, &file->mapping, NULL) == MOEKIT_OK) {
        snprintf(file->path, sizeof file->path, "%s", path);
        file->id = opened.id;
        file->next = *files;
        *files = file;
    } else {
        free(file);
    }
    mk_file_close(&opened);
}

struct gguf_file *gguf_files_open(void) {
    struct gguf_file *files = NULL;
    system_visit_open_files(GGUF_MAGIC, add_file, &files);
    return files;
}

int64_t gguf_files_bytes(const struct gguf_file *files) {
    int64_t bytes = 0;
    for (; files; files = files->next) bytes += files->mapping.bytes;
    return bytes;
}

bool gguf_files_mapped_by_host(const struct gguf_file *files) {
    while (files && !mappings_has_other(files->mapping.data)) files = files->next;
    return files != NULL;
}

void gguf_files_read_ahead(const struct gguf_file *files) {
    for (; files; files = files->next) mappings_expect_runs(files->mapping.data);
}

void gguf_files_close(struct gguf_file *files) {
    for (struct gguf_file *next; files; files = next) {
        next = files->next;
        mk_mapping_free(&files->mapping);
        free(files);
    }
}

struct origin origin_find(const struct gguf_file *files, const struct ggml_tensor *tensor,
                          const void *data) {
    int64_t bytes = (int64_t)ggml_nbytes(tensor);
    for (const struct gguf_file *file = files; file; file = file->next)
        for (int64_t i = 0; i < file->count; i++) {
            int64_t offset = file->entries[i].offset;
            if (strcmp(file->entries[i].name, tensor->name) != 0) continue;
            if (offset < 0 || bytes > file->mapping.bytes - offset) continue;
            struct origin origin = {file->path, offset, bytes, file->mapping.data + offset,
                                    file,       false};
            bool same = mappings_alias(data, origin.data) || memcmp(data, origin.data, bytes) == 0;
            origin_release(&origin);
            if (same) return origin;
        }
    return (struct origin){0};
}

moekit_status origin_check(const struct origin *origin, moekit_error *error) {
    struct mk_file_info now;
    if (mk_path_info(origin->path, &now) && mk_same_id(now.id, origin->file->id)) return MOEKIT_OK;
    snprintf(error->message, sizeof error->message,
             "%.900s has been moved or replaced since it was loaded", origin->path);
    return error->status = MOEKIT_ERR_IO;
}

void origin_release(const struct origin *origin) {
    if (origin->data && !origin->stays) mappings_drop(origin->data, origin->bytes);
}
