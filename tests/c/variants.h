/* Layers with the description's optional parts: each part alone, and as real models combine them.
 */
#ifndef MK_TESTS_VARIANTS_H
#define MK_TESTS_VARIANTS_H

#include "support.h"

struct variant {
    const char *name;
    bool trains; /* the backward pass takes it */
    moekit_layer_spec *spec;
};

/* `latent` is the routed experts' width in the variants that have latent projections. */
struct variant_sizes {
    int64_t hidden, latent, intermediate;
};

enum { VARIANT_EXPERTS = 6, VARIANT_TOP_K = 3 };

/* Makes variant number `index`, with matrices of this recipe. Returns false past the last. */
bool variant_at(int index, const char *recipe, struct variant_sizes sizes, struct variant *variant);

#endif
