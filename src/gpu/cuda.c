/* CUDA, through its driver API. Each call makes the context current only while it lasts. */
#include "base/numbers.h"
#include "gpu/cuda_api.h"
#include "gpu/driver.h"
#include <stdlib.h>

struct cuda {
    struct {
        MK_CUDA_FUNCTIONS(MK_API_POINTER)
    } api;
    int device;
    mk_cu_context context;
    mk_cu_module module;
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

static moekit_status load_kernels(struct cuda *cuda, moekit_error *error) {
    moekit_status status = CALL(cuModuleLoadData, &cuda->module, mk_cuda_program.bytes);
    if (status != MOEKIT_OK)
        mk_add_context(error, "the kernels need compute capability 8.0 and a driver as new as the "
                              "nvcc that built them");
    for (int i = 0; status == MOEKIT_OK && i < MK_KERNEL_COUNT; i++)
        status = CALL(cuModuleGetFunction, &cuda->kernels[i], cuda->module, mk_kernel_names[i]);
    return status;
}

static moekit_status open_device(const moekit_device_options *options, void **state,
                                 moekit_device_info *info, moekit_error *error) {
    static const char *const names[] = {MK_CUDA_FUNCTIONS(MK_API_NAME)};
    if (options->context)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "CUDA takes no context: it uses the primary one");
    if (!mk_cuda_program.size)
        return mk_fail(error, MOEKIT_ERR_DEVICE, "this moekit was built without CUDA's nvcc");
    struct cuda *cuda = *state = calloc(1, sizeof *cuda);
    if (!cuda) return mk_fail_memory(error, "a device");
    MK_TRY(mk_load_api("CUDA", "libcuda.so.1", names, MK_COUNT(names), &cuda->api, error));
    MK_TRY(CALL(cuInit, 0));
    int count = 0;
    MK_TRY(CALL(cuDeviceGetCount, &count));
    if (options->index >= count)
        return mk_fail(error, MOEKIT_ERR_DEVICE, "there is no CUDA device %d: this machine has %d",
                       options->index, count);
    MK_TRY(CALL(cuDeviceGet, &cuda->device, options->index));
    MK_TRY(CALL(cuDeviceGetName, info->name, sizeof info->name - 1, cuda->device));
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
    if (cuda && cuda->module && enter(cuda, NULL) == MOEKIT_OK) {
        cuda->api.cuCtxSynchronize();
        cuda->api.cuModuleUnload(cuda->module);
        leave(cuda, MOEKIT_OK, NULL);
    }
    if (cuda && cuda->context) cuda->api.cuDevicePrimaryCtxRelease_v2(cuda->device);
    free(cuda);
}

static mk_cu_address address_of(moekit_device_array array) {
    return (uintptr_t)array.memory + array.offset;
}

/* Allocating or freeing would spoil a graph that another stream is capturing, unless this thread's
 * capture mode is relaxed meanwhile. Freeing waits for the device by itself. */
static void release(void *state, void *memory) {
    const struct cuda *cuda = state;
    if (enter(cuda, NULL) != MOEKIT_OK) return;
    unsigned mode = MK_CU_STREAM_CAPTURE_MODE_RELAXED;
    bool relaxed = !cuda->api.cuThreadExchangeStreamCaptureMode(&mode);
    cuda->api.cuMemFree_v2((uintptr_t)memory);
    if (relaxed) cuda->api.cuThreadExchangeStreamCaptureMode(&mode);
    leave(cuda, MOEKIT_OK, NULL);
}

static moekit_status allocate(void *state, int64_t bytes, void **memory, moekit_error *error) {
    const struct cuda *cuda = state;
    mk_cu_address address = 0;
    unsigned mode = MK_CU_STREAM_CAPTURE_MODE_RELAXED;
    MK_TRY(enter(cuda, error));
    moekit_status status = CALL(cuThreadExchangeStreamCaptureMode, &mode);
    if (status == MOEKIT_OK) {
        status = CALL(cuMemAlloc_v2, &address, bytes);
        cuda->api.cuThreadExchangeStreamCaptureMode(&mode);
    }
    MK_TRY(leave(cuda, status, error));
    memcpy(memory, &address, sizeof address);
    return MOEKIT_OK;
}

static moekit_status wait_for(void *state, void *stream, moekit_error *error) {
    const struct cuda *cuda = state;
    MK_TRY(enter(cuda, error));
    return leave(cuda, CALL(cuStreamSynchronize, stream), error);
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
    void *parameters[1 + 2 * MK_MOST_ARRAYS] = {(void *)launch->arguments};
    for (int i = 0; i < launch->array_count; i++) {
        parameters[1 + 2 * i] = (void *)&launch->arrays[i].memory;
        parameters[2 + 2 * i] = (void *)&launch->arrays[i].offset;
    }
    MK_TRY(enter(cuda, error));
    return leave(cuda,
                 CALL(cuLaunchKernel, cuda->kernels[launch->kernel], (unsigned)launch->blocks, 1, 1,
                      MK_GPU_THREADS, 1, 1, 0, stream, parameters, NULL),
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

const struct mk_driver mk_cuda_driver = {open_device, close_device, allocate, release,
                                         upload,      download,     launch,   wait_for,
                                         NULL,        is_capturing};
