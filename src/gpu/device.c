#include "gpu/device.h"

#include "base/sized.h"
#include <stdlib.h>

enum { ALIGNMENT = 256 };

static const struct {
    const char *name;
    const struct mk_driver *driver;
} kinds[] = {
    [MOEKIT_DEVICE_CUDA] = {"cuda", &mk_cuda_driver},
    [MOEKIT_DEVICE_OPENCL] = {"opencl", &mk_opencl_driver},
};

moekit_status moekit_parse_device(const char *text, moekit_device_options *options,
                                  moekit_error *error) {
    MK_REQUIRE(text, error);
    moekit_device_options parsed;
    MK_TRY(mk_sized_read(&parsed, sizeof parsed, options, "options", error));
    size_t length = strcspn(text, ":");
    const char *index = text[length] ? text + length + 1 : "0";
    size_t digits = strspn(index, "0123456789");
    for (int kind = 0; kind < MK_COUNT(kinds) && digits > 0 && digits < 6 && !index[digits];
         kind++) {
        if (strlen(kinds[kind].name) != length || strncmp(text, kinds[kind].name, length) != 0)
            continue;
        parsed.kind = (moekit_device_kind)kind;
        parsed.index = (int32_t)strtol(index, NULL, 10);
        mk_sized_write(options, &parsed, sizeof parsed);
        return MOEKIT_OK;
    }
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "'%s' is no device; beside cpu there are cuda and opencl, as in cuda:1", text);
}

moekit_status mk_device_open(const moekit_device_options *options, const struct mk_offload *offload,
                             moekit_device **device, moekit_error *error) {
    MK_REQUIRE(device, error);
    *device = NULL;
    moekit_device_options given;
    MK_TRY(mk_sized_read(&given, sizeof given, options, "options", error));
    MK_TRY(mk_check_range("kind", given.kind, 0, MK_COUNT(kinds) - 1, error));
    MK_TRY(mk_check_range("the device's index", given.index, 0, INT32_MAX, error));
    MK_TRY(mk_check_range("memory_limit", given.memory_limit, 0, INT64_MAX, error));
    moekit_device *made = calloc(1, sizeof *made);
    if (!made) return mk_fail_memory(error, "a device");
    made->offload = offload;
    made->driver = kinds[given.kind].driver;
    made->memory_limit = given.memory_limit ? given.memory_limit : INT64_MAX;
    made->references = 1;
    moekit_status status =
        made->driver->open(&given, &made->state, &made->info, &made->properties, error);
    if (status == MOEKIT_OK) *device = made;
    else moekit_device_close(made);
    return status;
}

void moekit_device_close(moekit_device *device) {
    if (!device || --device->references > 0) return;
    device->driver->close(device->state);
    free(device);
}

void moekit_device_describe(const moekit_device *device, moekit_device_info *info) {
    if (!device || !info) return;
    moekit_device_info now = device->info;
    now.held_bytes = device->held_bytes;
    now.launches = device->launches;
    now.allocations = device->allocations;
    now.uploads = device->uploads;
    now.downloads = device->downloads;
    now.gemv_tokens = device->gemv_tokens;
    now.gemm_tokens = device->gemm_tokens;
    now.cpu_requests = device->cpu_requests;
    now.mma_gemv_tokens = device->mma_gemv_tokens;
    now.mma_gemm_tokens = device->mma_gemm_tokens;
    now.wgmma_tokens = device->wgmma_tokens;
    MK_SIZED_FILL(moekit_device_info, info, &now);
}

moekit_status mk_buffer_create(moekit_device *device, struct mk_buffer *buffer, int64_t bytes,
                               const char *what, moekit_error *error) {
    void *memory = NULL;
    moekit_status status =
        atomic_fetch_add(&device->held_bytes, bytes) > device->memory_limit - bytes
            ? mk_fail(error, MOEKIT_ERR_MEMORY, "its limit is %" PRId64, device->memory_limit)
            : device->driver->allocate(device->state, bytes, &memory, error);
    if (status != MOEKIT_OK) {
        int64_t held = atomic_fetch_sub(&device->held_bytes, bytes) - bytes;
        if (status == MOEKIT_ERR_MEMORY)
            mk_add_context(error,
                           "out of device memory: %s needs %" PRId64 " bytes beside the %" PRId64
                           " that moekit holds",
                           what, bytes, held);
        return status;
    }
    device->allocations++;
    *buffer = (struct mk_buffer){{memory, 0}, bytes};
    return MOEKIT_OK;
}

