/* A ggml back end that poses as $SIMULATED_GPUS GPUs, for what only ggml 1.0.0 has or what needs
 * two. To ggml, each has memory of its own, pinned host memory and events, and borrows batches of
 * 16 tokens or more. It computes with the CPU back end, and counts the experts' matmuls. */
#include <ggml-backend-impl.h>
#include <stdio.h>
#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wunused-parameter" /* ggml passes each object to its functions */

enum { MOST_GPUS = 2, LEAST_BATCH = 16 };

static struct ggml_backend_device devices[MOST_GPUS];
static struct ggml_backend_buffer_type types[MOST_GPUS], pinned;
static int matmuls;

static const char *device_name(ggml_backend_dev_t device) {
    return device == devices ? "GPU0" : "GPU1";
}

static const char *type_name(ggml_backend_buffer_type_t type) {
    return type == &pinned ? "Pinned" : device_name(type->device);
}

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer =
        ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    buffer->buft = type;
    return buffer;
}

static size_t alignment(ggml_backend_buffer_type_t type) { return 32; }
static bool is_host(ggml_backend_buffer_type_t type) { return type == &pinned; }

static const char *backend_name(ggml_backend_t backend) { return device_name(backend->device); }

static void free_backend(ggml_backend_t backend) {
    ggml_backend_free(backend->context);
    free(backend);
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const struct ggml_tensor *node = ggml_graph_node(graph, i);
        matmuls += node->op == GGML_OP_MUL_MAT_ID && !ggml_is_empty(node);
    }
    return ggml_backend_graph_compute(backend->context, graph);
}

static void pass_event(ggml_backend_t backend, ggml_backend_event_t event) {}

static ggml_backend_t init_backend(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = "simulated GPU";
    ggml_backend_t backend = malloc(sizeof *backend);
    *backend = (struct ggml_backend){&guid,
                                     {.get_name = backend_name,
                                      .free = free_backend,
                                      .graph_compute = compute,
                                      .event_record = pass_event,
                                      .event_wait = pass_event},
                                     device,
                                     ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL)};
    ggml_backend_set_n_threads_t set_threads = ggml_backend_reg_get_proc_address(
        ggml_backend_get_device(backend->context)->reg, "ggml_backend_set_n_threads");
    set_threads(backend->context, 1);
    return backend;
}

static void memory(ggml_backend_dev_t device, size_t *available, size_t *total) {
    *available = *total = 1 << 30;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) {
    return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *props) {
    *props = (struct ggml_backend_dev_props){
        .name = device_name(device),
        .description = "simulated",
        .type = device_type(device),
        .caps = {.async = true, .host_buffer = true, .events = true, .mmap_support = true}};
    memory(device, &props->memory_free, &props->memory_total);
}

static ggml_backend_buffer_type_t own_type(ggml_backend_dev_t device) {
    return &types[device - devices];
}

static ggml_backend_buffer_type_t pinned_type(ggml_backend_dev_t device) { return &pinned; }

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node) { return true; }

static bool supports_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type == own_type(device);
}

static bool borrows(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    if (node->op == GGML_OP_GET_ROWS) return false;
    return node->ne[node->op == GGML_OP_MUL_MAT ? 1 : 2] >= LEAST_BATCH;
}

static ggml_backend_event_t new_event(ggml_backend_dev_t device) {
    static struct ggml_backend_event events[MOST_GPUS];
    events[device - devices].device = device;
    return &events[device - devices];
}

static void end_event(ggml_backend_dev_t device, ggml_backend_event_t event) {}

static const char *registry_name(ggml_backend_reg_t registry) { return "simulated"; }

static size_t device_count(ggml_backend_reg_t registry) {
    const char *count = getenv("SIMULATED_GPUS");
    return count && *count == '2' ? 2 : 1;
}

static ggml_backend_dev_t get_device(ggml_backend_reg_t registry, size_t index) {
    return &devices[index];
}

static void print_count(void) { fprintf(stderr, "simulated: matmuls=%d\n", matmuls); }

ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg registry = {.api_version = GGML_BACKEND_API_VERSION,
                                               .iface = {.get_name = registry_name,
                                                         .get_device_count = device_count,
                                                         .get_device = get_device}};
    for (int i = 0; i < MOST_GPUS; i++) {
        devices[i] = (struct ggml_backend_device){.iface = {.get_name = device_name,
                                                            .get_description = device_name,
                                                            .get_memory = memory,
                                                            .get_type = device_type,
                                                            .get_props = properties,
                                                            .init_backend = init_backend,
                                                            .get_buffer_type = own_type,
                                                            .get_host_buffer_type = pinned_type,
                                                            .supports_op = supports_op,
                                                            .supports_buft = supports_type,
                                                            .offload_op = borrows,
                                                            .event_new = new_event,
                                                            .event_free = end_event,
                                                            .event_synchronize = end_event},
                                                  .reg = &registry};
        types[i] = (struct ggml_backend_buffer_type){.iface = {.get_name = type_name,
                                                               .alloc_buffer = alloc_buffer,
                                                               .get_alignment = alignment,
                                                               .is_host = is_host},
                                                     .device = &devices[i]};
    }
    pinned = types[0];
    atexit(print_count);
    return &registry;
}
