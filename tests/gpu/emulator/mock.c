#include "mock.h"

#include "emulator.h"
#include "gpu/cuda_api.h"
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DECLARE(result, name, ...) result name(__VA_ARGS__);
MK_CUDA_FUNCTIONS(DECLARE)

struct mock mock;

/* A thread holds it while its context is current, which is whenever it reaches the emulator. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool has_context;
static _Thread_local unsigned capture_mode;
static const char *kernel_failure;

#define MAY_FAIL()                                                                                 \
    if (mock.failing_call && ++mock.calls == mock.failing_call) return mock.failure

static unsigned expect(bool right) {
    mock.mistakes += !right;
    return 0;
}

static int setting(const char *name, int usual) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : usual;
}

static int capability(void) {
    return mock.capability ? mock.capability : setting("MOEKIT_EMULATED_CAPABILITY", 90);
}

static int shared_limit(void) {
    int kib = capability() == 75                          ? 64
              : capability() == 80                        ? 163
              : capability() == 90 || capability() == 100 ? 227
                                                          : 99;
    return kib << 10;
}

/* For calls that wait for the device, which a graph cannot capture unless this thread allows it. */
static unsigned finish(bool may_be_relaxed) {
    mock.uncapturable++;
    expect(has_context && (!mock.capturing ||
                           (may_be_relaxed && capture_mode == MK_CU_STREAM_CAPTURE_MODE_RELAXED)));
    kernel_failure = emulator_finish();
    return kernel_failure ? MOCK_LAUNCH_FAILED : 0;
}

static void *memory_at(mk_cu_address address) {
    void *memory = NULL;
    memcpy(&memory, &address, sizeof memory);
    return memory;
}

unsigned cuInit(unsigned flags) {
    MAY_FAIL();
    emulator_seed(setting("MOEKIT_EMULATED_SEED", 1));
    return expect(flags == 0);
}

unsigned cuGetErrorString(unsigned code, const char **text) {
    *text = kernel_failure ? kernel_failure : "planted";
    return expect(code != 0);
}

unsigned cuDeviceGetCount(int *count) {
    MAY_FAIL();
    *count = 2;
    return 0;
}

unsigned cuDeviceGet(int *device, int index) {
    MAY_FAIL();
    *device = 10 + index;
    return expect(index < 2);
}

unsigned cuDeviceGetName(char *name, int bytes, int device) {
    MAY_FAIL();
    strncpy(name, device == 11 ? "the second emulated card" : "an emulated card", bytes);
    return expect(device >= 10);
}

unsigned cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    MAY_FAIL();
    switch (attribute) {
    case MK_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability() / 10; break;
    case MK_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability() % 10; break;
    case MK_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 6; break;
    case MK_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 4 << 20; break;
    case MK_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = shared_limit(); break;
    default: mock.mistakes++;
    }
    return expect(device >= 10);
}

unsigned cuDeviceTotalMem_v2(size_t *bytes, int device) {
    MAY_FAIL();
    *bytes = (size_t)80 << 30;
    return expect(device >= 10);
}

unsigned cuDevicePrimaryCtxRetain(mk_cu_context *context, int device) {
    MAY_FAIL();
    mock.contexts++;
    *context = (mk_cu_context)&mock;
    return expect(device >= 10);
}

unsigned cuDevicePrimaryCtxRelease_v2(int device) {
    return expect(mock.contexts-- > 0 && device >= 10);
}

/* It fails only while a device opens. Later, it may be part of a free, which can report nothing. */
unsigned cuCtxPushCurrent_v2(mk_cu_context context) {
    if (!mock.modules) MAY_FAIL();
    pthread_mutex_lock(&lock);
    has_context = true;
    mock.pushes++;
    return expect(context == (mk_cu_context)&mock);
}

unsigned cuCtxPopCurrent_v2(mk_cu_context *context) {
    expect(has_context);
    has_context = false;
    mock.pushes--;
    pthread_mutex_unlock(&lock);
    *context = (mk_cu_context)&mock;
    return 0;
}

unsigned cuCtxSynchronize(void) { return finish(false); }

unsigned cuModuleLoadData(mk_cu_module *module, const void *image) {
    MAY_FAIL();
    mock.modules++;
    *module = (mk_cu_module)&mock;
    return expect(has_context && image);
}

