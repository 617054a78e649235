/* A trace records which experts every call used. docs/report.md gives the format. */
#ifndef MK_CACHE_TRACE_H
#define MK_CACHE_TRACE_H

#include "base/error.h"
#include "cache/shape.h"
#include <stdio.h>

/* Where a layer's weights are: a file and an offset in it, or zeros and an address. */
struct mk_layer_origin {
    uint64_t device, inode, position;
};

/* A zeroed trace records nothing. Any number of threads may add to one at once. */
struct mk_trace {
    char *path;
    FILE *spool; /* has no name, so a run that is killed leaves nothing behind */

    /* The layers that it has declared. The spool's own lock guards them. */
    struct mk_declared_layer *declared;
    int64_t declared_count;
};

struct mk_trace_call {
    int64_t layer; /* counts the layers in the order that they were declared */
    int64_t tokens, top_k;
    const int32_t *ids; /* [tokens, top_k] */
    bool shared;
};

/* Refuses a path that holds anything but an earlier trace. Close the trace whether this succeeds or
 * not. */
moekit_status mk_trace_open(struct mk_trace *trace, const char *path, moekit_error *error);

/* Declares a layer, and returns its number for `mk_trace_call.layer`. A layer that is created again
 * from the same weights gets its earlier number, or a report would count it as more of the model.
 */
int64_t mk_trace_layer(struct mk_trace *trace, const struct mk_layer_shape *shape,
                       struct mk_layer_origin origin);
void mk_trace_call(struct mk_trace *trace, const struct mk_trace_call *call);

/* Writes everything so far to the path. It also reports an earlier failure to write the spool. */
moekit_status mk_trace_save(struct mk_trace *trace, moekit_error *error);
void mk_trace_close(struct mk_trace *trace);

/* A whole trace, read into memory with every value checked. */
struct mk_recording {
    struct mk_layer_shape *layers;
    struct mk_trace_call *calls;
    int64_t layer_count, call_count;
};

/* Free the recording whether this succeeds or not. */
moekit_status mk_recording_read(struct mk_recording *recording, const char *path,
                                moekit_error *error);
void mk_recording_free(struct mk_recording *recording);

#endif
