#include "outputs.h"

#include "signals.h"
#include <moekit/cache.h>

static struct mk_atomic_file atomic_files[MAX_OUTPUTS]; /* static, for the signal handler */

void name_outputs(struct output outputs[MAX_OUTPUTS], const struct arguments *arguments) {
    outputs[OUTPUT_Y].path = arguments->flags[FLAG_OUTPUT];
    outputs[OUTPUT_IDS].path = arguments->flags[FLAG_EXPERTS_OUT];
    outputs[OUTPUT_WEIGHTS].path = arguments->flags[FLAG_WEIGHTS_OUT];
}

moekit_status allocate_routing(struct output outputs[MAX_OUTPUTS], int64_t tokens, int64_t top_k,
                               moekit_error *error) {
    for (int i = OUTPUT_IDS; i <= OUTPUT_WEIGHTS; i++) {
        outputs[i].array = (struct mk_npy){.kind = i == OUTPUT_IDS ? MK_NPY_INT32 : MK_NPY_FLOAT32,
                                           .ndim = 2,
                                           .shape = {tokens, top_k}};
        MK_TRY(allocate_array(&outputs[i].array, error));
    }
    return MOEKIT_OK;
}

moekit_status check_outputs(const struct output outputs[MAX_OUTPUTS], moekit_error *error) {
    for (int i = 0; i < MAX_OUTPUTS; i++)
        if (outputs[i].path)
            MK_TRY(mk_atomic_file_locate(&atomic_files[i], outputs[i].path, error));
    return MOEKIT_OK;
}

static bool write_array(FILE *stream, const void *context) {
    const struct mk_npy *array = context;
    char header[MK_NPY_HEADER_BYTES];
    size_t length = mk_npy_header(array, header);
    return fwrite(header, 1, length, stream) == length &&
           fwrite(array->data, sizeof(float), array->count, stream) == (size_t)array->count;
}

static moekit_status write_all(const struct output *outputs, moekit_cache *cache,
                               moekit_error *error) {
    MK_TRY(check_outputs(outputs, error));
    for (int i = 0; i < MAX_OUTPUTS; i++)
        if (outputs[i].path)
            MK_TRY(mk_atomic_file_write(&atomic_files[i], write_array, &outputs[i].array, error));
    if (cache) MK_TRY(moekit_cache_save(cache, error));
    for (int i = 0; i < MAX_OUTPUTS; i++) MK_TRY(mk_atomic_file_commit(&atomic_files[i], error));
    return MOEKIT_OK;
}

moekit_status write_outputs(const struct output outputs[MAX_OUTPUTS], moekit_cache *cache,
                            moekit_error *error) {
    discard_on_signals(atomic_files, MAX_OUTPUTS);
    moekit_status status = write_all(outputs, cache, error);
    for (int i = 0; i < MAX_OUTPUTS; i++) mk_atomic_file_discard(&atomic_files[i]);
    return status;
}
