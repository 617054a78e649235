/* The part of CUDA's driver API that moekit uses. A test holds it against cuda.h. */
#ifndef MK_GPU_CUDA_API_H
#define MK_GPU_CUDA_API_H

#include <stddef.h>

typedef struct CUctx_st *mk_cu_context;
typedef struct CUmod_st *mk_cu_module;
typedef struct CUfunc_st *mk_cu_function;
typedef struct CUstream_st *mk_cu_stream;
typedef unsigned long long mk_cu_address;

struct mk_cu_launch_attribute {
    unsigned id, padding;
    _Alignas(8) int value[16];
};

struct mk_cu_launch_config {
    unsigned grid[3], block[3], shared_bytes;
    mk_cu_stream stream;
    struct mk_cu_launch_attribute *attributes;
    unsigned attribute_count;
};

/* CUDA's own name for the struct above, so that the test can compare the functions' types. */
typedef struct CUlaunchConfig_st mk_cu_launch;

#define MK_CUDA_CONSTANTS(X)                                                                       \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                 \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                \
    X(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                                                       \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                            \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                            \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                   \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                          \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                                    \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                   \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)

#define MK_CUDA_FUNCTIONS(X)                                                                       \
    X(unsigned, cuInit, unsigned)                                                                  \
    X(unsigned, cuGetErrorString, unsigned, const char **)                                         \
    X(unsigned, cuDeviceGetCount, int *)                                                           \
    X(unsigned, cuDeviceGet, int *, int)                                                           \
    X(unsigned, cuDeviceGetName, char *, int, int)                                                 \
    X(unsigned, cuDeviceGetAttribute, int *, unsigned, int)                                        \
    X(unsigned, cuDeviceTotalMem_v2, size_t *, int)                                                \
    X(unsigned, cuDevicePrimaryCtxRetain, mk_cu_context *, int)                                    \
    X(unsigned, cuDevicePrimaryCtxRelease_v2, int)                                                 \
    X(unsigned, cuCtxPushCurrent_v2, mk_cu_context)                                                \
    X(unsigned, cuCtxPopCurrent_v2, mk_cu_context *)                                               \
    X(unsigned, cuCtxSynchronize, void)                                                            \
    X(unsigned, cuModuleLoadData, mk_cu_module *, const void *)                                    \
    X(unsigned, cuModuleUnload, mk_cu_module)                                                      \
    X(unsigned, cuModuleGetFunction, mk_cu_function *, mk_cu_module, const char *)                 \
    X(unsigned, cuFuncSetAttribute, mk_cu_function, unsigned, int)                                 \
    X(unsigned, cuMemAlloc_v2, mk_cu_address *, size_t)                                            \
    X(unsigned, cuMemFree_v2, mk_cu_address)                                                       \
    X(unsigned, cuMemGetInfo_v2, size_t *, size_t *)                                               \
    X(unsigned, cuMemAllocHost_v2, void **, size_t)                                                \
    X(unsigned, cuMemFreeHost, void *)                                                             \
    X(unsigned, cuMemcpyHtoDAsync_v2, mk_cu_address, const void *, size_t, mk_cu_stream)           \
    X(unsigned, cuMemcpyDtoHAsync_v2, void *, mk_cu_address, size_t, mk_cu_stream)                 \
    X(unsigned, cuStreamCreate, mk_cu_stream *, unsigned)                                          \
    X(unsigned, cuStreamDestroy_v2, mk_cu_stream)                                                  \
    X(unsigned, cuStreamSynchronize, mk_cu_stream)                                                 \
    X(unsigned, cuStreamIsCapturing, mk_cu_stream, unsigned *)                                     \
    X(unsigned, cuThreadExchangeStreamCaptureMode, unsigned *)                                     \
    X(unsigned, cuLaunchKernelEx, const mk_cu_launch *, mk_cu_function, void **, void **)

#define MK_CUDA_CONSTANT(name, value) MK_##name = (value),
enum { MK_CUDA_CONSTANTS(MK_CUDA_CONSTANT) };

#endif
