#ifndef MK_BENCH_RANDOM_GGUF_H
#define MK_BENCH_RANDOM_GGUF_H

#include "bench/presets.h"

/* Writes the preset's whole layer if it names an architecture, and otherwise its routed experts as
 * qwen3moe. The header is from ggml's own writer. */
moekit_status write_random_gguf(const char *path, const struct preset *preset,
                                const struct recipe *recipe, int layers, moekit_error *error);

#endif
