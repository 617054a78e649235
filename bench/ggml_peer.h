/* ggml, running the graphs of ggml_layer.h. A variant is a buffer type. */
#ifndef MK_BENCH_GGML_PEER_H
#define MK_BENCH_GGML_PEER_H

#include "peer.h"

extern const struct peer_engine ggml_engine;

/* One variant, whose weights stay in a mapping of the file, as llama.cpp's do when it does not
 * repack. `advice` is for posix_fadvise(). Closing drops the file from the page cache. */
moekit_status open_mapped_ggml(const char *path, int threads, int advice, struct peer **opened,
                               moekit_error *error);

#endif