unsigned cuModuleUnload(mk_cu_module module) {
    return expect(has_context && module && mock.modules-- > 0);
}

unsigned cuModuleGetFunction(mk_cu_function *function, mk_cu_module module, const char *name) {
    MAY_FAIL();
    *function = (mk_cu_function)emulator_find_kernel(name);
    return expect(has_context && module && *function);
}

unsigned cuFuncSetAttribute(mk_cu_function function, unsigned attribute, int value) {
    MAY_FAIL();
    return expect(has_context && function &&
                  attribute == MK_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
                  value <= shared_limit());
}

/* New memory is NaN in every float type, and -1 as an index. */
unsigned cuMemAlloc_v2(mk_cu_address *address, size_t bytes) {
    MAY_FAIL();
    void *memory = NULL;
    unsigned failed = finish(true);
    if (failed) return failed;
    if (posix_memalign(&memory, 256, bytes)) return MK_CUDA_ERROR_OUT_OF_MEMORY;
    mock.buffers++;
    *address = (uintptr_t)memset(memory, 0xFF, bytes);
    return 0;
}

unsigned cuMemFree_v2(mk_cu_address address) {
    unsigned failed = finish(true);
    mock.buffers--;
    free(memory_at(address));
    return failed;
}

unsigned cuMemGetInfo_v2(size_t *left, size_t *total) {
    MAY_FAIL();
    *left = *total = (size_t)80 << 30;
    return expect(has_context);
}

unsigned cuMemAllocHost_v2(void **memory, size_t bytes) {
    return cuMemAlloc_v2((mk_cu_address *)memory, bytes);
}

unsigned cuMemFreeHost(void *memory) { return cuMemFree_v2((uintptr_t)memory); }

/* The emulator runs all streams as one. */
unsigned cuStreamCreate(mk_cu_stream *stream, unsigned flags) {
    MAY_FAIL();
    mock.buffers++;
    *stream = (mk_cu_stream)&mock;
    return expect(has_context && flags == MK_CU_STREAM_NON_BLOCKING);
}

unsigned cuStreamDestroy_v2(mk_cu_stream stream) {
    mock.buffers--;
    return expect(has_context && stream == (mk_cu_stream)&mock);
}

unsigned cuMemcpyHtoDAsync_v2(mk_cu_address to, const void *from, size_t bytes,
                              mk_cu_stream stream) {
    MAY_FAIL();
    unsigned failed = finish(false);
    memcpy(memory_at(to), from, bytes);
    return failed;
}

unsigned cuMemcpyDtoHAsync_v2(void *to, mk_cu_address from, size_t bytes, mk_cu_stream stream) {
    MAY_FAIL();
    unsigned failed = finish(false);
    memcpy(to, memory_at(from), bytes);
    return failed;
}

unsigned cuStreamSynchronize(mk_cu_stream stream) {
    MAY_FAIL();
    return finish(false);
}

unsigned cuStreamIsCapturing(mk_cu_stream stream, unsigned *status) {
    MAY_FAIL();
    *status = MK_CU_STREAM_CAPTURE_STATUS_NONE + mock.capturing;
    return expect(has_context);
}

unsigned cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    unsigned before = capture_mode;
    mock.relaxed += (*mode == MK_CU_STREAM_CAPTURE_MODE_RELAXED) -
                    (before == MK_CU_STREAM_CAPTURE_MODE_RELAXED);
    capture_mode = *mode;
    *mode = before;
    return 0;
}

unsigned cuLaunchKernelEx(const mk_cu_launch *launch, mk_cu_function function, void **parameters,
                          void **extra) {
    MAY_FAIL();
    const struct mk_cu_launch_config *c = (const struct mk_cu_launch_config *)launch;
    bool overlaps = c->attribute_count > 0;
    mock.launches++;
    mock.stream = c->stream;
    bool fits = c->grid[0] > 0 && c->grid[1] * c->grid[2] * c->block[1] * c->block[2] == 1 &&
                c->block[0] % 32 == 0 && c->block[0] - 1 < 1024 &&
                (int)c->shared_bytes <= shared_limit();
    if (!fits || !function) return MOCK_LAUNCH_FAILED;
    emulator_launch(function, (int)c->grid[0], (int)c->block[0], (int)c->shared_bytes, overlaps,
                    parameters);
    return expect(has_context && !extra && (!overlaps || capability() >= 90));
}
