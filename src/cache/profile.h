/* How much each expert has been used, over this run and earlier ones. */
#ifndef MK_CACHE_PROFILE_H
#define MK_CACHE_PROFILE_H

#include "cache/policy.h"
#include "cache/shape.h"

struct mk_profile_layer {
    struct mk_layer_shape shape;
    int64_t tokens;
    int64_t *uses; /* [experts + 1]: tokens that asked for each */
    bool *warm;    /* [experts + 1]: among the most used that the budget holds */
    struct mk_profile_layer *next;
};

/* A zeroed one keeps nothing. */
struct mk_profile {
    char *path;
    struct mk_profile_layer *layers; /* by ascending index */
};

/* A missing file is an empty profile. Close it whether this succeeds or not. */
moekit_status mk_profile_open(struct mk_profile *profile, const char *path, int64_t budget,
                              moekit_error *error);
moekit_status mk_profile_save(const struct mk_profile *profile, moekit_error *error);
void mk_profile_close(struct mk_profile *profile);

/* For a profile that is open. Adds the layer if it is new. */
moekit_status mk_profile_find(struct mk_profile *profile, const struct mk_layer_shape *shape,
                              struct mk_profile_layer **layer, moekit_error *error);

/* `layer` may be NULL. */
void mk_profile_observe(struct mk_profile_layer *layer, const struct mk_demand *demands,
                        int64_t count, int64_t tokens);

static inline float mk_profile_frequency(const struct mk_profile_layer *layer, int64_t expert) {
    return layer->tokens ? (float)layer->uses[expert] / (float)layer->tokens : 0;
}

#endif
