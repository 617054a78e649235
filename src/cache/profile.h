/* A profile counts how often each expert has been used, in this run and in earlier ones.
 *
 * Its file has a trace's heading and layer lines, with the format "moekit-profile", version 1.
 * Each layer has two more keys: `tokens`, and `uses` with a count for each expert, the shared one
 * last. A profile whose numbers of experts differ from the model's is refused. */
#ifndef MK_CACHE_PROFILE_H
#define MK_CACHE_PROFILE_H

#include "cache/policy.h"
#include "cache/shape.h"
#include <pthread.h>

struct mk_profile_counts {
    int64_t tokens;
    int64_t *uses; /* [experts + 1]: how many of those tokens chose each expert */
};

struct mk_profile_layer {
    struct mk_layer_shape shape;
    struct mk_profile_counts total;   /* what the file held when it was opened, plus this run's */
    struct mk_profile_counts unsaved; /* this run's, since the last save began */
    struct mk_profile_counts saving;  /* what a save is adding to the file, or failed to add */
    bool *warm; /* [experts + 1]: whether each is among the most used that fit the budget */
    bool from_file;
    struct mk_profile_layer *next;
};

/* A zeroed profile records nothing. */
struct mk_profile {
    char *path;
    struct mk_profile_layer *layers; /* by ascending index */
};

/* A missing file is an empty profile. Close the profile whether this succeeds or not. */
moekit_status mk_profile_open(struct mk_profile *profile, const char *path, int64_t budget,
                              moekit_error *error);

/* Adds the unsaved counts to what the file holds now, since other runs may share it. `lock` guards
 * the counts, and is not held while the file is read or written. Only one thread may save at once.
 */
moekit_status mk_profile_save(struct mk_profile *profile, pthread_mutex_t *lock,
                              moekit_error *error);

void mk_profile_close(struct mk_profile *profile);

/* Finds the layer with this shape's index in an open profile, and adds it if it is new. */
moekit_status mk_profile_find(struct mk_profile *profile, const struct mk_layer_shape *shape,
                              struct mk_profile_layer **layer, moekit_error *error);

/* Counts one call. Does nothing if `layer` is NULL. */
void mk_profile_observe(struct mk_profile_layer *layer, const struct mk_demand *demands,
                        int64_t count, int64_t tokens);

/* The fraction of the tokens that chose this expert. */
static inline float mk_profile_frequency(const struct mk_profile_layer *layer, int64_t expert) {
    const struct mk_profile_counts *total = &layer->total;
    return total->tokens ? (float)total->uses[expert] / (float)total->tokens : 0;
}

#endif
