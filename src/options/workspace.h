#ifndef MK_OPTIONS_WORKSPACE_H
#define MK_OPTIONS_WORKSPACE_H

#include "base/owner.h"
#include "os/pages.h"

/* A stage may call the stages listed before it, so each has scratch memory of its own. */
enum mk_scratch {
    MK_SCRATCH_MATMUL,
    MK_SCRATCH_ROUTER_INPUT,
    MK_SCRATCH_EXPERTS,
    MK_SCRATCH_SAVED_PASS,
    MK_SCRATCH_WRAPPER,
    MK_SCRATCH_ROUTING,
    MK_SCRATCH_CPU_SHARE,
    MK_SCRATCH_WAVES,
    MK_SCRATCH_RESIDENT,
    MK_SCRATCH_FORWARD,
    MK_SCRATCH_RESIDUAL,
    MK_SCRATCH_STREAMS,
    MK_SCRATCH_COUNT
};

struct moekit_workspace {
    struct mk_pages scratch[MK_SCRATCH_COUNT];
    struct mk_owner on_device; /* its scratch memory on a device */
    int threads;               /* 0 unless the caller set it */
};

static inline int mk_workspace_threads(const moekit_workspace *workspace, int otherwise) {
    return workspace->threads ? workspace->threads : otherwise;
}

/* Returns how many of `tokens` a stage takes at once, as one chunk. This is what bounds its scratch
 * memory. */
int64_t mk_chunk_tokens(int64_t tokens, int64_t bytes_per_token);

#endif
