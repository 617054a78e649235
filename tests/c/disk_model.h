/* Layers whose experts lie in a file, and the same layers in memory to compare them with. */
#ifndef MK_TESTS_DISK_MODEL_H
#define MK_TESTS_DISK_MODEL_H

#include "os/descriptor.h"
#include "support.h"

enum { DISK_LAYERS = 4, DISK_EXPERTS = 12, DISK_TOP_K = 3, DISK_HIDDEN = 96 };

struct disk_model {
    char path[32];
    int descriptor;
    uint8_t *contents;
    moekit_mapping mapping; /* of pages that cannot be read, so the file must be */
    moekit_layer_spec specs[DISK_LAYERS];
    const moekit_layer *in_memory[DISK_LAYERS];
};

/* With `mixed`, experts differ in size, their last panels need padding, and there is a shared
 * expert. It lasts until the test ends, like the rest of these. */
struct disk_model *disk_model_of(bool mixed, moekit_precision precision);

moekit_cache *cache_with(moekit_cache_options options);
moekit_cache *cache_of(int64_t memory);
const moekit_layer *cached_layer(const struct disk_model *model, int index, moekit_cache *cache,
                                 int64_t threads);

/* Of the largest expert: the least budget. */
int64_t buffer_bytes(const struct disk_model *model);

moekit_cache_counters counters_in(moekit_cache *cache);

/* Runs fresh tokens, and wants the bits of the same layer in memory. */
void check_bits(const struct disk_model *model, int index, const moekit_layer *layer,
                int64_t tokens);

/* One token through these routed experts. */
moekit_status use_experts(const moekit_layer *layer, const int32_t *ids, int64_t count);

#endif
