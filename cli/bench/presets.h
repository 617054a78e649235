/* Layers of real models' shapes, with random weights. */
#ifndef MK_CLI_BENCH_PRESETS_H
#define MK_CLI_BENCH_PRESETS_H

#include "bench/synthetic.h"
#include <moekit/layer.h>

struct preset {
    const char *name, *format;
    int64_t hidden, intermediate_size, experts, top_k, shared_intermediate_size;
    moekit_score score;
    moekit_activation activation;
    float limit;
    bool shared_router;
};

/* NULL past the last. */
const struct preset *preset_at(int index);
moekit_status find_preset(const char *name, const struct preset **preset, moekit_error *error);

/* Experts take turns among a few random matrices. Each is packed into memory of its own, so the
 * time is that of distinct weights. */
enum { PRESET_VARIANTS = 3 };

struct preset_weights {
    moekit_routing routing;
    moekit_layer_spec spec;
    moekit_matrix router, shared_router, shared[3], variants[PRESET_VARIANTS][3];
    moekit_matrix *experts;
};

/* Fills `weights->spec`. Free the weights whether this succeeds or not. */
moekit_status make_preset_weights(const struct preset *preset, const struct recipe *recipe,
                                  struct preset_weights *weights, moekit_error *error);
void free_preset_weights(struct preset_weights *weights);

#endif
