/* CUDA, through its driver API. Each call makes the context current only while it lasts. */
#include "base/numbers.h"
#include "gpu/cuda_api.h"
#include "gpu/driver.h"
#include "os/process.h"
#include <limits.h>
#include <stdlib.h>

/* Each holds the kernels from its first up to the next one's. */
static const struct {
    const struct mk_program *program;
    enum mk_kernel first;
    int least_capability, most_capability;
} programs[] = {
    {&mk_portable_program, 0, 0, INT_MAX},
    {&mk_pack_program, mk_kernel_pack_matrix, 80, INT_MAX},
    {&mk_routing_program, mk_kernel_gemv_route, 80, INT_MAX},
    {&mk_gemv_program, mk_kernel_gemv_gate_up, 80, INT_MAX},
    {&mk_mma_program, mk_kernel_mma_small_bf16, 80, INT_MAX},
    {&mk_wgmma_program, mk_kernel_wgmma_bf16, 90, 90},
};

struct cuda {
    struct {
        MK_CUDA_FUNCTIONS(MK_API_POINTER)
    } api;
    int device;
    mk_cu_context context;
    struct mk_gpu_properties properties;
    mk_cu_module modules[MK_COUNT(programs)];
    mk_cu_function kernels[MK_KERNEL_COUNT];
};

static moekit_status check(const struct cuda *cuda, unsigned code, const char *call,
                           moekit_error *error) {
    if (!code) return MOEKIT_OK;
    const char *text = NULL;
    if (cuda->api.cuGetErrorString(code, &text) || !text) text = "unknown error";
    return mk_fail(error,
                   code == MK_CUDA_ERROR_OUT_OF_MEMORY ? MOEKIT_ERR_MEMORY : MOEKIT_ERR_DEVICE,
                   "CUDA: %s failed: %s (%u)", call, text, code);
}

#define CALL(function, ...) check(cuda, cuda->api.function(__VA_ARGS__), #function, error)

static moekit_status enter(const struct cuda *cuda, moekit_error *error) {
    return CALL(cuCtxPushCurrent_v2, cuda->context);
}

/* Passes on the status of what was done since entering. */
static moekit_status leave(const struct cuda *cuda, moekit_status status, moekit_error *error) {
    if (status != MOEKIT_OK) error = NULL;
    moekit_status left = CALL(cuCtxPopCurrent_v2, &(mk_cu_context){NULL});
    return status != MOEKIT_OK ? status : left;
}

static moekit_status load_program(struct cuda *cuda, int index, moekit_error *error) {
    int capability = cuda->properties.capability;
    if (capability < programs[index].least_capability ||
        capability > programs[index].most_capability)
        return MOEKIT_OK;
    moekit_status status =
        CALL(cuModuleLoadData, &cuda->modules[index], programs[index].program->bytes);
    if (status != MOEKIT_OK) {
        mk_add_context(error,
                       "the kernels must be built for compute capability %d.%d, by an nvcc no "
                       "newer than the driver",
                       capability / 10, capability % 10);
        return status;
    }
    int end = index + 1 < MK_COUNT(programs) ? programs[index + 1].first : MK_KERNEL_COUNT;
    for (int i = programs[index].first; i < end; i++) {
        MK_TRY(
            CALL(cuModuleGetFunction, &cuda->kernels[i], cuda->modules[index], mk_kernel_names[i]));
        if (i >= mk_kernel_mma_small_bf16)
            MK_TRY(CALL(cuFuncSetAttribute, cuda->kernels[i],
                        MK_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                        cuda->properties.shared_bytes));
    }
    return MOEKIT_OK;
}

static moekit_status load_kernels(struct cuda *cuda, moekit_error *error) {
    for (int i = 0; i < MK_COUNT(programs); i++) MK_TRY(load_program(cuda, i, error));
    return MOEKIT_OK;
}

