/* The layers that a benchmark takes in turn: from a model, or made from a preset. */
#ifndef MK_CLI_BENCH_SUBJECT_H
#define MK_CLI_BENCH_SUBJECT_H

#include "bench/presets.h"
#include "command.h"

enum { MOST_LAYERS = 256 };

struct subject {
    const struct team *team;
    moekit_model *model;
    struct preset_weights preset;
    int64_t first_index; /* of the model's layers */
    moekit_layer *layers[MOST_LAYERS];
    int64_t count;
    moekit_layer_info info; /* of the first */
    int64_t packed_bytes;   /* of all */
};

/* Opens the model or makes the preset's weights, and no layer. */
moekit_status subject_open_source(struct subject *subject, const struct arguments *arguments,
                                  moekit_error *error);

/* Loads layers until they outgrow the processor's caches. In an expert cache it takes all of a
 * model's, and loads none. Close the subject whether this succeeds or not. */
moekit_status subject_open(struct subject *subject, const struct arguments *arguments,
                           const moekit_options *options, moekit_error *error);

/* Of all layers, as each machine holds them. */
static inline int64_t subject_bytes_per_machine(const struct subject *subject) {
    return subject->packed_bytes / subject->team->machines;
}

/* `verified_error` is NaN without --verify. */
void print_subject(const struct subject *subject, const struct arguments *arguments,
                   double verified_error);
struct json_object *subject_json_row(const struct subject *subject, int64_t tokens,
                                     double milliseconds, double verified_error);

/* The first layer again, with other options, and all in this process. */
moekit_status subject_first_layer(const struct subject *subject, const moekit_options *options,
                                  moekit_layer **layer, moekit_error *error);

void subject_close(struct subject *subject);

moekit_status find_preset_and_recipe(const struct arguments *arguments,
                                     const struct preset **preset, struct recipe *recipe,
                                     moekit_error *error);

#endif
