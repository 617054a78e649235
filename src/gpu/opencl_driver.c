/* OpenCL 1.2, through its loader. The driver compiles the kernels as the device opens. */
#include "base/numbers.h"
#include "gpu/driver.h"
#include "gpu/opencl_api.h"
#include "os/process.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_PLATFORMS = 16, MOST_DEVICES = 64 };

struct opencl {
    struct {
        MK_OPENCL_FUNCTIONS(MK_API_POINTER)
    } api;
    mk_cl_device device;
    mk_cl_context context;
    mk_cl_queue queue;
    mk_cl_program program;
    mk_cl_kernel kernels[MK_PORTABLE_KERNEL_COUNT];
    pthread_mutex_t launching; /* a kernel holds its arguments */
};

static moekit_status check(int code, const char *call, moekit_error *error) {
    if (!code) return MOEKIT_OK;
    if (code == MK_CL_INVALID_BUFFER_SIZE)
        return mk_fail(error, MOEKIT_ERR_MEMORY, "OpenCL: the device has no buffers so large");
    bool memory = code == MK_CL_MEM_OBJECT_ALLOCATION_FAILURE || code == MK_CL_OUT_OF_HOST_MEMORY;
    return mk_fail(error, memory ? MOEKIT_ERR_MEMORY : MOEKIT_ERR_DEVICE,
                   "OpenCL: %s failed with error %d%s", call, code,
                   memory ? ", out of memory" : "");
}

