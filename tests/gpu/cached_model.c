#include "cached_model.h"

static void release_cache(void *cache) { moekit_device_cache_free(cache); }

moekit_device_cache *device_cache_of(moekit_device_cache_options options) {
    moekit_device_cache *cache = NULL;
    options.size = sizeof options;
    OK(moekit_device_cache_create(device, &options, &cache, &failure));
    return at_end(cache, release_cache);
}

struct cached_model cached_model_of(const char *first, const char *second, moekit_options base,
                                    moekit_device_cache_options options) {
    static const struct preset preset = {.hidden = CACHED_HIDDEN,
                                         .intermediate_size = 64,
                                         .experts = CACHED_EXPERTS,
                                         .top_k = 2,
                                         .shared_intermediate_size = 96,
                                         .shared_router = true};
    struct cached_model model = {device_cache_of(options), base.precision,
                                 .x = random_floats((int64_t)PROMPT * CACHED_HIDDEN, 1)};
    base.device_cache = model.cache;
    for (int i = 0; i < CACHED_LAYERS; i++) {
        moekit_layer_spec *spec = &weights_of(&preset, i ? second : first)->spec;
        spec->index = i;
        model.layers[i] = layer_of(spec, base);
        model.want[i] = forward(reference_of(spec, MOEKIT_QUANTIZE_NONE), model.x, PROMPT);
    }
    return model;
}

struct cached_model cached_model_with(int64_t slots, moekit_device_cache_options options) {
    options.memory = 1;
    struct cached_model model =
        cached_model_of("Q8_0", "Q8_0", on_device(MOEKIT_PRECISION_FAST), options);
    give_slots(&model, slots);
    return model;
}

moekit_device_cache_counters cache_counters(const struct cached_model *model) {
    moekit_device_cache_counters now = moekit_default_device_cache_counters();
    moekit_device_cache_count(model->cache, &now);
    return now;
}

void give_slots(const struct cached_model *model, int64_t slots) {
    int64_t bytes = cache_counters(model).expert_bytes * slots / CACHED_LAYERS / CACHED_EXPERTS;
    OK(moekit_device_cache_resize(model->cache, bytes, &failure));
}

void check_tokens(const struct cached_model *model, int64_t first, int64_t tokens) {
    for (int i = 0; i < CACHED_LAYERS; i++) {
        int64_t at = first * CACHED_HIDDEN;
        check_rows("cached", forward(model->layers[i], model->x + at, tokens), model->want[i] + at,
                   tokens, CACHED_HIDDEN, tolerances[model->precision]);
        OK(moekit_layer_wait(model->layers[i], &failure));
    }
}

int cached_experts(const moekit_layer *layer) {
    bool resident[CACHED_EXPERTS];
    OK(moekit_layer_resident(layer, resident, &failure));
    int bits = 0;
    for (int e = 0; e < CACHED_EXPERTS; e++) bits |= resident[e] << e;
    return bits;
}
