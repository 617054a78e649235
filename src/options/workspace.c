#include "options/workspace.h"

#include "base/numbers.h"
#include <stdlib.h>

enum { CHUNK_TOKENS = 2048, CHUNK_BYTES = 128 << 20 };

int64_t mk_chunk_tokens(int64_t tokens, int64_t bytes_per_token) {
    int64_t most = mk_max(1, mk_min(CHUNK_TOKENS, CHUNK_BYTES / bytes_per_token));
    return mk_max(1, mk_min(tokens, most));
}

moekit_status moekit_workspace_create(moekit_workspace **workspace, moekit_error *error) {
    MK_REQUIRE(workspace, error);
    *workspace = calloc(1, sizeof **workspace);
    return *workspace ? MOEKIT_OK : mk_fail_memory(error, "a workspace");
}

moekit_status moekit_workspace_set_threads(moekit_workspace *workspace, int64_t threads,
                                           moekit_error *error) {
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_range("the number of threads", threads, 0, MOEKIT_MAX_THREADS, error));
    workspace->threads = (int)threads;
    return MOEKIT_OK;
}

int64_t moekit_workspace_bytes(const moekit_workspace *workspace) {
    int64_t bytes = 0;
    for (int i = 0; workspace && i < MK_SCRATCH_COUNT; i++) bytes += workspace->scratch[i].bytes;
    return bytes;
}

void moekit_workspace_free(moekit_workspace *workspace) {
    for (int i = 0; workspace && i < MK_SCRATCH_COUNT; i++) mk_pages_free(&workspace->scratch[i]);
    if (workspace) mk_release(workspace->on_device);
    free(workspace);
}
