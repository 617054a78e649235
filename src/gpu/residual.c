#include "gpu/residual.h"

#include "gpu/scratch.h"
#include "gpu/staging.h"
#include "gpu/upload.h"
#include <stdlib.h>

_Static_assert(MK_GPU_MAX_STREAMS == MOEKIT_MAX_STREAMS, "kernels hold a token's gates");

enum { NORM, MIX_BASE, MIX_SCALE }; /* its tables */

struct mk_device_residual {
    moekit_device *device;
    struct mk_uploaded weights;
    int64_t rank;
};

static bool is_gated(const moekit_residual *residual) {
    return residual->info.kind == MOEKIT_RESIDUAL_GATED;
}

moekit_status mk_adopt_residual(moekit_residual *residual, moekit_error *error) {
    struct mk_device_residual *placed = residual->offloaded = calloc(1, sizeof *placed);
    if (!placed) return mk_fail_memory(error, "a residual");
    placed->device = mk_device_retain(residual->settings.device);
    placed->rank = residual->store.weights[MK_RESIDUAL_DOWN].source.matrix.rows;
    int64_t norm = is_gated(residual) ? mk_streams_size(residual) : residual->info.hidden;
    float *const *vectors = residual->vectors;
    struct mk_upload upload = {
        &residual->store,
        .first_loaded = residual->store.count,
        .tables = {[NORM] = {vectors[MK_RESIDUAL_NORM], norm * 4},
                   [MIX_BASE] = {vectors[MK_RESIDUAL_MIX_BASE], residual->info.gates * 4},
                   [MIX_SCALE] = {vectors[MK_RESIDUAL_MIX_SCALE], 3 * sizeof(float)}},
        .threads = residual->settings.threads,
        .what = "a residual",
    };
    return mk_upload(placed->device, &upload, &placed->weights, error);
}

void mk_release_residual(moekit_residual *residual) {
    struct mk_device_residual *placed = residual->offloaded;
    mk_buffer_free(placed->device, &placed->weights.buffer);
    moekit_device_close(placed->device);
    free(placed);
}

struct mk_gpu_streams mk_streams_of(const moekit_residual *residual) {
    const moekit_residual_info *info = &residual->info;
    return (struct mk_gpu_streams){(int32_t)info->streams,
                                   (int32_t)info->hidden,
                                   (int32_t)info->gates,
                                   !is_gated(residual),
                                   (int32_t)residual->spec.iterations,
                                   residual->spec.epsilon,
                                   residual->spec.sinkhorn_epsilon};
}

struct mk_device_reading mk_cut_reading(const moekit_residual *residual, int64_t tokens,
                                        struct mk_cutter *cutter) {
    int64_t width = mk_streams_size(residual);
    struct mk_device_reading reading;
    reading.normed = mk_cut_rows(cutter, tokens, width, MK_GPU_NO_NARROW, true);
    reading.low = mk_cut_rows(cutter, tokens, residual->offloaded->rank, MK_GPU_NO_NARROW, true);
    reading.gated_streams = mk_cut(cutter, is_gated(residual) ? tokens * width * 4 : 0);
    return reading;
}

/* Gated: each stream alone, with its weight. Sinkhorn: all as one, with none. */
static moekit_status norm(struct mk_stream on, const moekit_residual *residual,
                          moekit_device_array streams, int64_t tokens,
                          const struct mk_device_rows *normed, moekit_error *error) {
    bool gated = is_gated(residual);
    int32_t runs = gated ? (int32_t)residual->info.streams : 1;
    struct mk_gpu_norm a = {runs, normed->columns / runs, normed->kblocks * MK_KBLOCK,
                            residual->spec.epsilon};
    return MK_LAUNCH(on, mk_kernel_norm_streams, tokens * runs, a, error, streams,
                     gated ? residual->offloaded->weights.tables[NORM] : MK_NO_ARRAY,
                     normed->floats);
}

