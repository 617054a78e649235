/* The environment variables, read once as the plug-in loads. */
#ifndef SETTINGS_H
#define SETTINGS_H

#include <moekit/cache.h>

struct settings {
    moekit_options options;
    const char *precision, *quantize; /* the names of those in `options` */
    bool dense;                       /* take plain quantised matrices as well as experts */
    bool stats;                       /* print the call counts at exit */
    moekit_cache_options cache;
    bool wants_cache; /* even for a model that fits */
};

extern struct settings settings;

/* On a bad value, says which and returns false. */
bool settings_read(void);

#endif
