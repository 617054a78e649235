#include "mock.h"

#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct mock mock;

static const uint32_t fatbin_magic = 0xBA55ED50;

#define MAY_FAIL()                                                                                 \
    if (++mock.calls == mock.failing_call) return (CUresult)mock.failure

static CUresult expect(bool right) {
    mock.mistakes += !right;
    return CUDA_SUCCESS;
}

static CUresult in_context(void) { return expect(mock.depth > 0); }

static CUresult outside_capture(void) {
    mock.uncapturable++;
    return expect(mock.depth > 0 && !mock.capturing);
}

static CUresult outside_capture_or_relaxed(void) {
    mock.uncapturable++;
    return expect(mock.depth > 0 &&
                  (!mock.capturing || mock.mode == CU_STREAM_CAPTURE_MODE_RELAXED));
}

static void *memory_at(CUdeviceptr address) {
    void *memory = NULL;
    memcpy(&memory, &address, sizeof memory);
    return memory;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
CUresult cuInit(unsigned flags) {
    MAY_FAIL();
    return expect(flags == 0);
}

CUresult cuGetErrorString(CUresult code, const char **text) {
    *text = "planted";
    return expect(code != CUDA_SUCCESS);
}

CUresult cuDeviceGetCount(int *count) {
    MAY_FAIL();
    *count = 2;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    MAY_FAIL();
    *device = 10 + index;
    return expect(index < 2);
}

CUresult cuDeviceGetName(char *name, int bytes, CUdevice device) {
    MAY_FAIL();
    strncpy(name, device == 11 ? "second" : "first", bytes);
    return expect(device >= 10);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    MAY_FAIL();
    *bytes = (size_t)80 << 30;
    return expect(device >= 10);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    MAY_FAIL();
    mock.contexts++;
    *context = (CUcontext)&mock;
    return expect(device >= 10);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return expect(mock.contexts-- > 0 && device >= 10);
}

CUresult cuCtxPushCurrent(CUcontext context) {
    MAY_FAIL();
    mock.depth++;
    return expect(context == (CUcontext)&mock);
}

CUresult cuCtxPopCurrent(CUcontext *context) { return expect(mock.depth-- > 0); }
CUresult cuCtxSynchronize(void) { return outside_capture(); }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    MAY_FAIL();
    mock.modules++;
    *module = (CUmodule)&mock;
    return expect(mock.depth > 0 && !memcmp(image, &fatbin_magic, 4) && (uintptr_t)image % 8 == 0);
}

CUresult cuModuleUnload(CUmodule module) { return expect(mock.depth > 0 && mock.modules-- > 0); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    MAY_FAIL();
    *function = (CUfunction)name;
    return in_context();
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    MAY_FAIL();
    mock.buffers++;
    *address = (uintptr_t)calloc(1, bytes);
    return outside_capture_or_relaxed();
}

CUresult cuMemFree(CUdeviceptr address) {
    mock.buffers--;
    free(memory_at(address));
    return outside_capture_or_relaxed();
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    MAY_FAIL();
    memcpy(memory_at(to), from, bytes);
    return outside_capture();
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    MAY_FAIL();
    memcpy(to, memory_at(from), bytes);
    return outside_capture();
}

CUresult cuStreamSynchronize(CUstream stream) {
    MAY_FAIL();
    return outside_capture();
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    MAY_FAIL();
    *status = mock.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return in_context();
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = (CUstreamCaptureMode)mock.mode;
    mock.mode = (int)*mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void **parameters, void **extra) {
    MAY_FAIL();
    mock.launches++;
    mock.stream = stream;
    return expect(mock.depth > 0 && function && grid_x > 0 && grid_y * grid_z == 1 &&
                  block_x * block_y * block_z == 256 && parameters[0] && parameters[2] && !extra);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
