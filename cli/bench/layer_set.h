/* The layers that a benchmark takes in turn: from a model, or made from a preset. */
#ifndef MK_CLI_BENCH_LAYER_SET_H
#define MK_CLI_BENCH_LAYER_SET_H

#include "bench/presets.h"
#include "command.h"

enum { MOST_LAYERS = 256 };

struct layer_set {
    const struct process_group *processes;
    moekit_model *model;
    struct preset_weights preset;
    int64_t first_index; /* of the model's layers */
    moekit_layer *layers[MOST_LAYERS];
    int64_t count;
    moekit_layer_info info; /* of the first */
    int64_t packed_bytes;   /* of all */
};

/* Opens the model or makes the preset's weights, and no layer. */
moekit_status layer_set_open_source(struct layer_set *set, const struct arguments *arguments,
                                    moekit_error *error);

/* Loads layers until they outgrow the processor's caches. With an expert cache it takes all of a
 * model's layers, and preloads no expert. Close the set whether this succeeds or not. */
moekit_status layer_set_open(struct layer_set *set, const struct arguments *arguments,
                             const moekit_options *options, moekit_error *error);

/* Of all layers, as each machine holds them. */
static inline int64_t layer_set_bytes_per_machine(const struct layer_set *set) {
    return set->packed_bytes / set->processes->machines;
}

/* `verified_error` is NaN without --verify. */
void print_layer_set(const struct layer_set *set, const struct arguments *arguments,
                     double verified_error);
struct json_object *layer_set_json_row(const struct layer_set *set, int64_t tokens,
                                       double milliseconds, double verified_error);

/* The first layer again, with other options, and all in this process. */
moekit_status layer_set_first_layer(const struct layer_set *set, const moekit_options *options,
                                    moekit_layer **layer, moekit_error *error);

void layer_set_close(struct layer_set *set);

moekit_status find_preset_and_recipe(const struct arguments *arguments,
                                     const struct preset **preset, struct recipe *recipe,
                                     moekit_error *error);

#endif
