#ifndef MK_BENCH_RANDOM_GGUF_H
#define MK_BENCH_RANDOM_GGUF_H

#include "bench/presets.h"

/* Writes a qwen3moe file with the preset's routed experts, through ggml's own writer. */
moekit_status write_random_gguf(const char *path, const struct preset *preset,
                                const struct recipe *recipe, int layers, moekit_error *error);

#endif
