/* A call's arrays, a chunk of tokens at a time. Those in host memory pass through the scratch. */
#ifndef MK_GPU_STAGING_H
#define MK_GPU_STAGING_H

#include "gpu/device.h"

enum mk_argument_flow { MK_IN = 1, MK_OUT = 2, MK_WHOLE = 4 /* the same for every token */ };

struct mk_argument {
    moekit_device_array given; /* may be absent */
    int64_t bytes;             /* for each token */
    int flow;
    moekit_device_array now; /* on the device, for the chunk in hand */
};

struct mk_arguments {
    struct mk_stream on;
    bool on_host;
    struct mk_argument *list;
    int count;
};

void mk_arguments_cut(const struct mk_arguments *arguments, int64_t tokens,
                      struct mk_cutter *cutter);

/* Before and after the work on `tokens` from `first` on. */
moekit_status mk_arguments_begin(const struct mk_arguments *arguments, int64_t first,
                                 int64_t tokens, moekit_error *error);
moekit_status mk_arguments_end(const struct mk_arguments *arguments, int64_t first, int64_t tokens,
                               moekit_error *error);

#endif
