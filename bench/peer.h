/* Another engine, running the MoE layers of a file from random_gguf.h. A shared library that
 * exports one of these as `peer_engine` can join the comparison. */
#ifndef MK_BENCH_PEER_H
#define MK_BENCH_PEER_H

#include <moekit/base.h>

/* A variant is one way that the engine can hold the weights: the first as they are in the file, the
 * others repacked. */
enum { PEER_MOST_VARIANTS = 3, PEER_MOST_LAYERS = 64 };

struct peer;

struct peer_engine {
    const char *name;

    /* Its version and the CPU features that it was built with. */
    void (*describe)(char *text, size_t size);

    /* Close the peer whether this succeeds or not. */
    moekit_status (*open)(const char *path, int threads, struct peer **opened, moekit_error *error);
    void (*close)(struct peer *peer);

    int (*variant_count)(const struct peer *peer);
    moekit_status (*set_tokens)(struct peer *peer, int64_t tokens, moekit_error *error);
    float *(*input)(const struct peer *peer, int variant, int layer);
    const float *(*output)(const struct peer *peer, int variant, int layer);
    moekit_status (*forward)(const struct peer *peer, int variant, int layer, moekit_error *error);
};

#endif
