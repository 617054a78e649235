#include "origin.h"

#include "mappings.h"
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct entry {
    char name[GGML_MAX_NAME];
    int64_t offset;
};

struct gguf_file {
    struct gguf_file *next;
    char path[PATH_MAX];
    struct stat identity;
    uint8_t *data;
    int64_t bytes, count;
    struct entry entries[];
};

static bool has_magic(int descriptor) {
    _Alignas(4096) char start[4096]; /* the host may have asked for direct I/O */
    return pread(descriptor, start, sizeof start, 0) >= 4 && memcmp(start, GGUF_MAGIC, 4) == 0;
}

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

static struct gguf_file *map_file(int descriptor) {
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode) || !has_magic(descriptor))
        return NULL;
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    struct gguf_file *file = read_entries(link);
    if (!file) return NULL;
    file->identity = status;
    file->bytes = status.st_size;
    file->data = readlink(link, file->path, sizeof file->path - 1) < 0
                     ? MAP_FAILED
                     : mmap(NULL, file->bytes, PROT_READ, MAP_SHARED, descriptor, 0);
    if (file->data != MAP_FAILED) return file;
    free(file);
    return NULL;
}

struct gguf_file *gguf_files_open(void) {
    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors) return NULL;
    struct gguf_file *files = NULL;
    for (struct dirent *item; (item = readdir(descriptors));) {
        struct gguf_file *file =
            item->d_name[0] == '.' ? NULL : map_file((int)strtol(item->d_name, NULL, 10));
        if (!file) continue;
        file->next = files;
        files = file;
    }
    closedir(descriptors);
    return files;
}

int64_t gguf_files_bytes(const struct gguf_file *files) {
    int64_t bytes = 0;
    for (; files; files = files->next) bytes += files->bytes;
    return bytes;
}

bool gguf_files_mapped_by_host(const struct gguf_file *files) {
    while (files && !mappings_has_other(files->data)) files = files->next;
    return files != NULL;
}

void gguf_files_read_ahead(const struct gguf_file *files) {
    for (; files; files = files->next) mappings_advise(files->data, MADV_NORMAL);
}

void gguf_files_close(struct gguf_file *files) {
    for (struct gguf_file *next; files; files = next) {
        next = files->next;
        munmap(files->data, files->bytes);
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
            if (offset < 0 || bytes > file->bytes - offset) continue;
            struct origin origin = {file->path, offset, bytes, file->data + offset, file, false};
            bool same = mappings_alias(data, origin.data) || memcmp(data, origin.data, bytes) == 0;
            origin_release(&origin);
            if (same) return origin;
        }
    return (struct origin){0};
}

moekit_status origin_check(const struct origin *origin, moekit_error *error) {
    const struct stat *then = &origin->file->identity;
    struct stat now;
    if (stat(origin->path, &now) == 0 && now.st_dev == then->st_dev && now.st_ino == then->st_ino)
        return MOEKIT_OK;
    snprintf(error->message, sizeof error->message,
             "%.900s has been moved or replaced since it was loaded", origin->path);
    return error->status = MOEKIT_ERR_IO;
}

void origin_release(const struct origin *origin) {
    if (origin->data && !origin->stays) mappings_drop(origin->data, origin->bytes);
}
