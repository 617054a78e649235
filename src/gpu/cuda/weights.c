/* Each expert is packed for the CPU, copied to a staging buffer, and repacked from there by a
 * kernel. So this back end needs to know the few compute layouts, and no file format. */
#include "gpu/cuda/weights.h"

#include "gpu/backend.h"
#include "gpu/cuda/layouts.h"
#include "threads/parallel.h"
#include <stdlib.h>

_Static_assert((int)MK_CUDA_ROUTED == MK_ROUTED && (int)MK_CUDA_SHARED == MK_SHARED,
               "kernels index the kinds of experts as a layer does");

/* These kernels have SwiGLU, its gpt-oss form and squared ReLU, and no step around the experts. */
static bool has_common_form(const moekit_layer *layer) {
    const moekit_layer_info *info = &layer->info;
    bool activates = info->gated ? info->activation <= MOEKIT_GPT_OSS_GLU
                                 : info->activation == MOEKIT_RELU_SQUARED;
    return activates && !info->limit_after_activation && !info->weight_on_input &&
           !info->has_router_norm && !layer->wrapped;
}

bool mk_cuda_supports(const moekit_layer *layer) {
    struct mk_device_layer *placed = layer->offloaded;
    if (!placed->device->cuda.usable[MK_CUDA_MMA] ||
        !mk_quantizes_activations(layer->settings.precision) || !has_common_form(layer))
        return false;
    for (int kind = 0; kind < MK_EXPERT_KINDS; kind++) {
        const struct mk_weights *router = mk_router_weights(layer, kind);
        struct mk_packed plan;
        if (mk_source_plan(&router->source, router->quantize, &plan) && plan.reordered)
            return false;
        if (!mk_cuda_plan_experts(layer, kind, &placed->cuda.kinds[kind])) return false;
        placed->cuda.kinds[kind].activation = mk_activation_of(layer, kind);
    }
    return true;
}

int64_t mk_cuda_expert_bytes(const moekit_layer *layer, int64_t expert) {
    (void)expert; /* all have one layout */
    const struct mk_cuda_experts *experts = &layer->offloaded->cuda.kinds[MK_ROUTED];
    return experts->up.expert_bytes + experts->down.expert_bytes;
}

struct job {
    const moekit_layer *layer;
    struct mk_stream on;
    int32_t *device_index; /* on the host; the shared expert's is last */
    struct mk_pages block; /* which is copied to `staging` */
    struct mk_buffer staging;
    pthread_mutex_t staging_lock;
};

static moekit_status stage(const struct job *job, const struct mk_weights *weights, int count,
                           moekit_error *error) {
    int64_t bytes = mk_gather_matrices(weights, count, job->block.data);
    return moekit_device_upload(job->on.device, NULL, job->staging.array, job->block.data, bytes,
                                error);
}

static moekit_status create_staging(struct job *job, moekit_error *error) {
    const struct mk_store *store = &job->layer->store;
    int64_t bytes = 0;
    for (int64_t i = 0; i < store->count; i += MK_PROJECTIONS)
        bytes =
            mk_max(bytes, mk_gather_matrices(&store->weights[i],
                                             (int)mk_min(MK_PROJECTIONS, store->count - i), NULL));
    MK_TRY(mk_pages_create(&job->block, bytes, "weights on their way to the device", error));
    return mk_buffer_create(job->on.device, &job->staging, bytes, "repacking a layer", error);
}

static moekit_status launch_pack(struct mk_stream on, const struct mk_cuda_pack *pack,
                                 moekit_error *error) {
    int64_t blocks = pack->to.row_tiles * MK_CUDA_PANELS / (MK_CUDA_TOKEN_THREADS / MK_GPU_LANES);
    return mk_launch(on,
                     (struct mk_launch){mk_kernel_pack_matrix, blocks, pack, sizeof *pack,
                                        .threads = MK_CUDA_TOKEN_THREADS},
                     error);
}

/* Makes the expert in `staging` number `index` of `to`. */
static moekit_status repack(struct mk_stream on, moekit_device_array staging,
                            const struct mk_cuda_experts *to, int32_t index, moekit_error *error) {
    const uint8_t *source = mk_cuda_address(staging);
    struct mk_cuda_pack up = {
        source, to->up.gated ? MOEKIT_GATE : MOEKIT_UP, MOEKIT_UP, to->up, index, true};
    struct mk_cuda_pack down = {source, MOEKIT_DOWN, MOEKIT_DOWN, to->down, index, false};
    MK_TRY(launch_pack(on, &up, error));
    return launch_pack(on, &down, error);
}

