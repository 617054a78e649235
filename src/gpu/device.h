/* A device, whichever its driver: references, counters, and memory within its limit. */
#ifndef MK_GPU_DEVICE_H
#define MK_GPU_DEVICE_H

#include "base/numbers.h"
#include "gpu/cuda/tiling.h"
#include "gpu/driver.h"
#include "layer/offload.h"
#include <stdatomic.h>

struct moekit_device {
    const struct mk_offload *offload; /* first, for mk_offload_of() */
    const struct mk_driver *driver;
    void *state;
    moekit_device_info info; /* without the counters, which follow */
    struct mk_gpu_properties properties;
    struct mk_cuda_choices cuda;
    int64_t memory_limit;
    _Atomic int64_t references, held_bytes;
    _Atomic int64_t launches, allocations, uploads, downloads;
    _Atomic int64_t gemv_tokens, gemm_tokens, cpu_requests;
    _Atomic int64_t mma_gemv_tokens, mma_gemm_tokens, wgmma_tokens;
};

/* moekit_device_open(), which names what layers will call. */
moekit_status mk_device_open(const moekit_device_options *options, const struct mk_offload *offload,
                             moekit_device **device, moekit_error *error);

/* moekit_device_close() gives the reference back. */
static inline moekit_device *mk_device_retain(moekit_device *device) {
    device->references++;
    return device;
}

#define MK_NO_ARRAY ((moekit_device_array){NULL, 0})

static inline moekit_device_array mk_array_at(moekit_device_array array, int64_t bytes) {
    return array.memory ? (moekit_device_array){array.memory, array.offset + bytes} : MK_NO_ARRAY;
}

static inline void *mk_host_address(moekit_device_array array) {
    return array.memory ? (uint8_t *)array.memory + array.offset : NULL;
}

/* On CUDA, the address that kernels see. */
static inline void *mk_cuda_address(moekit_device_array array) { return mk_host_address(array); }

/* An allocation that knows its size. A zeroed one is none. */
struct mk_buffer {
    moekit_device_array array;
    int64_t bytes;
};

moekit_status mk_buffer_create(moekit_device *device, struct mk_buffer *buffer, int64_t bytes,
                               const char *what, moekit_error *error);
void mk_buffer_free(moekit_device *device, struct mk_buffer *buffer);

/* What could still be allocated. OpenCL cannot tell what other programs hold. */
moekit_status mk_device_free_memory(moekit_device *device, int64_t *bytes, moekit_error *error);

/* Cuts a buffer into aligned arrays. With no buffer it only adds up their sizes. */
struct mk_cutter {
    moekit_device_array whole;
    int64_t used;
};

/* An array of no bytes is absent. */
moekit_device_array mk_cut(struct mk_cutter *cutter, int64_t bytes);

struct mk_stream {
    moekit_device *device;
    void *stream;
};

moekit_status mk_launch(struct mk_stream on, struct mk_launch launch, moekit_error *error);

/* Launches a kernel with a struct of arguments and then its arrays. */
#define MK_LAUNCH(on, kernel, blocks, arguments, error, ...)                                       \
    mk_launch(                                                                                     \
        on,                                                                                        \
        (struct mk_launch){kernel, blocks, &(arguments), sizeof(arguments),                        \
                           (moekit_device_array[]){__VA_ARGS__},                                   \
                           .array_count = (int)MK_COUNT(((moekit_device_array[]){__VA_ARGS__}))},  \
        error)

/* Starts what is queued, without waiting for it. */
moekit_status mk_submit(struct mk_stream on, moekit_error *error);

moekit_status mk_is_capturing(struct mk_stream on, bool *capturing, moekit_error *error);

#endif
