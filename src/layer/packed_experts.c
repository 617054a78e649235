#include "layer/packed_experts.h"

#include "options/packed_search.h"
#include "store/prepacked.h"

moekit_status mk_open_packed_experts(moekit_options *options, int64_t index,
                                     struct mk_packed_layer **packed, moekit_error *error) {
    if (!options->packed || !options->packed[0]) return MOEKIT_OK;
    MK_TRY(mk_packed_layer_open(options->packed, index, packed, error));
    const struct mk_packed_header *header = &(*packed)->header;
    return mk_follow_packed(options, options->packed, header->quantize, header->codebooks, error);
}

moekit_status mk_bind_packed_experts(struct mk_description *description,
                                     struct mk_packed_layer *packed, moekit_error *error) {
    int64_t shared = description->routing.experts;
    for (int64_t expert = 0; expert <= shared; expert++)
        for (int p = 0; p < MK_PROJECTIONS; p++) {
            struct mk_source *source = &description->experts[expert].projections[p];
            if (mk_source_exists(source))
                MK_TRY(mk_prepacked_bind(source, packed, expert < shared ? expert : -1, p, error));
        }
    struct mk_file_window window = {0};
    moekit_status status =
        mk_prepacked_check_source(&description->experts[0].projections[MOEKIT_UP], &window, error);
    mk_file_window_free(&window);
    return status;
}
