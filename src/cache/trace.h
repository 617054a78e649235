/* A record of which experts every call used. docs/report.md gives the format. */
#ifndef MK_CACHE_TRACE_H
#define MK_CACHE_TRACE_H

#include "base/error.h"
#include "cache/shape.h"
#include <stdio.h>

/* A zeroed one records nothing. Any number of threads may add calls at once. */
struct mk_trace {
    char *path;
    FILE *spool; /* has no name, so a run that is killed leaves nothing behind */
};

struct mk_trace_call {
    int64_t layer; /* counts the layers in the order that they were declared */
    int64_t tokens, top_k;
    const int32_t *ids; /* [tokens, top_k] */
    bool shared;
};

/* Close the trace whether this succeeds or not. */
moekit_status mk_trace_open(struct mk_trace *trace, const char *path, moekit_error *error);
void mk_trace_layer(struct mk_trace *trace, const struct mk_layer_shape *shape);
void mk_trace_call(struct mk_trace *trace, const struct mk_trace_call *call);

/* Also reports a failure of the two calls above. */
moekit_status mk_trace_save(struct mk_trace *trace, moekit_error *error);
void mk_trace_close(struct mk_trace *trace);

/* A whole trace in memory, every value checked. */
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
