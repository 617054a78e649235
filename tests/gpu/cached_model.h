/* A few small layers in one device cache, beside their references. */
#ifndef MK_TESTS_CACHED_MODEL_H
#define MK_TESTS_CACHED_MODEL_H

#include "device_support.h"
#include <moekit/device_cache.h>

enum { CACHED_LAYERS = 2, CACHED_HIDDEN = 64, CACHED_EXPERTS = 8, PROMPT = 24 };

struct cached_model {
    moekit_device_cache *cache;
    moekit_precision precision;
    const moekit_layer *layers[CACHED_LAYERS];
    float *x;                   /* [PROMPT, CACHED_HIDDEN] */
    float *want[CACHED_LAYERS]; /* each layer's reference on it */
};

/* It lasts until the test ends. */
moekit_device_cache *device_cache_of(moekit_device_cache_options options);

/* The layers have the two recipes. `base` has the precision, and perhaps a cache on the host. */
struct cached_model cached_model_of(const char *first, const char *second, moekit_options base,
                                    moekit_device_cache_options options);

/* A model whose experts all have one size, with room for this many. */
struct cached_model cached_model_with(int64_t slots, moekit_device_cache_options options);

moekit_device_cache_counters cache_counters(const struct cached_model *model);

/* Sets the budget to this many sixteenths of the model: an expert each, if they have one size. */
void give_slots(const struct cached_model *model, int64_t slots);

/* Runs every layer on some of the tokens, checks the results, and waits for the uploads. */
void check_tokens(const struct cached_model *model, int64_t first, int64_t tokens);

/* The experts that the device holds, a bit each. */
int cached_experts(const moekit_layer *layer);

#endif
