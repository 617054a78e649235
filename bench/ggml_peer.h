/* A qwen3moe GGUF's MoE layers in ggml, as the graph that llama.cpp builds for them. */
#ifndef MK_BENCH_GGML_PEER_H
#define MK_BENCH_GGML_PEER_H

#include "base/error.h"

/* A variant keeps the experts in one of ggml's buffer types: the plain one, or one that repacks. */
enum { PEER_MOST_VARIANTS = 4, PEER_MOST_LAYERS = 64 };

struct peer;

/* Close the peer whether this succeeds or not. */
moekit_status peer_open(const char *path, int threads, struct peer **opened, moekit_error *error);

/* One variant, whose weights stay in a mapping of the file, as llama.cpp's do when it does not
 * repack. `advice` is for posix_fadvise(). Closing drops the file from the page cache. */
moekit_status peer_open_mapped(const char *path, int threads, int advice, struct peer **opened,
                               moekit_error *error);

void peer_close(struct peer *peer);

int peer_variant_count(const struct peer *peer);

moekit_status peer_set_tokens(struct peer *peer, int64_t tokens, moekit_error *error);
float *peer_input(const struct peer *peer, int variant, int layer);
const float *peer_output(const struct peer *peer, int variant, int layer);
moekit_status peer_forward(const struct peer *peer, int variant, int layer, moekit_error *error);

/* Prints the version and the CPU features that ggml was built with. */
void peer_print_build(void);

#endif
