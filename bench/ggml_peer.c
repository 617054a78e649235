#include "ggml_peer.h"

#include "ggml_layer.h"
#include "os/file.h"
#include <fcntl.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <gguf.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { TRIAL_TOKENS = 512 };

typedef struct ggml_tensor tensor;

struct variant {
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
    ggml_gallocr_t allocator;
    struct layer layers[PEER_MOST_LAYERS];
};

struct peer {
    struct mk_file file;
    uint8_t *mapping;
    struct gguf_context *gguf;
    struct ggml_context *shapes;
    ggml_backend_t backend;
    ggml_threadpool_t pool;
    struct layer_rule rule;
    int layers, variant_count;
    struct variant variants[PEER_MOST_VARIANTS];
};

static struct ggml_context *context_for(size_t tensors) {
    return ggml_init(
        (struct ggml_init_params){.mem_size = tensors * ggml_tensor_overhead(), .no_alloc = true});
}

/* NULL if the layer has no such weights. */
static tensor *shape_of(const struct peer *peer, int layer, enum weights weights) {
    char name[GGML_MAX_NAME];
    snprintf(name, sizeof name, "blk.%d.%s", layer, weights_names[weights]);
    return ggml_get_tensor(peer->shapes, name);
}

/* Asks as llama.cpp does: with a trial matmul whose weights claim to lie in such a buffer. */
static bool takes_matrix(const struct peer *peer, ggml_backend_buffer_type_t type,
                         const tensor *shape) {
    struct ggml_context *context = context_for(4);
    tensor *weights = ggml_dup_tensor(context, shape);
    weights->buffer = ggml_backend_buft_alloc_buffer(type, 0);
    int64_t columns = shape->ne[0];
    int64_t top_k = peer->rule.top_k;
    tensor *product =
        shape->ne[2] == 1
            ? ggml_mul_mat(context, weights,
                           ggml_new_tensor_2d(context, GGML_TYPE_F32, columns, TRIAL_TOKENS))
            : ggml_mul_mat_id(
                  context, weights,
                  ggml_new_tensor_3d(context, GGML_TYPE_F32, columns, top_k, TRIAL_TOKENS),
                  ggml_new_tensor_2d(context, GGML_TYPE_I32, top_k, TRIAL_TOKENS));
    bool taken = ggml_backend_supports_op(peer->backend, product);
    ggml_backend_buffer_free(weights->buffer);
    ggml_free(context);
    return taken;
}

static size_t offset_of(const struct peer *peer, const tensor *weights) {
    return gguf_get_data_offset(peer->gguf) +
           gguf_get_tensor_offset(peer->gguf, gguf_find_tensor(peer->gguf, weights->name));
}

static moekit_status read_tensor(const struct peer *peer, tensor *weights, moekit_error *error) {
    size_t bytes = ggml_nbytes(weights);
    size_t offset = offset_of(peer, weights);
    void *data = malloc(bytes);
    if (!data) return mk_fail_memory(error, weights->name);
    moekit_status status = mk_file_read(&peer->file, (int64_t)offset, (int64_t)bytes, data, error);
    if (status == MOEKIT_OK) ggml_backend_tensor_set(weights, data, 0, bytes);
    free(data);
    return status;
}

/* llama.cpp puts a matrix into the first buffer type that takes it, so a variant borrows the rest
 * from the one before. The last can then have AMX for dense matrices beside repacked experts. */
static moekit_status add_variant(struct peer *peer, ggml_backend_buffer_type_t type,
                                 moekit_error *error) {
    struct variant *variant = &peer->variants[peer->variant_count];
    bool first = peer->variant_count == 0;
    struct ggml_context *context = context_for((size_t)peer->layers * WEIGHTS);
    for (int layer = 0; layer < peer->layers; layer++)
        for (int m = 0; m < WEIGHTS; m++) {
            const tensor *shape = shape_of(peer, layer, m);
            if (!shape) continue;
            tensor *earlier = first ? NULL : variant[-1].layers[layer].weights[m];
            bool own = first || (m < ROUTER && earlier->buffer == peer->variants[0].buffer &&
                                 takes_matrix(peer, type, shape));
            variant->layers[layer].weights[m] =
                own ? ggml_set_name(ggml_dup_tensor(context, shape), shape->name) : earlier;
        }
    if (!ggml_get_first_tensor(context)) {
        ggml_free(context);
        return MOEKIT_OK;
    }
    peer->variant_count++;
    variant->context = context;
    variant->buffer = ggml_backend_alloc_ctx_tensors_from_buft(context, type);
    if (!variant->buffer) return mk_fail_memory(error, "ggml's weights");
    ggml_backend_buffer_set_usage(variant->buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    for (tensor *t = ggml_get_first_tensor(context); t; t = ggml_get_next_tensor(context, t))
        MK_TRY(read_tensor(peer, t, error));
    return MOEKIT_OK;
}

static void print_errors_only(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static void *cpu_function(const char *name) {
    return ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), name);
}

