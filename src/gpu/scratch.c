#include "gpu/scratch.h"

#include <stdlib.h>

enum { CHUNK_TOKENS = 4096, CHUNK_BYTES = 1 << 30 };

struct scratch {
    moekit_device *device;
    struct mk_buffer buffer;
    bool captured;
    struct scratch *older; /* which were captured */
};

static void release(void *object) {
    for (struct scratch *scratch = object, *older = NULL; scratch; scratch = older) {
        older = scratch->older;
        mk_buffer_free(scratch->device, &scratch->buffer);
        moekit_device_close(scratch->device);
        free(scratch);
    }
}

static int64_t measure(mk_cut_for *cut, void *object, int64_t tokens) {
    struct mk_cutter cutter = {.used = MK_SCRATCH_ZEROS};
    cut(object, tokens, &cutter);
    return cutter.used;
}

int64_t mk_device_chunk(mk_cut_for *cut, void *object, int64_t tokens) {
    tokens = mk_min(tokens, CHUNK_TOKENS);
    while (tokens > 1 && measure(cut, object, tokens) > CHUNK_BYTES) tokens = (tokens + 1) / 2;
    return tokens;
}

static moekit_status grow(moekit_workspace *workspace, struct mk_stream on, int64_t bytes,
                          moekit_error *error) {
    struct scratch *made = calloc(1, sizeof *made);
    if (!made) return mk_fail_memory(error, "a workspace");
    made->device = mk_device_retain(on.device);
    struct scratch *last = made->older = workspace->on_device.object;
    if (last && !last->captured) {
        made->older = last->older;
        last->older = NULL;
        release(last);
    }
    workspace->on_device = (struct mk_owner){made, release};
    MK_TRY(mk_buffer_create(on.device, &made->buffer, bytes, "scratch space", error));
    static const uint8_t zeros[MK_SCRATCH_ZEROS];
    moekit_status status =
        moekit_device_upload(on.device, on.stream, made->buffer.array, zeros, sizeof zeros, error);
    if (status != MOEKIT_OK) mk_buffer_free(on.device, &made->buffer);
    return status;
}

moekit_status mk_device_carve(moekit_workspace *workspace, struct mk_stream on, bool capturing,
                              mk_cut_for *cut, void *object, int64_t tokens, moekit_error *error) {
    struct scratch *scratch = workspace->on_device.object;
    int64_t bytes = measure(cut, object, tokens);
    if (!scratch || scratch->device != on.device || scratch->buffer.bytes < bytes) {
        if (capturing)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                           "the workspace must grow, which a graph cannot capture: make the same "
                           "call once before");
        MK_TRY(grow(workspace, on, bytes, error));
        scratch = workspace->on_device.object;
    }
    scratch->captured |= capturing;
    cut(object, tokens, &(struct mk_cutter){scratch->buffer.array, MK_SCRATCH_ZEROS});
    return MOEKIT_OK;
}
