#include "layer/mappings.h"

#include "base/sized.h"
#include <stdlib.h>

enum { MOST_MAPPINGS = 4096 };

struct mapped_files {
    int64_t count;
    struct {
        moekit_mapping mapping;
        struct mk_file file;
    } items[];
};

static void close_files(void *object) {
    struct mapped_files *files = object;
    for (int64_t i = 0; i < files->count; i++) mk_file_close(&files->items[i].file);
    free(files);
}

/* A file is opened when a matrix first turns out to lie in it. */
static moekit_status follow(struct mapped_files *files, moekit_strided_view *view,
                            struct mk_place *place, moekit_error *error) {
    for (int64_t i = 0; view->data && i < files->count; i++) {
        const moekit_mapping *mapping = &files->items[i].mapping;
        uintptr_t distance = (uintptr_t)view->data - (uintptr_t)mapping->address;
        if (distance >= (uintptr_t)mapping->bytes) continue;
        struct mk_file *file = &files->items[i].file;
        if (!file->path) MK_TRY(mk_file_open(file, mapping->path, error));
        *place = (struct mk_place){file, mapping->offset + (int64_t)distance};
        view->data = NULL;
    }
    return MOEKIT_OK;
}

static moekit_status follow_parts(struct mapped_files *files, struct mk_source *source,
                                  moekit_error *error) {
    for (int part = 0; part < MK_PART_COUNT; part++)
        MK_TRY(follow(files, mk_matrix_part(&source->matrix, part), &source->places[part], error));
    return MOEKIT_OK;
}

moekit_status mk_follow_mappings(struct mk_description *description, const moekit_mapping *mappings,
                                 int64_t count, struct mk_owner *owner, moekit_error *error) {
    MK_REQUIRE(mappings, error);
    MK_TRY(mk_check_range("mapping_count", count, 1, MOST_MAPPINGS, error));
    struct mapped_files *files = calloc(1, sizeof *files + count * sizeof *files->items);
    if (!files) return mk_fail_memory(error, "the list of mappings");
    files->count = count;
    *owner = (struct mk_owner){files, close_files};
    for (int64_t i = 0; i < count; i++) {
        moekit_mapping *mapping = &files->items[i].mapping;
        MK_TRY(mk_sized_read(mapping, sizeof *mapping,
                             (const uint8_t *)mappings + i * mappings->size, "a mapping", error));
        MK_REQUIRE(mapping->path, error);
        MK_TRY(mk_check_range("a mapping's offset", mapping->offset, 0, INT64_MAX / 4, error));
        MK_TRY(mk_check_range("a mapping's size", mapping->bytes, 0, INT64_MAX / 4, error));
    }
    for (int64_t expert = 0; expert <= description->routing.experts; expert++)
        for (int p = 0; p < MK_PROJECTIONS; p++)
            MK_TRY(follow_parts(files, &description->experts[expert].projections[p], error));
    MK_TRY(follow_parts(files, &description->latent_in, error));
    return follow_parts(files, &description->latent_out, error);
}
