/* The environment variables, read once as the plug-in loads. */
#ifndef SETTINGS_H
#define SETTINGS_H

#include <math.h>
#include <moekit/cluster.h>
#include <moekit/resident.h>

#define OFFLOAD_AUTO (-1.0)
#define OFFLOAD_NEVER ((double)INFINITY)

enum dense { DENSE_NEVER, DENSE_ALWAYS, DENSE_AUTO };

struct settings {
    moekit_options options;
    const char *precision, *quantize; /* the names of those in `options` */
    enum dense dense;                 /* take plain quantised matrices as well as experts */
    bool stats;                       /* print the call counts at exit */
    bool stands_aside;                /* take nothing: the host is faster on this CPU */
    bool gpu;                         /* the host may use its GPUs */
    double offload;                   /* the tokens an expert from which a batch goes to the GPU */
    moekit_resident_rule rule;
    const char *counters; /* a file, or NULL */
    double save_seconds;
    moekit_cache_options cache;
    bool wants_cache;        /* even for a model that fits */
    moekit_cluster *cluster; /* or NULL */
};

extern struct settings settings;

/* Whether the user has limited the experts' memory here, or has spread them over a cluster. */
static inline bool has_budget(void) {
    return settings.cluster ||
           (settings.cache.memory > 0 && settings.cache.memory != MOEKIT_UNLIMITED);
}

/* On a bad value, says which and returns false. */
bool settings_read(void);

#endif
