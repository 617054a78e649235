/* The entry point, and the device that ggml sees. */
#include "backend.h"
#include "buffer.h"
#include "cluster.h"
#include "gpus.h"
#include "host_cpu.h"
#include "progress.h"
#include "settings.h"
#include "supported_ops.h"
#include "system.h"
#include "trials.h"
#include <pthread.h>
#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wunused-parameter" /* ggml passes each object to its functions */

static struct ggml_backend_reg registry;

/* ggml takes one buffer type from a device, for both weights and activations. So the listed device
 * receives the weights, and back ends name a twin whose activations are the CPU's: nothing is
 * copied between the two, and they share one compute buffer. */
static struct ggml_backend_device listed, twin;

static const char *get_name(ggml_backend_dev_t device) { return "moekit"; }

static const char *get_description(ggml_backend_dev_t device) { return "moekit on the CPU"; }

static void get_memory(ggml_backend_dev_t device, size_t *available, size_t *total) {
    *available = *total = 0;
}

static enum ggml_backend_dev_type get_type(ggml_backend_dev_t device) {
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

/* A pipeline over several GPUs needs both capabilities of every device but the CPU. Work here has
 * ended when its call returns, and where a device makes no event the scheduler does without. */
static void get_props(ggml_backend_dev_t device, struct ggml_backend_dev_props *props) {
    *props = (struct ggml_backend_dev_props){.name = get_name(device),
                                             .description = get_description(device),
                                             .type = get_type(device),
                                             .caps = {.async = true, .events = true}};
}

static ggml_backend_t init_backend(ggml_backend_dev_t device, const char *parameters) {
    return backend_create(&twin);
}

static ggml_backend_buffer_type_t get_buffer_type(ggml_backend_dev_t device) {
    if (device == &listed) {
        gpus_survey();
        return &weights_buffer_type;
    }
    return activations_type();
}

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    trials_note(node);
    return supports_node(node);
}

static bool supports_buft(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return is_our_buffer_type(type) || ggml_backend_buft_is_host(type);
}

static const char *get_registry_name(ggml_backend_reg_t self) { return "moekit"; }

static size_t get_device_count(ggml_backend_reg_t self) { return 1; }

static ggml_backend_dev_t get_device(ggml_backend_reg_t self, size_t index) { return &listed; }

static void *get_proc_address(ggml_backend_reg_t self, const char *name) {
    return strcmp(name, "ggml_backend_set_n_threads") == 0 ? (void *)backend_set_threads : NULL;
}

static void load(const void *caller) {
    if (!host_connect(caller) || !settings_read() || !cluster_join() || !progress_start()) return;
    system_at_exit(progress_finish);
    host_cpu_attach();
    listed = twin = (struct ggml_backend_device){.iface = {.get_name = get_name,
                                                           .get_description = get_description,
                                                           .get_memory = get_memory,
                                                           .get_type = get_type,
                                                           .get_props = get_props,
                                                           .init_backend = init_backend,
                                                           .get_buffer_type = get_buffer_type,
                                                           .supports_op = supports_op,
                                                           .supports_buft = supports_buft},
                                                 .reg = &registry};
    buffer_types_make(&listed);
    registry = (struct ggml_backend_reg){.api_version = host_api_version(),
                                         .iface = {.get_name = get_registry_name,
                                                   .get_device_count = get_device_count,
                                                   .get_device = get_device,
                                                   .get_proc_address = get_proc_address}};
}

/* Hosts call this any number of times. NULL declines. */
MOEKIT_API ggml_backend_reg_t ggml_backend_init(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool tried;
    pthread_mutex_lock(&lock);
    if (!tried) load(__builtin_return_address(0));
    tried = true;
    pthread_mutex_unlock(&lock);
    return registry.api_version ? &registry : NULL;
}
