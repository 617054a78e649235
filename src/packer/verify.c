#include "packer/verify.h"

#include "family/model.h"
#include "layer/packed_experts.h"
#include "os/system.h"
#include "store/identity.h"
#include "store/prepacked.h"
#include <stdlib.h>

struct check {
    struct mk_description description;
    struct mk_packed_layer *packed;
    struct mk_file_window window;
    struct mk_pages run;
};

static moekit_status read_all(struct check *check, bool *compared, moekit_error *error) {
    struct mk_description *description = &check->description;
    mk_description_set_indexed(description,
                               check->packed->header.codebooks == MOEKIT_CODEBOOKS_INDICES);
    MK_TRY(mk_bind_packed_experts(description, check->packed, error));
    for (int64_t expert = 0; expert <= description->routing.experts; expert++)
        for (int p = 0; p < MK_PROJECTIONS; p++) {
            const struct mk_source *source = &description->experts[expert].projections[p];
            if (!source->prepacked) continue;
            const struct mk_record *record = &source->prepacked->record;
            *compared |= mk_source_stamp(source) != record->stamp;
            struct mk_packed packed;
            MK_TRY(mk_pages_resize(&check->run, record->bytes, error));
            MK_TRY(
                mk_prepacked_load(source, check->run.data, false, &check->window, &packed, error));
        }
    return MOEKIT_OK;
}

moekit_status mk_verify_packed_layer(const moekit_model *model, const char *path, int64_t index,
                                     bool *compared, moekit_error *error) {
    struct check check = {0};
    moekit_status status = mk_model_describe(model, index, &check.description, error);
    if (status == MOEKIT_OK) status = mk_packed_layer_open(path, index, &check.packed, error);
    if (status == MOEKIT_OK) status = read_all(&check, compared, error);
    mk_pages_free(&check.run);
    mk_file_window_free(&check.window);
    mk_packed_layer_free(check.packed);
    free(check.description.experts);
    return status;
}
