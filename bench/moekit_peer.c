/* Another build of moekit as an engine, to time two releases in one run. The benchmark has its own
 * copy of the library linked in, while this module calls whichever libmoekit.so.0 the loader finds:
 *
 *     LD_LIBRARY_PATH=OTHER_BUILD make bench ENGINES=build/bench/libmoekit_peer.so */
#include "peer.h"
#include <dlfcn.h>
#include <moekit/model.h>
#include <stdio.h>
#include <stdlib.h>

struct peer {
    moekit_layer *layers[PEER_MOST_LAYERS];
    moekit_workspace *workspace;
    int64_t hidden, tokens;
    float *x, *y;
};

/* The path shows which build was loaded. */
static void describe(char *text, size_t size) {
    Dl_info library = {.dli_fname = "an unknown file"};
    dladdr(moekit_version(), &library);
    snprintf(text, size, "%s from %s", moekit_version(), library.dli_fname);
}

static moekit_status out_of_memory(moekit_error *error) {
    *error = (moekit_error){MOEKIT_ERR_MEMORY, "out of memory for the other moekit"};
    return error->status;
}

static moekit_status open_peer(const char *path, int threads, struct peer **opened,
                               moekit_error *error) {
    struct peer *peer = *opened = calloc(1, sizeof *peer);
    if (!peer) return out_of_memory(error);
    moekit_options options = moekit_default_options();
    options.threads = threads;
    moekit_model *model = NULL;
    moekit_status status = moekit_workspace_create(&peer->workspace, error);
    if (status == MOEKIT_OK) status = moekit_model_open(path, &model, error);
    for (int i = 0;
         status == MOEKIT_OK && i < PEER_MOST_LAYERS && i < moekit_model_layer_count(model); i++) {
        status = moekit_model_layer(model, i, &options, &peer->layers[i], error);
        if (status == MOEKIT_OK) status = moekit_layer_load(peer->layers[i], error);
    }
    moekit_model_close(model);
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(peer->layers[0], &info);
    peer->hidden = info.hidden;
    return status;
}

static void close_peer(struct peer *peer) {
    if (!peer) return;
    for (int i = 0; i < PEER_MOST_LAYERS; i++) moekit_layer_free(peer->layers[i]);
    moekit_workspace_free(peer->workspace);
    free(peer->x);
    free(peer);
}

static int variant_count(const struct peer *peer) { return 1; }

static moekit_status set_tokens(struct peer *peer, int64_t tokens, moekit_error *error) {
    free(peer->x);
    peer->x = malloc(2 * tokens * peer->hidden * sizeof(float));
    if (!peer->x) return out_of_memory(error);
    peer->y = peer->x + tokens * peer->hidden;
    peer->tokens = tokens;
    return MOEKIT_OK;
}

static float *input(const struct peer *peer, int variant, int layer) { return peer->x; }
static const float *output(const struct peer *peer, int variant, int layer) { return peer->y; }

static moekit_status forward(const struct peer *peer, int variant, int layer, moekit_error *error) {
    return moekit_forward(peer->layers[layer], peer->workspace, peer->x, NULL, peer->tokens,
                          peer->y, error);
}

MOEKIT_API const struct peer_engine peer_engine = {"other moekit", describe,      open_peer,
                                                   close_peer,     variant_count, set_tokens,
                                                   input,          output,        forward};