static moekit_status read_properties(struct cuda *cuda, moekit_error *error) {
    struct mk_gpu_properties *p = &cuda->properties;
    int major = 0;
    int minor = 0;
#define READ(to, name)                                                                             \
    MK_TRY(CALL(cuDeviceGetAttribute, &(to), MK_CU_DEVICE_ATTRIBUTE_##name, cuda->device))
    READ(major, COMPUTE_CAPABILITY_MAJOR);
    READ(minor, COMPUTE_CAPABILITY_MINOR);
    READ(p->multiprocessors, MULTIPROCESSOR_COUNT);
    READ(p->l2_bytes, L2_CACHE_SIZE);
    READ(p->shared_bytes, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    p->capability = 10 * major + minor;
    return MOEKIT_OK;
}

static moekit_status open_device(const moekit_device_options *options, void **state,
                                 moekit_device_info *info, struct mk_gpu_properties *properties,
                                 moekit_error *error) {
    static const char *const names[] = {MK_CUDA_FUNCTIONS(MK_API_NAME)};
    if (options->context)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "CUDA takes no context: it uses the primary one");
    if (mk_portable_program.bytes == mk_portable_program.end)
        return mk_fail(error, MOEKIT_ERR_DEVICE, "this moekit was built without CUDA's nvcc");
    struct cuda *cuda = *state = calloc(1, sizeof *cuda);
    if (!cuda) return mk_fail_memory(error, "a device");
    MK_TRY(mk_load_api("CUDA", mk_cuda_library, names, MK_COUNT(names), &cuda->api, error));
    MK_TRY(CALL(cuInit, 0));
    int count = 0;
    MK_TRY(CALL(cuDeviceGetCount, &count));
    if (options->index >= count)
        return mk_fail(error, MOEKIT_ERR_DEVICE, "there is no CUDA device %d: this machine has %d",
                       options->index, count);
    MK_TRY(CALL(cuDeviceGet, &cuda->device, options->index));
    MK_TRY(CALL(cuDeviceGetName, info->name, sizeof info->name - 1, cuda->device));
    MK_TRY(read_properties(cuda, error));
    *properties = cuda->properties;
    size_t memory = 0;
    MK_TRY(CALL(cuDeviceTotalMem_v2, &memory, cuda->device));
    MK_TRY(CALL(cuDevicePrimaryCtxRetain, &cuda->context, cuda->device));
    info->memory = (int64_t)memory;
    info->context = cuda->context;
    MK_TRY(enter(cuda, error));
    return leave(cuda, load_kernels(cuda, error), error);
}

/* Nobody can be told of a failure here or in release(). A broken context fails its next call too.
 */
static void close_device(void *state) {
    struct cuda *cuda = state;
    if (cuda && cuda->modules[0] && enter(cuda, NULL) == MOEKIT_OK) {
        cuda->api.cuCtxSynchronize();
        for (int i = 0; i < MK_COUNT(programs); i++)
            if (cuda->modules[i]) cuda->api.cuModuleUnload(cuda->modules[i]);
        leave(cuda, MOEKIT_OK, NULL);
    }
    if (cuda && cuda->context) cuda->api.cuDevicePrimaryCtxRelease_v2(cuda->device);
    free(cuda);
}

static mk_cu_address address_of(moekit_device_array array) {
    return (uintptr_t)array.memory + array.offset;
}

/* Allocating, freeing or waiting would spoil a graph that another stream is capturing, unless this
 * thread's capture mode is relaxed meanwhile. `mode` keeps the one that it had. */
static moekit_status enter_relaxed(const struct cuda *cuda, unsigned *mode, moekit_error *error) {
    *mode = MK_CU_STREAM_CAPTURE_MODE_RELAXED;
    MK_TRY(enter(cuda, error));
    moekit_status status = CALL(cuThreadExchangeStreamCaptureMode, mode);
    return status == MOEKIT_OK ? status : leave(cuda, status, error);
}

static moekit_status leave_relaxed(const struct cuda *cuda, unsigned mode, moekit_status status,
                                   moekit_error *error) {
    cuda->api.cuThreadExchangeStreamCaptureMode(&mode);
    return leave(cuda, status, error);
}

/* Freeing waits for the device by itself. */
static void release(void *state, void *memory) {
    const struct cuda *cuda = state;
    unsigned mode = 0;
    if (enter_relaxed(cuda, &mode, NULL) != MOEKIT_OK) return;
    cuda->api.cuMemFree_v2((uintptr_t)memory);
    leave_relaxed(cuda, mode, MOEKIT_OK, NULL);
}

static moekit_status allocate(void *state, int64_t bytes, void **memory, moekit_error *error) {
    const struct cuda *cuda = state;
    mk_cu_address address = 0;
    unsigned mode = 0;
    MK_TRY(enter_relaxed(cuda, &mode, error));
    MK_TRY(leave_relaxed(cuda, mode, CALL(cuMemAlloc_v2, &address, bytes), error));
    memcpy(memory, &address, sizeof address);
    return MOEKIT_OK;
}

static moekit_status free_memory(void *state, int64_t *bytes, moekit_error *error) {
    const struct cuda *cuda = state;
    size_t left = 0;
    MK_TRY(enter(cuda, error));
    MK_TRY(leave(cuda, CALL(cuMemGetInfo_v2, &left, &(size_t){0}), error));
    *bytes = (int64_t)left;
    return MOEKIT_OK;
}

static moekit_status open_lane(void *state, int64_t bytes, struct mk_lane *lane,
                               moekit_error *error) {
    const struct cuda *cuda = state;
    mk_cu_stream stream = NULL;
    unsigned mode = 0;
    MK_TRY(enter_relaxed(cuda, &mode, error));
    moekit_status status = CALL(cuStreamCreate, &stream, MK_CU_STREAM_NON_BLOCKING);
    if (status == MOEKIT_OK) {
        lane->stream = stream;
        status = CALL(cuMemAllocHost_v2, &lane->pinned, bytes);
    }
    return leave_relaxed(cuda, mode, status, error);
}

static void close_lane(void *state, const struct mk_lane *lane) {
    const struct cuda *cuda = state;
    unsigned mode = 0;
    if (enter_relaxed(cuda, &mode, NULL) != MOEKIT_OK) return;
    if (lane->pinned) cuda->api.cuMemFreeHost(lane->pinned);
    cuda->api.cuStreamDestroy_v2(lane->stream);
    leave_relaxed(cuda, mode, MOEKIT_OK, NULL);
}

static moekit_status wait_for(void *state, void *stream, moekit_error *error) {
    const struct cuda *cuda = state;
    unsigned mode = 0;
    MK_TRY(enter_relaxed(cuda, &mode, error));
    return leave_relaxed(cuda, mode, CALL(cuStreamSynchronize, stream), error);
}

static moekit_status upload(void *state, void *stream, moekit_device_array to, const void *from,
                            int64_t bytes, moekit_error *error) {
    const struct cuda *cuda = state;
    MK_TRY(enter(cuda, error));
    MK_TRY(leave(cuda, CALL(cuMemcpyHtoDAsync_v2, address_of(to), from, bytes, stream), error));
    return wait_for(state, stream, error);
}

static moekit_status download(void *state, void *stream, void *to, moekit_device_array from,
                              int64_t bytes, moekit_error *error) {
    const struct cuda *cuda = state;
    MK_TRY(enter(cuda, error));
    MK_TRY(leave(cuda, CALL(cuMemcpyDtoHAsync_v2, to, address_of(from), bytes, stream), error));
    return wait_for(state, stream, error);
}

static moekit_status launch(void *state, void *stream, const struct mk_launch *launch,
                            moekit_error *error) {
    const struct cuda *cuda = state;
    void *parameters[1 + 2 * MK_MAX_ARRAYS] = {(void *)launch->arguments};
    for (int i = 0; i < launch->array_count; i++) {
        parameters[1 + 2 * i] = (void *)&launch->arrays[i].memory;
        parameters[2 + 2 * i] = (void *)&launch->arrays[i].offset;
    }
    struct mk_cu_launch_attribute early = {MK_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                           .value = {1}};
    struct mk_cu_launch_config config = {
        .grid = {(unsigned)launch->blocks, 1, 1},
        .block = {launch->threads ? launch->threads : MK_GPU_THREADS, 1, 1},
        .shared_bytes = launch->shared_bytes,
        .stream = stream,
        .attributes = &early,
        .attribute_count = launch->overlaps && cuda->properties.capability >= 90,
    };
    MK_TRY(enter(cuda, error));
    return leave(cuda,
                 CALL(cuLaunchKernelEx, (const mk_cu_launch *)&config,
                      cuda->kernels[launch->kernel], parameters, NULL),
                 error);
}

static moekit_status is_capturing(void *state, void *stream, bool *capturing, moekit_error *error) {
    const struct cuda *cuda = state;
    unsigned capture = MK_CU_STREAM_CAPTURE_STATUS_NONE;
    MK_TRY(enter(cuda, error));
    MK_TRY(leave(cuda, CALL(cuStreamIsCapturing, stream, &capture), error));
    *capturing = capture != MK_CU_STREAM_CAPTURE_STATUS_NONE;
    return MOEKIT_OK;
}

const struct mk_driver mk_cuda_driver = {
    open_device, close_device, allocate,   release, upload,       download,   launch,
    wait_for,    open_lane,    close_lane, NULL,    is_capturing, free_memory};