static moekit_status open_header(const char *path, int threads, struct peer **opened,
                                 moekit_error *error) {
    struct peer *peer = *opened = calloc(1, sizeof *peer);
    if (!peer) return mk_fail_memory(error, "the peer");
    ggml_log_set(print_errors_only, NULL);
    MK_TRY(mk_file_open(&peer->file, path, error));
    peer->gguf = gguf_init_from_file(
        path, (struct gguf_init_params){.no_alloc = true, .ctx = &peer->shapes});
    if (!peer->gguf) return mk_fail(error, MOEKIT_ERR_FORMAT, "ggml cannot read %s", path);
    MK_TRY(read_layer_rule(peer->gguf, &peer->rule, error));
    while (peer->layers < PEER_MOST_LAYERS && shape_of(peer, peer->layers, ROUTER)) peer->layers++;

    struct ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    peer->pool = ggml_threadpool_new(&pool);
    peer->backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(peer->backend, threads);
    ggml_backend_cpu_set_threadpool(peer->backend, peer->pool);
    return MOEKIT_OK;
}

moekit_status open_mapped_ggml(const char *path, int threads, int advice, struct peer **opened,
                               moekit_error *error) {
    MK_TRY(open_header(path, threads, opened, error));
    struct peer *peer = *opened;
    posix_fadvise(peer->file.descriptor, 0, 0, advice);
    void *mapping = mmap(NULL, peer->file.bytes, PROT_READ, MAP_SHARED, peer->file.descriptor, 0);
    if (mapping == MAP_FAILED) return mk_fail_memory(error, "a mapping");
    peer->mapping = mapping;
    struct variant *variant = &peer->variants[peer->variant_count++];
    variant->buffer = ggml_backend_cpu_buffer_from_ptr(mapping, peer->file.bytes);
    for (int i = 0; i < peer->layers * WEIGHTS; i++) {
        tensor *weights = shape_of(peer, i / WEIGHTS, i % WEIGHTS);
        variant->layers[i / WEIGHTS].weights[i % WEIGHTS] = weights;
        if (weights)
            ggml_backend_tensor_alloc(variant->buffer, weights,
                                      peer->mapping + offset_of(peer, weights));
    }
    return MOEKIT_OK;
}

static moekit_status peer_open(const char *path, int threads, struct peer **opened,
                               moekit_error *error) {
    MK_TRY(open_header(path, threads, opened, error));
    struct peer *peer = *opened;
    MK_TRY(add_variant(peer, ggml_backend_cpu_buffer_type(), error));
    ggml_backend_dev_get_extra_bufts_t list_types =
        cpu_function("ggml_backend_dev_get_extra_bufts");
    ggml_backend_buffer_type_t *type = list_types(ggml_backend_get_device(peer->backend));
    for (; *type && peer->variant_count < PEER_MOST_VARIANTS; type++)
        MK_TRY(add_variant(peer, *type, error));
    return MOEKIT_OK;
}

static void free_graphs(struct variant *variant) {
    for (int i = 0; i < PEER_MOST_LAYERS; i++) ggml_free(variant->layers[i].context);
    ggml_gallocr_free(variant->allocator);
}

static moekit_status peer_set_tokens(struct peer *peer, int64_t tokens, moekit_error *error) {
    for (int v = 0; v < peer->variant_count; v++) {
        struct variant *variant = &peer->variants[v];
        free_graphs(variant);
        /* All layers have one shape, so they share one buffer of activations, as in llama.cpp. */
        variant->allocator = ggml_gallocr_new(ggml_backend_cpu_buffer_type());
        bool allocated = true;
        for (int i = 0; i < peer->layers; i++) {
            build_graph(&variant->layers[i], &peer->rule, tokens);
            allocated &= ggml_gallocr_alloc_graph(variant->allocator, variant->layers[i].graph);
        }
        if (!allocated) return mk_fail_memory(error, "ggml's activations");
    }
    return MOEKIT_OK;
}

static int peer_variant_count(const struct peer *peer) { return peer->variant_count; }

static float *peer_input(const struct peer *peer, int variant, int layer) {
    return peer->variants[variant].layers[layer].x->data;
}

static const float *peer_output(const struct peer *peer, int variant, int layer) {
    return peer->variants[variant].layers[layer].y->data;
}

static moekit_status peer_forward(const struct peer *peer, int variant, int layer,
                                  moekit_error *error) {
    enum ggml_status status =
        ggml_backend_graph_compute(peer->backend, peer->variants[variant].layers[layer].graph);
    if (status == GGML_STATUS_SUCCESS) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "ggml failed: %s", ggml_status_to_string(status));
}

static void peer_describe(char *text, size_t size) {
    ggml_backend_get_features_t list_features = cpu_function("ggml_backend_get_features");
    snprintf(text, size, "%s, built with", ggml_version());
    for (struct ggml_backend_feature *f = list_features(ggml_backend_cpu_reg()); f->name; f++)
        snprintf(text + strlen(text), size - strlen(text), " %s", f->name);
}

static void peer_close(struct peer *peer) {
    if (!peer) return;
    for (int v = 0; v < peer->variant_count; v++) {
        free_graphs(&peer->variants[v]);
        ggml_backend_buffer_free(peer->variants[v].buffer);
        ggml_free(peer->variants[v].context);
    }
    ggml_backend_free(peer->backend);
    ggml_threadpool_free(peer->pool);
    ggml_free(peer->shapes);
    gguf_free(peer->gguf);
    if (peer->mapping) {
        munmap(peer->mapping, peer->file.bytes);
        posix_fadvise(peer->file.descriptor, 0, 0, POSIX_FADV_DONTNEED);
    }
    mk_file_close(&peer->file);
    free(peer);
}

const struct peer_engine ggml_engine = {
    "ggml",          peer_describe, peer_open,   peer_close,   peer_variant_count,
    peer_set_tokens, peer_input,    peer_output, peer_forward,
};