static moekit_status repack_expert(const struct job *job, int64_t expert,
                                   const struct mk_weights *packed, moekit_error *error) {
    MK_TRY(stage(job, packed, MK_PROJECTIONS, error));
    return repack(job->on, job->staging.array,
                  &job->layer->offloaded->cuda.kinds[expert == job->layer->info.experts],
                  job->device_index[expert], error);
}

/* Threads pack side by side, and take turns at the staging buffer. All use one stream, so a copy to
 * it waits for the kernels that read it last. */
static moekit_status send_experts(const void *context, struct mk_range range, moekit_error *error) {
    struct job *job = *(struct job *const *)context;
    struct mk_pages pages = {0};
    moekit_status status = MOEKIT_OK;
    for (int64_t e = range.begin; status == MOEKIT_OK && e < range.end; e++) {
        if (job->device_index[e] < 0) continue;
        struct mk_weights packed[MK_PROJECTIONS];
        status = mk_pack_copies(mk_expert_weights(job->layer, e, 0), MK_PROJECTIONS, packed, &pages,
                                error);
        pthread_mutex_lock(&job->staging_lock);
        if (status == MOEKIT_OK) status = repack_expert(job, e, packed, error);
        pthread_mutex_unlock(&job->staging_lock);
    }
    mk_pages_free(&pages);
    return status;
}

static moekit_status send_routers(const struct job *job, moekit_error *error) {
    const moekit_layer *layer = job->layer;
    const struct mk_weights *routers = mk_router_weights(layer, MK_ROUTED);
    int32_t experts = (int32_t)layer->info.experts;
    MK_TRY(stage(job, routers, MK_EXPERT_KINDS, error));
    for (int kind = 0; kind < MK_EXPERT_KINDS; kind++) {
        struct mk_cuda_pack_router pack = {
            mk_cuda_address(job->staging.array),
            kind,
            kind * experts,
            layer->offloaded->cuda.router,
            experts,
            (int32_t)mk_round_up(layer->info.hidden, MK_CUDA_K_BLOCK)};
        int64_t rows = routers[kind].source.matrix.rows;
        if (rows)
            MK_TRY(mk_launch(job->on,
                             (struct mk_launch){mk_kernel_pack_router, rows, &pack, sizeof pack,
                                                .threads = MK_CUDA_TOKEN_THREADS},
                             error));
    }
    return MOEKIT_OK;
}

/* How many bf16 it takes to hold each weight of the routers exactly. */
static int32_t router_terms(const moekit_layer *layer) {
    int64_t terms = 0;
    for (int kind = 0; kind < MK_EXPERT_KINDS; kind++) {
        const struct mk_weights *router = mk_router_weights(layer, kind);
        if (!mk_source_exists(&router->source)) continue;
        enum mk_values values =
            router->packed.factor == 1 ? router->packed.layout.values : MK_FLOAT32;
        terms = mk_max(terms, values == MK_BFLOAT16 ? 1 : values == MK_FLOAT16 ? 2 : 3);
    }
    return (int32_t)terms;
}

static moekit_device_array lay_out(const moekit_layer *layer, const struct mk_upload *upload,
                                   int64_t held, struct mk_cutter *cutter) {
    struct mk_cuda_weights *cuda = &layer->offloaded->cuda;
    int64_t rows = layer->info.experts + 1;
    mk_cut_tables(upload, cutter, &layer->offloaded->weights);
    cuda->router.term_count = router_terms(layer);
    int64_t terms =
        cuda->router.term_count * rows * mk_round_up(layer->info.hidden, MK_CUDA_K_BLOCK);
    cuda->router.terms = mk_cuda_address(mk_cut(cutter, terms * 2));
    cuda->router.bias = mk_cuda_address(mk_cut(cutter, rows * 4));
    for (int kind = 0; kind < MK_EXPERT_KINDS; kind++) {
        struct mk_cuda_experts *experts = &cuda->kinds[kind];
        int64_t count = kind == MK_SHARED ? 1 : held;
        experts->up.data = mk_cuda_address(mk_cut(cutter, count * experts->up.expert_bytes));
        experts->down.data = mk_cuda_address(mk_cut(cutter, count * experts->down.expert_bytes));
    }
    moekit_device_array device_index = mk_cut(cutter, layer->offloaded->split ? rows * 4 : 0);
    cuda->device_index = mk_cuda_address(device_index);
    return device_index;
}

