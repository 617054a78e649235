#include "buffer.h"

#include "gpus.h"
#include "holding.h"
#include "host_cpu.h"
#include "log.h"
#include "streaming.h"
#include "system.h"
#include "trials.h"
#include <stdlib.h>

struct ggml_backend_buffer_type weights_buffer_type, packed_buffer_type;

/* One for each model, however many files it has. */
struct storage {
    struct model model;
    void *memory; /* unless it is pinned, takes room only where bytes have no file behind them */
    size_t size;
    ggml_backend_buffer_t pinned; /* the GPU's owner of that memory, or NULL */
    ggml_backend_buffer_t plain;  /* the same memory, as a buffer of the CPU's */
};

static void free_storage(struct storage *storage) {
    model_clear(&storage->model);
    pthread_mutex_destroy(&storage->model.lock);
    gguf_files_close(storage->model.files);
    ggml_backend_buffer_free(storage->plain);
    if (storage->pinned) ggml_backend_buffer_free(storage->pinned);
    else if (storage->memory) system_release(storage->memory, storage->size);
    free(storage);
}

static void free_buffer(ggml_backend_buffer_t buffer) {
    save_cache();
    free_storage(host_buffer_context(buffer));
}

static void *get_base(ggml_backend_buffer_t buffer) {
    return ((struct storage *)host_buffer_context(buffer))->memory;
}

/* ggml gives its callers no way to report a failure, and itself aborts when memory runs out. */
static void commit(const struct storage *storage, void *data, size_t bytes) {
    if (storage->pinned || system_commit(data, bytes)) return;
    log_line("out of memory for %zu bytes of weights", bytes);
    abort();
}

static enum ggml_status init_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor) {
    struct storage *storage = host_buffer_context(buffer);
    if (tensor->view_src) return GGML_STATUS_SUCCESS;
    if (role_of(tensor) == ROLE_NONE) {
        /* A LoRA adapter follows its base tensor here, and -ot can send anything. Hand it back. */
        tensor->buffer = storage->plain;
        commit(storage, tensor->data, ggml_nbytes(tensor));
        return GGML_STATUS_SUCCESS;
    }
    if (!storage->model.blocks && is_stack(role_of(tensor)))
        explain_holding(storage->model.holding, (int64_t)storage->size);
    return model_add(&storage->model, tensor) ? GGML_STATUS_SUCCESS : GGML_STATUS_ALLOC_FAILED;
}

static struct weights *weights_behind(const struct ggml_tensor *tensor) {
    return (tensor->view_src ? tensor->view_src : tensor)->extra;
}

/* Before a tensor is written: drops its packed form, and copies in the bytes that its file held. */
static void detach(const struct storage *storage, struct weights *weights) {
    weights_unpack(weights);
    if (!weights->origin.data) return;
    commit(storage, weights->room, weights->origin.bytes);
    weights->tensor->data = memcpy(weights->room, weights->origin.data, weights->origin.bytes);
    origin_release(&weights->origin);
    weights->origin = (struct origin){0};
}

/* Others read a host buffer's tensors at their address, so that becomes the file's own bytes. */
static void point_at_origin(struct weights *weights) {
    weights->tensor->data = (void *)weights->origin.data;
    weights->origin.stays = weights->model->holding != HOLD_PACKED;
    /* --mlock has made the host lock the room that they no longer need. */
    size_t page = system_page_bytes(), bytes = (size_t)weights->origin.bytes;
    size_t skipped = -(uintptr_t)weights->room % page;
    if (bytes < skipped + page) return;
    system_drop_pages((uint8_t *)weights->room + skipped, (bytes - skipped) / page * page);
}

static void set_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    struct storage *storage = host_buffer_context(buffer);
    struct weights *weights = weights_behind(tensor);
    detach(storage, weights);
    if (tensor == weights->tensor && size == ggml_nbytes(tensor) && !storage->pinned) {
        if (!storage->model.files) storage->model.files = gguf_files_open();
        weights->origin = origin_find(storage->model.files, tensor, data);
        if (weights->origin.data && ggml_backend_buffer_is_host(buffer)) point_at_origin(weights);
        if (weights->origin.data) return;
    }
    LOG_ONCE("%s is in no open file, so it and its like are held twice: as given, and packed",
             tensor->name);
    commit(storage, weights->room, ggml_nbytes(weights->tensor));
    memcpy((uint8_t *)weights->room + tensor->view_offs + offset, data, size);
}

