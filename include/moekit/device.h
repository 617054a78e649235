/* Layers on a GPU, through CUDA or OpenCL. Neither is needed until a device is opened.
 *
 * Put a device in moekit_options, and the usual calls copy their arrays there and back.
 * moekit_device_forward() takes arrays that are on the device already, and your stream.
 *
 * A call repeats bit for bit. Few tokens and many take different kernels, so unlike on the CPU a
 * token's last bits depend on how many share the call, and on the budget.
 *
 * Weights go to the device on a layer's first call, or in moekit_layer_load(). Scratch memory
 * takes at most about 1 GiB. After MOEKIT_ERR_MEMORY, the layer and the workspace stay usable.
 *
 * Pins, moekit_grouped_matmul(), linears and DSA scores are refused on a device, and prefetching
 * does nothing. moekit_logits(), moekit_shared_weights(), and a residual's separate write, norm
 * and combine run on the CPU. The tuned CUDA kernels pad both sizes of a matrix to multiples of
 * 128, and give results that are not finite if a scale is 2^27 or more. */
#ifndef MOEKIT_DEVICE_H
#define MOEKIT_DEVICE_H

#include <moekit/resident.h>
#include <moekit/residual.h>
#include <moekit/stages.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum moekit_device_kind {
    MOEKIT_DEVICE_CUDA = 0, /* in its primary context, which the runtime and torch use too */
    MOEKIT_DEVICE_OPENCL = 1,
} moekit_device_kind;

typedef struct moekit_device_options {
    size_t size;
    moekit_device_kind kind;
    int32_t index;        /* OpenCL counts the GPUs of all platforms first, then other devices */
    int64_t memory_limit; /* an allocation that would pass this many bytes fails; 0: none */
    void *context;        /* OpenCL: your cl_context, whose devices `index` then counts; or NULL */
} moekit_device_options;

static inline moekit_device_options moekit_default_device_options(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_device_options);
}

/* Reads "cuda", "opencl" or, with an index, "cuda:1" into the kind and the index. */
MOEKIT_API moekit_status moekit_parse_device(const char *text, moekit_device_options *options,
                                             moekit_error *error);

/* Loads the driver and the kernels. Any number of threads and layers may share a device. */
MOEKIT_API moekit_status moekit_device_open(const moekit_device_options *options,
                                            moekit_device **device, moekit_error *error);

/* It goes with the last of the layers, residuals and workspaces that use it. */
MOEKIT_API void moekit_device_close(moekit_device *device);

typedef struct moekit_device_info {
    size_t size;
    char name[128];
    void *context; /* its CUcontext or cl_context */
    int64_t memory;
    int64_t held_bytes; /* by moekit, now */

    /* Since it was opened. */
    int64_t launches, allocations, uploads, downloads;
    MOEKIT_RENAMED(int64_t, gemv_tokens, few_tokens);   /* through the GEMV kernels */
    MOEKIT_RENAMED(int64_t, gemm_tokens, tiled_tokens); /* through the GEMM kernels */
    int64_t cpu_requests;                               /* slots that a budget left to the CPU */

    /* Those of the tokens above that took the CUDA back end's kernels rather than the portable
     * ones. */
    int64_t mma_gemv_tokens, mma_gemm_tokens, wgmma_tokens;
} moekit_device_info;

static inline moekit_device_info moekit_default_device_info(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_device_info);
}

MOEKIT_API void moekit_device_describe(const moekit_device *device, moekit_device_info *info);

/* An array on a device, `offset` bytes into a CUDA pointer or a cl_mem. Absent if that is NULL. */
typedef struct moekit_device_array {
    void *memory;
    int64_t offset;
} moekit_device_array;

/* For programs with no GPU code of their own. A stream is a CUstream or an in-order
 * cl_command_queue, and NULL is the default one. A copy has ended when its call returns. */
MOEKIT_API moekit_status moekit_device_allocate(moekit_device *device, int64_t bytes,
                                                moekit_device_array *array, moekit_error *error);
MOEKIT_API void moekit_device_free(moekit_device *device, moekit_device_array array, int64_t bytes);
MOEKIT_API moekit_status moekit_device_upload(moekit_device *device, void *stream,
                                              moekit_device_array to, const void *from,
                                              int64_t bytes, moekit_error *error);
MOEKIT_API moekit_status moekit_device_download(moekit_device *device, void *stream, void *to,
                                                moekit_device_array from, int64_t bytes,
                                                moekit_error *error);
MOEKIT_API moekit_status moekit_device_wait(moekit_device *device, void *stream,
                                            moekit_error *error);

/* The arrays have the shapes and types that moekit_forward() and its stages take. Only x is always
 * needed. No kernel can refuse an expert id or a token id that is out of range: in device memory,
 * such an id makes its token NaN. */
typedef struct moekit_device_call {
    size_t size;
    void *stream;
    int64_t tokens;
    moekit_device_array x, y; /* may be the same; without y the call only routes */
    moekit_device_array token_ids;

    /* With `routed`, your own routing, of `top_k` a token. Otherwise they get the layer's. */
    moekit_device_array ids, weights;
    MOEKIT_RENAMED(int64_t, top_k, slots);
    moekit_experts_part part;
    bool routed;

    bool on_host; /* every array's `memory` is a host pointer, and the call returns finished */
    int16_t padding;

    /* Either may be NULL. If the rule has no list, the device's experts are the resident ones. */
    const moekit_resident_rule *rule;
    MOEKIT_RENAMED(moekit_routing_stats *, routing_stats, departure);

    /* On the same device, or NULL. x is then the streams, which are updated in place, and y is not
     * used. The rest is as in moekit_residual_read() and moekit_residual_combine(). */
    const moekit_residual *residual;
    moekit_device_array carried, next_weight, next_normed;

    /* MOEKIT_F32, MOEKIT_F16 or MOEKIT_BF16. If x and y are the same array, these must be the same.
     * A residual's streams are always F32. */
    moekit_format x_format, y_format;
} moekit_device_call;

static inline moekit_device_call moekit_default_device_call(void) {
    MOEKIT_RETURN_DEFAULTS(moekit_device_call);
}

/* Queues the layer on the call's stream. The workspace is in use until the stream has done the
 * work, so give each stream its own.
 *
 * Once a workspace has seen a call, the same call only launches kernels, and a CUDA graph can
 * capture it. That excludes `on_host`, `routing_stats`, a rule's list, and experts left to the CPU.
 *
 * A call that would allocate or copy during a capture is refused before it can spoil the graph. */
MOEKIT_API moekit_status moekit_device_forward(const moekit_layer *layer,
                                               moekit_workspace *workspace,
                                               const moekit_device_call *call, moekit_error *error);

/* Under moekit_options.device_memory: puts the most used experts on the device. `uses` is
 * [experts], or NULL for what the layer has counted. No other call may use the layer meanwhile. */
MOEKIT_API moekit_status moekit_device_place(moekit_layer *layer, const int64_t *uses,
                                             moekit_error *error);

#ifdef __cplusplus
}
#endif
#endif