static moekit_status send_all(struct job *job, const struct mk_upload *upload,
                              moekit_error *error) {
    const moekit_layer *layer = job->layer;
    struct mk_uploaded *uploaded = &layer->offloaded->weights;
    moekit_device *device = job->on.device;
    int64_t experts = layer->info.experts;
    if (!job->device_index) return mk_fail_memory(error, "the list of experts");
    MK_TRY(mk_check_uploadable(&layer->store, error));
    int32_t held = 0;
    for (int64_t e = 0; e < experts; e++) job->device_index[e] = upload->on_device[e] ? held++ : -1;
    job->device_index[experts] = layer->info.shared_intermediate_size ? 0 : -1;

    struct mk_cutter cutter = {0};
    lay_out(layer, upload, held, &cutter);
    MK_TRY(mk_buffer_create(device, &uploaded->buffer, cutter.used, upload->what, error));
    moekit_device_array index =
        lay_out(layer, upload, held, &(struct mk_cutter){.whole = uploaded->buffer.array});
    MK_TRY(moekit_device_upload(device, NULL, index, job->device_index,
                                index.memory ? experts * 4 : 0, error));
    MK_TRY(mk_upload_tables(device, upload, uploaded, error));
    MK_TRY(create_staging(job, error));
    MK_TRY(send_routers(job, error));
    MK_TRY(mk_parallel_try(upload->threads, experts + 1, send_experts, &job, error));
    return moekit_device_wait(device, NULL, error);
}

moekit_status mk_cuda_pack(const moekit_layer *layer, const struct mk_upload *upload,
                           moekit_error *error) {
    struct mk_device_layer *placed = layer->offloaded;
    struct job job = {layer,
                      {placed->device, NULL},
                      malloc((layer->info.experts + 1) * sizeof(int32_t)),
                      .staging_lock = PTHREAD_MUTEX_INITIALIZER};
    moekit_status status = send_all(&job, upload, error);
    if (status != MOEKIT_OK) mk_buffer_free(placed->device, &placed->weights.buffer);
    mk_buffer_free(placed->device, &job.staging);
    mk_pages_free(&job.block);
    pthread_mutex_destroy(&job.staging_lock);
    free(job.device_index);
    return status;
}

/* A layer's table gives each expert's slot. */
struct mk_slot_sizes mk_cuda_slot_sizes(const moekit_layer *layer) {
    int64_t block = mk_largest_block(layer);
    return (struct mk_slot_sizes){mk_cuda_expert_bytes(layer, 0), layer->info.experts * 4, block,
                                  block};
}

void mk_cuda_use_slots(const moekit_layer *layer, const struct mk_slot_view *view,
                       struct mk_cuda_experts *routed) {
    routed->up.data = mk_cuda_address(view->slots);
    routed->down.data = routed->up.data + layer->offloaded->cuda.kinds[MK_ROUTED].up.expert_bytes;
    routed->up.expert_bytes = routed->down.expert_bytes = view->slot_bytes;
}

moekit_status mk_cuda_fill_slot(const moekit_layer *layer, const struct mk_slot_fill *fill,
                                moekit_error *error) {
    struct mk_stream on = fill->on;
    struct mk_cuda_experts routed = layer->offloaded->cuda.kinds[MK_ROUTED];
    mk_cuda_use_slots(layer, &fill->view, &routed);
    MK_TRY(moekit_device_upload(on.device, on.stream, fill->staging, fill->block, fill->block_bytes,
                                error));
    MK_TRY(repack(on, fill->staging, &routed, fill->slot, error));
    memcpy(fill->block, &fill->slot, 4);
    return moekit_device_upload(on.device, on.stream,
                                mk_array_at(fill->view.table, (int64_t)fill->expert * 4),
                                fill->block, 4, error);
}
