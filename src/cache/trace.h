/* A trace records which experts every call used. It is UTF-8 text with one JSON object on each
 * line: a heading, and then layers and calls in the order in which they happened.
 *
 *     {"format":"moekit-trace","version":1}
 *     {"index":3,"experts":32,"bytes":4096,"shared_bytes":0,"file_bytes":4096,
 *      "shared_file_bytes":0}
 *     {"layer":0,"tokens":2,"shared":false,"ids":[4,17,4,9]}
 *
 * A layer's line, which is wrapped above, comes before its first call:
 *
 *     index               its number in the model
 *     experts             how many routed experts it has, up to 65,536
 *     bytes               the memory that its largest routed expert takes
 *     shared_bytes        the same for the shared expert, or 0
 *     file_bytes          those two as they are stored, which is what a miss reads
 *     shared_file_bytes
 *
 * A call's line has:
 *
 *     layer    which layer line it belongs to, counted from 0; this is not `index`
 *     tokens   from 1 to 1,048,576
 *     ids      each token's experts in turn, up to 1,024 for each; -1 is an empty slot
 *     shared   whether the shared expert ran; false if absent
 *
 * Blank lines, CRLF, a byte-order mark and unknown keys are accepted. A trace may have 1 GiB,
 * lines of 64 MiB and 4,096 layers, and for a report 1,048,576 experts in all. Its first lines
 * are a trace too, so `head` shortens one. */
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