void mk_buffer_free(moekit_device *device, struct mk_buffer *buffer) {
    if (!buffer->array.memory) return;
    device->driver->release(device->state, buffer->array.memory);
    device->held_bytes -= buffer->bytes;
    *buffer = (struct mk_buffer){0};
}

moekit_status mk_device_free_memory(moekit_device *device, int64_t *bytes, moekit_error *error) {
    *bytes = device->info.memory - device->held_bytes;
    if (device->driver->free_memory)
        MK_TRY(device->driver->free_memory(device->state, bytes, error));
    *bytes = mk_max(0, mk_min(*bytes, device->memory_limit - device->held_bytes));
    return MOEKIT_OK;
}

moekit_device_array mk_cut(struct mk_cutter *cutter, int64_t bytes) {
    moekit_device_array piece = bytes ? mk_array_at(cutter->whole, cutter->used) : MK_NO_ARRAY;
    cutter->used += mk_round_up(bytes, ALIGNMENT);
    return piece;
}

moekit_status moekit_device_allocate(moekit_device *device, int64_t bytes,
                                     moekit_device_array *array, moekit_error *error) {
    MK_REQUIRE(device, error);
    MK_REQUIRE(array, error);
    MK_TRY(mk_check_range("the number of bytes", bytes, 1, (int64_t)1 << 50, error));
    struct mk_buffer buffer = {0};
    moekit_status status = mk_buffer_create(device, &buffer, bytes, "an array", error);
    *array = buffer.array;
    return status;
}

void moekit_device_free(moekit_device *device, moekit_device_array array, int64_t bytes) {
    if (device) mk_buffer_free(device, &(struct mk_buffer){array, bytes});
}

static moekit_status check_copy(const moekit_device *device, moekit_device_array array,
                                const void *host, int64_t bytes, moekit_error *error) {
    MK_REQUIRE(device, error);
    MK_TRY(mk_check_range("the number of bytes", bytes, 0, INT64_MAX, error));
    if (bytes == 0) return MOEKIT_OK;
    MK_REQUIRE(array.memory, error);
    MK_REQUIRE(host, error);
    return mk_check_range("an offset", array.offset, 0, INT64_MAX, error);
}

moekit_status moekit_device_upload(moekit_device *device, void *stream, moekit_device_array to,
                                   const void *from, int64_t bytes, moekit_error *error) {
    MK_TRY(check_copy(device, to, from, bytes, error));
    device->uploads += bytes > 0;
    return bytes ? device->driver->upload(device->state, stream, to, from, bytes, error)
                 : MOEKIT_OK;
}

moekit_status moekit_device_download(moekit_device *device, void *stream, void *to,
                                     moekit_device_array from, int64_t bytes, moekit_error *error) {
    MK_TRY(check_copy(device, from, to, bytes, error));
    device->downloads += bytes > 0;
    return bytes ? device->driver->download(device->state, stream, to, from, bytes, error)
                 : MOEKIT_OK;
}

moekit_status moekit_device_wait(moekit_device *device, void *stream, moekit_error *error) {
    MK_REQUIRE(device, error);
    return device->driver->wait(device->state, stream, error);
}

moekit_status mk_launch(struct mk_stream on, struct mk_launch launch, moekit_error *error) {
    moekit_status status =
        mk_check_range("the number of blocks", launch.blocks, 1, INT32_MAX, error);
    if (status == MOEKIT_OK)
        status = on.device->driver->launch(on.device->state, on.stream, &launch, error);
    if (status == MOEKIT_OK) on.device->launches++;
    else mk_add_context(error, "kernel %s", mk_kernel_names[launch.kernel]);
    return status;
}

moekit_status mk_submit(struct mk_stream on, moekit_error *error) {
    const struct mk_driver *driver = on.device->driver;
    return driver->submit ? driver->submit(on.device->state, on.stream, error) : MOEKIT_OK;
}

moekit_status mk_is_capturing(struct mk_stream on, bool *capturing, moekit_error *error) {
    const struct mk_driver *driver = on.device->driver;
    *capturing = false;
    if (!driver->is_capturing) return MOEKIT_OK;
    return driver->is_capturing(on.device->state, on.stream, capturing, error);
}
