#include "process_group.h"

static struct summed_counters count(const moekit_layer *layer) {
    struct summed_counters totals = {.cache = moekit_default_cache_counters()};
    moekit_cache_count(moekit_layer_cache(layer), &totals.cache);
    return totals;
}

const struct process_group single_process = {
    .ranks = 1,
    .machines = 1,
    .cache_create = moekit_cache_create,
    .model_layer = moekit_model_layer,
    .layer_create = moekit_layer_create,
    .layer_load = moekit_layer_load,
    .layer_resident = moekit_layer_resident,
    .experts = moekit_experts,
    .count = count,
};
