/* A caller's options, checked and resolved. */
#ifndef MK_OPTIONS_SETTINGS_H
#define MK_OPTIONS_SETTINGS_H

#include "format/quantize.h"
#include "kernels/kernels.h"

struct mk_settings {
    struct mk_kernels kernels;
    const char *isa;
    moekit_precision precision;
    moekit_quantize quantize;
    bool indexed; /* the codebook types are packed as indices */
    int threads;
    moekit_cache *cache;
    moekit_cluster *cluster;
    moekit_device *device;
    int64_t device_memory;
    moekit_device_cache *device_cache;
};

/* This is indexed by its enum, and ends with NULL. */
extern const char *const mk_precision_names[];

/* Says whether integer weights are multiplied by int8 activations. */
static inline bool mk_quantizes_activations(moekit_precision precision) {
    return precision == MOEKIT_PRECISION_FAST || precision == MOEKIT_PRECISION_FINE;
}

/* A device's `fast` already rounds as finely as `fine` asks for, so there they are the same. */
static inline bool mk_suits_devices(moekit_precision precision) {
    return precision == MOEKIT_PRECISION_F32 || mk_quantizes_activations(precision);
}

static inline bool mk_keeps_indices(const moekit_options *options) {
    return !options->device && options->codebooks != MOEKIT_CODEBOOKS_EXPANDED;
}

/* `options` may be NULL. Refuses a device. */
moekit_status mk_settings_init(struct mk_settings *settings, const moekit_options *options,
                               moekit_error *error);

/* The same for layers and residuals, which may have a device. */
moekit_status mk_settings_init_with_device(struct mk_settings *settings,
                                           const moekit_options *options, moekit_error *error);

/* Returns the same settings for matmuls that must not quantise or round their activations, such as
 * a router's. */
static inline struct mk_settings mk_unquantized_settings(const struct mk_settings *settings) {
    struct mk_settings exact = *settings;
    if (exact.precision != MOEKIT_PRECISION_REFERENCE) exact.precision = MOEKIT_PRECISION_F32;
    return exact;
}

#endif