moekit_status mk_read_streams(struct mk_stream on, const moekit_residual *residual,
                              const struct mk_device_reading *reading, moekit_device_array streams,
                              moekit_device_array carried, int64_t tokens, moekit_device_array x,
                              moekit_device_array gates, moekit_error *error) {
    static const struct mk_target none = {0};
    const struct mk_device_rows *normed = &reading->normed;
    const moekit_device_array *tables = residual->offloaded->weights.tables;
    moekit_device_array weights = residual->offloaded->weights.buffer.array;
    struct mk_gpu_streams a = mk_streams_of(residual);
    MK_TRY(!a.sinkhorn && carried.memory
               ? mk_prepare_rows(on, carried, MK_GPU_TYPE_F32, tokens, normed, MK_NO_ARRAY, error)
               : norm(on, residual, streams, tokens, normed, error));
    if (a.sinkhorn) {
        struct mk_target mix = {MK_RESIDUAL_MIX, a.gates, MK_GPU_AS_IT_IS, 1, gates};
        MK_TRY(mk_plain_matmul(on, weights, normed, tokens, mix, none, NULL, error));
        return MK_LAUNCH(on, mk_kernel_mix_streams, tokens, a, error, streams, carried,
                         tables[MIX_SCALE], tables[MIX_BASE], tables[NORM], gates, x);
    }
    float count = (float)a.streams;
    const struct mk_device_rows *low = &reading->low;
    struct mk_target down = {MK_RESIDUAL_DOWN, low->kblocks * MK_KBLOCK, MK_GPU_SILU, count,
                             low->floats};
    struct mk_target inject = {MK_RESIDUAL_INJECT, a.gates, MK_GPU_TWICE_SIGMOID, count, gates};
    struct mk_target up = {MK_RESIDUAL_UP, normed->columns, MK_GPU_SIGMOID_TIMES, 1,
                           reading->gated_streams};
    MK_TRY(mk_plain_matmul(on, weights, normed, tokens, down, inject, NULL, error));
    MK_TRY(mk_plain_matmul(on, weights, low, tokens, up, none, normed, error));
    return MK_LAUNCH(on, mk_kernel_average_streams, tokens, a, error, reading->gated_streams, x);
}

enum { STREAMS, CARRIED, X, GATES, ARGUMENTS };

struct host_read {
    const moekit_residual *residual;
    struct mk_arguments arguments;
    struct mk_device_reading reading;
};

static void cut_host_read(void *object, int64_t tokens, struct mk_cutter *cutter) {
    struct host_read *read = object;
    mk_arguments_cut(&read->arguments, tokens, cutter);
    read->reading = mk_cut_reading(read->residual, tokens, cutter);
}

moekit_status mk_read_host_streams(const moekit_residual *residual, moekit_workspace *workspace,
                                   const float *streams, const float *carried, int64_t tokens,
                                   float *x, float *gates, moekit_error *error) {
    if (tokens == 0) return MOEKIT_OK;
    struct mk_stream on = {residual->offloaded->device, NULL};
    struct mk_argument list[ARGUMENTS] = {
        [STREAMS] = {mk_host_array(streams), mk_streams_size(residual) * 4, .flow = MK_IN},
        [CARRIED] = {mk_host_array(carried), mk_carried_size(residual) * 4, .flow = MK_IN},
        [X] = {mk_host_array(x), residual->info.hidden * 4, .flow = MK_OUT},
        [GATES] = {mk_host_array(gates), residual->info.gates * 4, .flow = MK_OUT},
    };
    struct host_read read = {residual, .arguments = {on, true, list, ARGUMENTS}};
    int64_t chunk = mk_device_chunk(cut_host_read, &read, tokens);
    MK_TRY(mk_device_carve(workspace, on, false, cut_host_read, &read, chunk, error));
    for (int64_t done = 0; done < tokens; done += chunk) {
        int64_t count = mk_min(chunk, tokens - done);
        MK_TRY(mk_arguments_begin(&read.arguments, done, count, error));
        MK_TRY(mk_read_streams(on, residual, &read.reading, list[STREAMS].now, list[CARRIED].now,
                               count, list[X].now, list[GATES].now, error));
        MK_TRY(mk_arguments_end(&read.arguments, done, count, error));
    }
    return MOEKIT_OK;
}
