#include "gpus.h"

#include "settings.h"
#include "trials.h"
#include <pthread.h>
#include <stdatomic.h>

enum { MAX_GPUS = 16 }; /* ggml's scheduler takes no more back ends than this */

static struct {
    ggml_backend_dev_t device;
    bool (*supports_op)(ggml_backend_dev_t, const struct ggml_tensor *); /* its own */
} gpus[MAX_GPUS];
static atomic_int count;

static int index_of(ggml_backend_dev_t device) {
    int i = 0;
    while (i < count && gpus[i].device != device) i++;
    return i;
}

/* A bias or scale on the GPU would take its node there, and cut the layer into three calls with a
 * trip to the GPU between them. ggml has no way to ask for such a tensor, so the plug-in answers
 * first for the GPU: it fails the loader's trial, and the tensor follows its experts to RAM, as it
 * does under --cpu-moe. */
static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    const struct ggml_tensor *weight = tried_weight(node);
    if (weight && trials_want(weight)) return false;
    return gpus[index_of(device)].supports_op(device, node);
}

void gpus_survey(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; settings.gpu && i < ggml_backend_dev_count() && count < MAX_GPUS; i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        enum ggml_backend_dev_type type = ggml_backend_dev_type(device);
        bool gpu = type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
        if (!gpu || index_of(device) < count) continue;
        gpus[count].device = device;
        gpus[count].supports_op = device->iface.supports_op;
        count++;
        device->iface.supports_op = supports_op;
    }
    pthread_mutex_unlock(&lock);
}

ggml_backend_dev_t first_gpu(void) { return count ? gpus[0].device : NULL; }

ggml_backend_buffer_type_t gpu_pinned_type(void) {
    return count ? ggml_backend_dev_host_buffer_type(gpus[0].device) : NULL;
}

/* It is the CPU's, which is pinned beside a GPU, so that the two share one compute buffer. But
 * Vulkan only queues a copy from pinned memory, and llama.cpp may begin its next batch in that
 * memory before the copy has been made. From ordinary memory, the copy is made at once. */
ggml_backend_buffer_type_t activations_type(void) {
    ggml_backend_buffer_type_t pinned = gpu_pinned_type();
    bool safe = pinned && !strstr(ggml_backend_dev_name(first_gpu()), "Vulkan");
    return safe ? pinned : ggml_backend_cpu_buffer_type();
}

bool gpu_would_borrow(const struct ggml_tensor *node) {
    for (int i = 0; i < count; i++)
        if (ggml_backend_dev_offload_op(gpus[i].device, node) &&
            ggml_backend_dev_supports_op(gpus[i].device, node))
            return true;
    return false;
}
