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
    bool input_norms;         /* one for the router, and one for the experts */
    int64_t latent_size;      /* above 0 for latent projections, with a norm before the second */
    float gate_cap, up_cap;   /* see MOEKIT_SITU */
    const char *dense_format; /* of the shared expert and latent projections, if not the experts' */
    const char *architecture; /* GGUF's, if the comparison with ggml runs the whole layer */
};

/* The length of a routed expert's input and output. */
static inline int64_t expert_hidden(const struct preset *preset) {
    return preset->latent_size ? preset->latent_size : preset->hidden;
}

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
    moekit_matrix latent_in, latent_out, gain;
    moekit_norm norm;
};

/* Fills `weights->spec`. Free the weights whether this succeeds or not. */
moekit_status make_preset_weights(const struct preset *preset, const struct recipe *recipe,
                                  struct preset_weights *weights, moekit_error *error);
void free_preset_weights(struct preset_weights *weights);

#endif
