/* The little that differs between CUDA and OpenCL on the host. */
#ifndef MK_GPU_DRIVER_H
#define MK_GPU_DRIVER_H

#include "base/error.h"
#include "format/constants.h"
#include "gpu/kernels/contract.h"

#include "gpu/cuda/contract.h"
#include <moekit/device.h>

/* The portable kernels come first. A CUDA GEMM's number is that for bf16 plus its layout. */
#define MK_KERNEL_ID(name) mk_kernel_##name,
#define MK_MMA_SMALL_ID(name, ...) mk_kernel_mma_small_##name,
#define MK_MMA_LARGE_ID(name, ...) mk_kernel_mma_large_##name,
#define MK_WGMMA_ID(name, ...) mk_kernel_wgmma_##name,
/* clang-format off */
enum mk_kernel {
    MK_GPU_KERNELS(MK_KERNEL_ID)
    MK_CUDA_PACK_KERNELS(MK_KERNEL_ID)
    MK_CUDA_ROUTING_KERNELS(MK_KERNEL_ID)
    MK_CUDA_GEMV_KERNELS(MK_KERNEL_ID)
    MK_CUDA_LAYOUTS(MK_MMA_SMALL_ID)
    MK_CUDA_LAYOUTS(MK_MMA_LARGE_ID)
    MK_CUDA_LAYOUTS(MK_WGMMA_ID)
    MK_KERNEL_COUNT,
    MK_PORTABLE_KERNEL_COUNT = mk_kernel_pack_matrix,
};
/* clang-format on */

extern const char *const mk_kernel_names[MK_KERNEL_COUNT];

enum { MK_MAX_ARRAYS = 12 };

struct mk_launch {
    enum mk_kernel kernel;
    int64_t blocks;
    const void *arguments;
    size_t argument_bytes;
    const moekit_device_array *arrays;
    int array_count;

    /* The rest is for the CUDA back end. Portable kernels have MK_GPU_THREADS. */
    int threads, shared_bytes;
    bool overlaps; /* it may start before the last kernel ends, and waits for that one itself */
};

/* Of a CUDA device; zeros for any other. */
struct mk_gpu_properties {
    int capability; /* 86 for compute capability 8.6 */
    int multiprocessors, l2_bytes;
    int shared_bytes; /* the most that a block can have */
};

/* A stream that waits for no other, and pinned memory to upload from. */
struct mk_lane {
    void *stream, *pinned;
    void *buffer; /* OpenCL's handle of the pinned memory */
};

/* Any thread may call any of these. Copies have ended when they return. */
struct mk_driver {
    /* Fills in the name, context and memory. Close the state whether this succeeds or not. */
    moekit_status (*open)(const moekit_device_options *options, void **state,
                          moekit_device_info *info, struct mk_gpu_properties *properties,
                          moekit_error *error);
    void (*close)(void *state);
    moekit_status (*allocate)(void *state, int64_t bytes, void **memory, moekit_error *error);
    void (*release)(void *state, void *memory); /* after the work that is queued on it */
    moekit_status (*upload)(void *state, void *stream, moekit_device_array to, const void *from,
                            int64_t bytes, moekit_error *error);
    moekit_status (*download)(void *state, void *stream, void *to, moekit_device_array from,
                              int64_t bytes, moekit_error *error);
    moekit_status (*launch)(void *state, void *stream, const struct mk_launch *launch,
                            moekit_error *error);
    moekit_status (*wait)(void *state, void *stream, moekit_error *error);

    /* Close a zeroed lane if this has given it a stream, whether it then succeeded or not. */
    moekit_status (*open_lane)(void *state, int64_t bytes, struct mk_lane *lane,
                               moekit_error *error);
    void (*close_lane)(void *state, const struct mk_lane *lane);

    /* These three may be NULL. The first starts what is queued. */
    moekit_status (*submit)(void *state, void *stream, moekit_error *error);
    moekit_status (*is_capturing)(void *state, void *stream, bool *capturing, moekit_error *error);
    moekit_status (*free_memory)(void *state, int64_t *bytes, moekit_error *error);
};

extern const struct mk_driver mk_cuda_driver, mk_opencl_driver;

/* The kernels, as the build embedded them. A zero follows the bytes. Without nvcc, CUDA's are
 * empty. */
struct mk_program {
    const unsigned char *bytes, *end;
};

/* One for each .cu file, and the source of the portable kernels for OpenCL. */
extern const struct mk_program mk_portable_program, mk_pack_program, mk_routing_program,
    mk_gemv_program, mk_mma_program, mk_wgmma_program, mk_opencl_program;

/* An API is a list of X(result, function, parameters...). */
#define MK_API_NAME(result, name, ...) #name,
#define MK_API_POINTER(result, name, ...) result (*(name))(__VA_ARGS__);

/* Fills `functions`, a struct of pointers in the order of `names`. The library is never unloaded,
 * since drivers leave threads behind. */
moekit_status mk_load_api(const char *api, const char *library, const char *const *names,
                          int64_t count, void *functions, moekit_error *error);

#endif