#define CALL(function, ...) check(cl->api.function(__VA_ARGS__), #function, error)
#define CREATE(result, function, ...)                                                              \
    do {                                                                                           \
        int code_ = 0;                                                                             \
        (result) = cl->api.function(__VA_ARGS__, &code_);                                          \
        MK_TRY(check(code_, #function, error));                                                    \
    } while (0)

/* A platform that fails is passed over, and `fault` gets its first error. Apple's does so for a
 * type that it lacks, and a driver whose card was removed may do so for all. */
static moekit_status list_devices(const struct opencl *cl, mk_cl_device devices[MOST_DEVICES],
                                  int64_t *count, int *fault, moekit_error *error) {
    static const uint64_t types[] = {MK_CL_DEVICE_TYPE_GPU, MK_CL_DEVICE_TYPE_ACCELERATOR,
                                     MK_CL_DEVICE_TYPE_CPU};
    mk_cl_platform platforms[MOST_PLATFORMS];
    unsigned platform_count = 0;
    int code = cl->api.clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count);
    if (code == MK_CL_PLATFORM_NOT_FOUND_KHR) return MOEKIT_OK;
    MK_TRY(check(code, "clGetPlatformIDs", error));
    for (int type = 0; type < MK_COUNT(types); type++)
        for (int i = 0; i < mk_min(platform_count, MOST_PLATFORMS) && *count < MOST_DEVICES; i++) {
            unsigned found = 0;
            code =
                cl->api.clGetDeviceIDs(platforms[i], types[type], (unsigned)(MOST_DEVICES - *count),
                                       devices + *count, &found);
            if (code && code != MK_CL_DEVICE_NOT_FOUND && !*fault) *fault = code;
            if (!code) *count = mk_min(*count + found, MOST_DEVICES);
        }
    return MOEKIT_OK;
}

static moekit_status open_context(struct opencl *cl, const moekit_device_options *options,
                                  moekit_error *error) {
    mk_cl_device devices[MOST_DEVICES];
    int64_t count = 0;
    int fault = 0;
    if (options->context) {
        size_t bytes = 0;
        MK_TRY(CALL(clGetContextInfo, options->context, MK_CL_CONTEXT_DEVICES, sizeof devices,
                    devices, &bytes));
        count = (int64_t)(bytes / sizeof(void *));
    } else {
        MK_TRY(list_devices(cl, devices, &count, &fault, error));
    }
    char note[80] = "";
    if (fault)
        snprintf(note, sizeof note, ", and a platform's clGetDeviceIDs failed with error %d",
                 fault);
    if (options->index >= count)
        return mk_fail(error, MOEKIT_ERR_DEVICE,
                       "there is no OpenCL device %d: this %s has %" PRId64 "%s", options->index,
                       options->context ? "context" : "machine", count, note);
    cl->device = devices[options->index];
    if (options->context) {
        MK_TRY(CALL(clRetainContext, options->context));
        cl->context = options->context;
    } else {
        CREATE(cl->context, clCreateContext, NULL, 1, &cl->device, NULL, NULL);
    }
    CREATE(cl->queue, clCreateCommandQueue, cl->context, cl->device, 0);
    return MOEKIT_OK;
}

static void add_build_log(const struct opencl *cl, moekit_error *error) {
    size_t bytes = 0;
    if (cl->api.clGetProgramBuildInfo(cl->program, cl->device, MK_CL_PROGRAM_BUILD_LOG, 0, NULL,
                                      &bytes))
        return;
    char *log = calloc(bytes + 1, 1);
    if (log && !cl->api.clGetProgramBuildInfo(cl->program, cl->device, MK_CL_PROGRAM_BUILD_LOG,
                                              bytes, log, NULL))
        mk_add_context(error, "%.800s", log);
    free(log);
}

static moekit_status build_kernels(struct opencl *cl, moekit_error *error) {
    uint64_t type = 0;
    MK_TRY(CALL(clGetDeviceInfo, cl->device, MK_CL_DEVICE_TYPE, sizeof type, &type, NULL));
    const char *source = (const char *)mk_opencl_program.bytes;
    CREATE(cl->program, clCreateProgramWithSource, cl->context, 1, &source, NULL);
    const char *more = getenv("MOEKIT_OPENCL_FLAGS");
    char flags[1024];
    snprintf(flags, sizeof flags, "-cl-std=CL1.2 -w %s %s",
             type & MK_CL_DEVICE_TYPE_CPU ? "-DON_CPU" : "", more ? more : "");
    moekit_status status = CALL(clBuildProgram, cl->program, 1, &cl->device, flags, NULL, NULL);
    if (status != MOEKIT_OK) add_build_log(cl, error);
    MK_TRY(status);
    for (int i = 0; i < MK_PORTABLE_KERNEL_COUNT; i++)
        CREATE(cl->kernels[i], clCreateKernel, cl->program, mk_kernel_names[i]);
    return MOEKIT_OK;
}

static moekit_status open_device(const moekit_device_options *options, void **state,
                                 moekit_device_info *info, struct mk_gpu_properties *properties,
                                 moekit_error *error) {
    (void)properties;
    static const char *const names[] = {MK_OPENCL_FUNCTIONS(MK_API_NAME)};
    struct opencl *cl = *state = malloc(sizeof *cl);
    if (!cl) return mk_fail_memory(error, "a device");
    *cl = (struct opencl){.launching = PTHREAD_MUTEX_INITIALIZER};
    MK_TRY(mk_load_api("OpenCL", mk_opencl_library, names, MK_COUNT(names), &cl->api, error));
    MK_TRY(open_context(cl, options, error));
    char name[1024] = "";
    MK_TRY(CALL(clGetDeviceInfo, cl->device, MK_CL_DEVICE_NAME, sizeof name, name, NULL));
    memcpy(info->name, name, sizeof info->name - 1);
    MK_TRY(CALL(clGetDeviceInfo, cl->device, MK_CL_DEVICE_GLOBAL_MEM_SIZE, sizeof info->memory,
                &info->memory, NULL));
    info->context = cl->context;
    return build_kernels(cl, error);
}

/* Nobody can be told of a failure here or in release(). */
static void close_device(void *state) {
    struct opencl *cl = state;
    if (!cl) return;
    if (cl->queue) cl->api.clFinish(cl->queue);
    for (int i = 0; i < MK_PORTABLE_KERNEL_COUNT && cl->kernels[i]; i++)
        cl->api.clReleaseKernel(cl->kernels[i]);
    if (cl->program) cl->api.clReleaseProgram(cl->program);
    if (cl->queue) cl->api.clReleaseCommandQueue(cl->queue);
    if (cl->context) cl->api.clReleaseContext(cl->context);
    pthread_mutex_destroy(&cl->launching);
    free(cl);
}

static moekit_status allocate(void *state, int64_t bytes, void **memory, moekit_error *error) {
    const struct opencl *cl = state;
    CREATE(*memory, clCreateBuffer, cl->context, MK_CL_MEM_READ_WRITE, bytes, NULL);
    /* Drivers back a buffer at its first use, so only that can tell whether there is room. */
    int code = cl->api.clEnqueueWriteBuffer(cl->queue, *memory, true, 0, 1, "", 0, NULL, NULL);
    if (!code) code = cl->api.clFinish(cl->queue);
    if (!code) return MOEKIT_OK;
    cl->api.clReleaseMemObject(*memory);
    *memory = NULL;
    return check(code == MK_CL_OUT_OF_RESOURCES ? MK_CL_MEM_OBJECT_ALLOCATION_FAILURE : code,
                 "a new buffer's first write", error);
}

static void release(void *state, void *memory) {
    ((const struct opencl *)state)->api.clReleaseMemObject(memory);
}

/* A buffer that the driver allocates on the host, and that stays mapped, is OpenCL's pinned memory.
 */
static moekit_status open_lane(void *state, int64_t bytes, struct mk_lane *lane,
                               moekit_error *error) {
    const struct opencl *cl = state;
    CREATE(lane->stream, clCreateCommandQueue, cl->context, cl->device, 0);
    CREATE(lane->buffer, clCreateBuffer, cl->context,
           MK_CL_MEM_READ_WRITE | MK_CL_MEM_ALLOC_HOST_PTR, bytes, NULL);
    CREATE(lane->pinned, clEnqueueMapBuffer, lane->stream, lane->buffer, true,
           MK_CL_MAP_READ | MK_CL_MAP_WRITE, 0, bytes, 0, NULL, NULL);
    return MOEKIT_OK;
}

static void close_lane(void *state, const struct mk_lane *lane) {
    const struct opencl *cl = state;
    if (lane->pinned)
        cl->api.clEnqueueUnmapMemObject(lane->stream, lane->buffer, lane->pinned, 0, NULL, NULL);
    cl->api.clFinish(lane->stream);
    if (lane->buffer) cl->api.clReleaseMemObject(lane->buffer);
    cl->api.clReleaseCommandQueue(lane->stream);
}

static mk_cl_queue queue_of(const struct opencl *cl, void *stream) {
    return stream ? stream : cl->queue;
}

static moekit_status wait_for(void *state, void *stream, moekit_error *error) {
    const struct opencl *cl = state;
    return CALL(clFinish, queue_of(cl, stream));
}

static moekit_status submit(void *state, void *stream, moekit_error *error) {
    const struct opencl *cl = state;
    return CALL(clFlush, queue_of(cl, stream));
}

static moekit_status upload(void *state, void *stream, moekit_device_array to, const void *from,
                            int64_t bytes, moekit_error *error) {
    const struct opencl *cl = state;
    MK_TRY(CALL(clEnqueueWriteBuffer, queue_of(cl, stream), to.memory, true, to.offset, bytes, from,
                0, NULL, NULL));
    return wait_for(state, stream, error); /* a blocking write has only taken the bytes */
}

static moekit_status download(void *state, void *stream, void *to, moekit_device_array from,
                              int64_t bytes, moekit_error *error) {
    const struct opencl *cl = state;
    return CALL(clEnqueueReadBuffer, queue_of(cl, stream), from.memory, true, from.offset, bytes,
                to, 0, NULL, NULL);
}

static moekit_status enqueue(const struct opencl *cl, void *stream, const struct mk_launch *launch,
                             moekit_error *error) {
    mk_cl_kernel kernel = cl->kernels[launch->kernel];
    MK_TRY(CALL(clSetKernelArg, kernel, 0, launch->argument_bytes, launch->arguments));
    for (int i = 0; i < launch->array_count; i++) {
        const moekit_device_array *array = &launch->arrays[i];
        MK_TRY(CALL(clSetKernelArg, kernel, 1 + 2 * i, sizeof array->memory, &array->memory));
        MK_TRY(CALL(clSetKernelArg, kernel, 2 + 2 * i, sizeof array->offset, &array->offset));
    }
    size_t threads = MK_GPU_THREADS;
    size_t all = launch->blocks * threads;
    return CALL(clEnqueueNDRangeKernel, queue_of(cl, stream), kernel, 1, NULL, &all, &threads, 0,
                NULL, NULL);
}

static moekit_status launch(void *state, void *stream, const struct mk_launch *launch,
                            moekit_error *error) {
    struct opencl *cl = state;
    pthread_mutex_lock(&cl->launching);
    moekit_status status = enqueue(cl, stream, launch, error);
    pthread_mutex_unlock(&cl->launching);
    return status;
}

const struct mk_driver mk_opencl_driver = {
    open_device, close_device, allocate,   release, upload, download, launch,
    wait_for,    open_lane,    close_lane, submit,  NULL,   NULL};
