#include "buffer.h"

#include "log.h"
#include "streaming.h"
#include <stdlib.h>
#include <sys/mman.h>

/* One for each model, however many files it has. */
struct storage {
    struct model model;
    void *memory;                /* takes room only where bytes have no file behind them */
    ggml_backend_buffer_t plain; /* the same memory, as a buffer of the CPU's */
};

static void free_buffer(ggml_backend_buffer_t buffer) {
    struct storage *storage = buffer->context;
    save_cache();
    model_clear(&storage->model);
    pthread_mutex_destroy(&storage->model.lock);
    gguf_files_close(storage->model.files);
    ggml_backend_buffer_free(storage->plain);
    munmap(storage->memory, buffer->size);
    free(storage);
}

static void *get_base(ggml_backend_buffer_t buffer) {
    return ((struct storage *)buffer->context)->memory;
}

static enum ggml_status init_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor) {
    struct storage *storage = buffer->context;
    if (tensor->view_src) return GGML_STATUS_SUCCESS;
    if (role_of(tensor) != ROLE_NONE)
        return model_add(&storage->model, tensor) ? GGML_STATUS_SUCCESS : GGML_STATUS_ALLOC_FAILED;
    /* A LoRA adapter follows its base tensor here, and -ot can send anything. Hand it back. */
    tensor->buffer = storage->plain;
    return GGML_STATUS_SUCCESS;
}

static struct weights *weights_behind(const struct ggml_tensor *tensor) {
    return (tensor->view_src ? tensor->view_src : tensor)->extra;
}

/* Before a tensor is written: drops its packed form, and copies in the bytes that its file held. */
static void detach(struct weights *weights) {
    weights_unpack(weights);
    if (!weights->origin.data) return;
    memcpy(weights->tensor->data, weights->origin.data, weights->origin.bytes);
    origin_release(&weights->origin);
    weights->origin = (struct origin){0};
}

static void set_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    struct storage *storage = buffer->context;
    struct weights *weights = weights_behind(tensor);
    detach(weights);
    if (tensor == weights->tensor && size == ggml_nbytes(tensor)) {
        if (!storage->model.files) storage->model.files = gguf_files_open();
        weights->origin = origin_find(storage->model.files, tensor, data);
        if (weights->origin.data) return;
    }
    LOG_ONCE("%s is in no open file, so it and its like are held twice: as given, and packed",
             tensor->name);
    memcpy((uint8_t *)tensor->data + offset, data, size);
}

static void get_tensor(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    (void)buffer;
    memcpy(data, stored_bytes(weights_behind(tensor)) + tensor->view_offs + offset, size);
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    struct storage *storage = buffer->context;
    for (struct weights *weights = storage->model.weights; weights; weights = weights->next)
        detach(weights);
    memset(storage->memory, value, buffer->size);
}

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    static const struct ggml_backend_buffer_i interface = {.free_buffer = free_buffer,
                                                           .get_base = get_base,
                                                           .init_tensor = init_tensor,
                                                           .set_tensor = set_tensor,
                                                           .get_tensor = get_tensor,
                                                           .clear = clear};
    struct storage *storage = malloc(sizeof *storage);
    if (!storage) return NULL;
    *storage = (struct storage){.model.lock = PTHREAD_MUTEX_INITIALIZER,
                                .memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)};
    if (storage->memory == MAP_FAILED) {
        free(storage);
        return NULL;
    }
    storage->plain = ggml_backend_cpu_buffer_from_ptr(storage->memory, size);
    ggml_backend_buffer_set_usage(storage->plain, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    return ggml_backend_buffer_init(type, interface, storage, size);
}

static const char *get_name(ggml_backend_buffer_type_t type) {
    (void)type;
    return "moekit";
}

static size_t get_alignment(ggml_backend_buffer_type_t type) {
    (void)type;
    return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
}

struct ggml_backend_buffer_type weights_buffer_type = {
    .iface = {.get_name = get_name, .alloc_buffer = alloc_buffer, .get_alignment = get_alignment}};