static void get_tensor(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    (void)buffer;
    memcpy(data, stored_bytes(weights_behind(tensor)) + tensor->view_offs + offset, size);
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    struct storage *storage = host_buffer_context(buffer);
    for (struct weights *weights = storage->model.weights; weights; weights = weights->next)
        detach(storage, weights);
    commit(storage, storage->memory, storage->size);
    memset(storage->memory, value, storage->size);
}

/* A host that does not map its file reads straight into a host buffer. The GPU uploads from pinned
 * memory faster, and that is what the plain host would use. */
static bool allocate(struct storage *storage, bool pin) {
    ggml_backend_buffer_type_t pinned_type = pin ? gpu_pinned_type() : NULL;
    if (pinned_type) {
        storage->pinned = ggml_backend_buft_alloc_buffer(pinned_type, storage->size);
        if (!storage->pinned) return false;
        storage->memory = ggml_backend_buffer_get_base(storage->pinned);
    } else {
        storage->memory = system_reserve(storage->size);
        if (!storage->memory) return false;
        /* Tensors that come through set_tensor() from a file never need their room. */
        if ((pin || !storage->model.files) && !system_commit(storage->memory, storage->size))
            return false;
    }
    storage->plain = ggml_backend_cpu_buffer_from_ptr(storage->memory, storage->size);
    ggml_backend_buffer_set_usage(storage->plain, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    return true;
}

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    static const struct buffer_table table = {.free_buffer = free_buffer,
                                              .get_base = get_base,
                                              .init_tensor = init_tensor,
                                              .set_tensor = set_tensor,
                                              .get_tensor = get_tensor,
                                              .clear = clear};
    struct storage *storage = malloc(sizeof *storage);
    if (!storage) return NULL;
    struct trials trials = trials_take();
    *storage = (struct storage){.size = size,
                                .model = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                          .files = gguf_files_open(),
                                          .holding = choose_holding(&trials, (int64_t)size),
                                          .other_bytes = trials.other_bytes,
                                          .streams = will_stream(&trials)}};
    if (host_skipped_reading()) gguf_files_read_ahead(storage->model.files);
    bool mapped = gguf_files_mapped_by_host(storage->model.files);
    /* A mapped file costs no memory until it is read, so the GPU's cache can always have it. */
    bool host = has_gpu() && (mapped || storage->model.holding != HOLD_PACKED);
    type = host ? &weights_buffer_type : &packed_buffer_type;
    if (allocate(storage, host && !mapped)) return host_make_buffer(type, &table, storage, size);
    free_storage(storage);
    return NULL;
}

static const char *get_name(ggml_backend_buffer_type_t type) {
    (void)type;
    return "moekit";
}

static size_t get_alignment(ggml_backend_buffer_type_t type) {
    (void)type;
    return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
}

/* While the host only estimates memory, a tensor has a buffer but no data. */
static size_t get_alloc_size(ggml_backend_buffer_type_t type, const struct ggml_tensor *tensor) {
    (void)type;
    return tensor->buffer && !tensor->data ? (size_t)estimated_bytes(tensor) : ggml_nbytes(tensor);
}

static bool is_host(ggml_backend_buffer_type_t type) { return type == &weights_buffer_type; }

void buffer_types_make(ggml_backend_dev_t device) {
    static const struct buffer_type_table table = {.get_name = get_name,
                                                   .alloc_buffer = alloc_buffer,
                                                   .get_alignment = get_alignment,
                                                   .get_alloc_size = get_alloc_size,
                                                   .is_host = is_host};
    host_make_buffer_type(&weights_buffer_type, &table, device);
    host_make_buffer_type(&packed_buffer_type, &table, device);
}
