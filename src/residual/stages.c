/* The public calls, for either kind of residual. */
#include "base/sized.h"
#include "base/vectors.h"
#include "experts/permute.h"
#include "layer/layer.h"
#include "layer/routing_spec.h"
#include "ops/norm.h"
#include "residual/residual.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"

static moekit_status check_streams(const moekit_residual *residual, const float *streams,
                                   int64_t tokens, moekit_error *error) {
    MK_REQUIRE(residual, error);
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, streams, error);
    return MOEKIT_OK;
}

static int64_t chunk_of(const moekit_residual *residual, int64_t tokens) {
    return mk_chunk_tokens(tokens, mk_streams_size(residual) * (int64_t)sizeof(float));
}

moekit_status mk_check_carried(const moekit_residual *residual, const void *carried,
                               moekit_error *error) {
    if (residual->info.needs_pre && !carried)
        return mk_fail(
            error, MOEKIT_ERR_ARGUMENT,
            "this model mixes its streams by weights (pre) from the sublayer before, so the "
            "streams alone do not give the result: pass them to moekit_residual_read()");
    return MOEKIT_OK;
}

static int threads_of(const moekit_residual *residual, const moekit_workspace *workspace) {
    return mk_workspace_threads(workspace, residual->settings.threads);
}

static moekit_status read_chunk(void *context, moekit_error *error) {
    const struct mk_residual_read *read = context;
    return read->residual->rule->read(read, error);
}

moekit_status moekit_residual_read(const moekit_residual *residual, moekit_workspace *workspace,
                                   const float *streams, const float *carried, int64_t tokens,
                                   float *x, float *gates, moekit_error *error) {
    MK_TRY(check_streams(residual, streams, tokens, error));
    MK_REQUIRE(workspace, error);
    MK_REQUIRE_IF(tokens, x, error);
    MK_REQUIRE_IF(tokens, gates, error);
    const moekit_residual_info *info = &residual->info;
    MK_TRY(mk_check_carried(residual, carried, error));
    if (residual->offloaded)
        return mk_offload_of(residual->settings.device)
            ->read(residual, workspace, streams, carried, tokens, x, gates, error);
    int64_t width = mk_streams_size(residual);
    int64_t chunk = chunk_of(residual, tokens);
    for (int64_t done = 0; done < tokens; done += chunk) {
        MK_TRY(mk_check_interrupt(error));
        struct mk_residual_read read = {residual,
                                        workspace,
                                        threads_of(residual, workspace),
                                        streams + done * width,
                                        carried ? carried + done * mk_carried_size(residual) : NULL,
                                        mk_min(chunk, tokens - done),
                                        x + done * info->hidden,
                                        gates + done * info->gates};
        MK_TRY(mk_parallel_region(read.threads, read_chunk, &read, error));
    }
    return MOEKIT_OK;
}

void mk_norm_streams(const moekit_residual *residual, const float *streams, const float *weight,
                     float *normed) {
    int64_t hidden = residual->info.hidden;
    for (int64_t at = 0; at < mk_streams_size(residual); at += hidden)
        mk_rms_norm(streams + at, weight + at, hidden, residual->spec.epsilon, normed + at);
}

/* The steps after the experts: combining, writing and the next norm. They run one token at a time,
 * and each runs only if its input is given. */
struct tail {
    const moekit_residual *residual;
    const moekit_expert_outputs *outputs;
    struct mk_combination combination;
    int threads;
    float *combined; /* a row for each thread */
    const float *y, *gates, *norm_weight;
    float *streams, *normed;
};

static const float *combine(const struct tail *tail, int64_t token, int thread) {
    const moekit_expert_outputs *outputs = tail->outputs;
    int64_t hidden = tail->residual->info.hidden;
    float *y = tail->combined + thread * hidden;
    mk_combine_token(&tail->combination, token, y);
    if (outputs->shared)
        mk_add_scaled(y, outputs->shared_weights ? outputs->shared_weights[token] : 1,
                      outputs->shared + token * hidden, hidden);
    return y;
}

static void run_tail(const void *context, struct mk_range tokens) {
    const struct tail *tail = context;
    const moekit_residual *residual = tail->residual;
    const moekit_residual_info *info = &residual->info;
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        int64_t at = t * mk_streams_size(residual);
        if (tail->gates)
            residual->rule->write_token(
                info, tail->y ? tail->y + t * info->hidden : combine(tail, t, tokens.thread),
                tail->gates + t * info->gates, tail->streams + at);
        if (tail->norm_weight)
            mk_norm_streams(residual, tail->streams + at, tail->norm_weight, tail->normed + at);
    }
}

moekit_status moekit_residual_write(const moekit_residual *residual, const float *y,
                                    const float *gates, int64_t tokens, float *streams,
                                    moekit_error *error) {
    MK_TRY(check_streams(residual, streams, tokens, error));
    MK_REQUIRE_IF(tokens, y, error);
    MK_REQUIRE_IF(tokens, gates, error);
    mk_parallel(residual->settings.threads, tokens, run_tail,
                &(struct tail){residual, .y = y, .gates = gates, .streams = streams});
    return MOEKIT_OK;
}

moekit_status moekit_residual_norm(const moekit_residual *residual, const float *streams,
                                   const float *weight, int64_t tokens, float *normed,
                                   moekit_error *error) {
    MK_TRY(check_streams(residual, streams, tokens, error));
    MK_REQUIRE(weight, error);
    MK_REQUIRE_IF(tokens, normed, error);
    mk_parallel(residual->settings.threads, tokens, run_tail,
                &(struct tail){residual, .norm_weight = weight, .streams = (float *)streams,
                               .normed = normed});
    return MOEKIT_OK;
}

static void carve_tail(void *object, struct mk_arena *arena) {
    struct tail *tail = object;
    tail->combined = MK_TAKE(arena, float, tail->threads * tail->residual->info.hidden);
}

moekit_status moekit_residual_combine(const moekit_residual *residual, moekit_workspace *workspace,
                                      const moekit_expert_outputs *outputs, const float *gates,
                                      int64_t tokens, float *streams, const float *next_weight,
                                      float *next_normed, moekit_error *error) {
    MK_TRY(check_streams(residual, streams, tokens, error));
    MK_REQUIRE(workspace, error);
    MK_REQUIRE_IF(tokens, gates, error);
    MK_REQUIRE_IF(next_weight ? tokens : 0, next_normed, error);
    moekit_expert_outputs given;
    MK_TRY(mk_sized_read(&given, sizeof given, outputs, "outputs", error));
    struct tail tail = {residual,
                        &given,
                        {given.rows, given.row_count, residual->info.hidden, given.positions,
                         given.weights, tokens, given.top_k},
                        threads_of(residual, workspace),
                        .gates = gates,
                        .norm_weight = next_weight,
                        .streams = streams,
                        .normed = next_normed};
    MK_TRY(mk_check_combination(&tail.combination, error));
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_RESIDUAL], carve_tail, &tail, error));
    mk_parallel(tail.threads, tokens, run_tail, &tail);
    return MOEKIT_OK;
}

struct around {
    const moekit_residual_info *info;
    int64_t tokens;
    float *x, *gates;
};

static void carve_around(void *object, struct mk_arena *arena) {
    struct around *around = object;
    around->x = MK_TAKE(arena, float, around->tokens * around->info->hidden);
    around->gates = MK_TAKE(arena, float, around->tokens * around->info->gates);
}

moekit_status moekit_residual_forward(const moekit_residual *residual, const moekit_layer *layer,
                                      moekit_workspace *workspace, float *streams,
                                      const int32_t *token_ids, int64_t tokens,
                                      moekit_error *error) {
    MK_TRY(check_streams(residual, streams, tokens, error));
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_equal("the layer's hidden size", layer->info.hidden, "a stream's",
                          residual->info.hidden, error));
    MK_TRY(mk_check_token_ids(&layer->routing, token_ids, tokens, error));
    if (layer->offloaded && layer->settings.device == residual->settings.device) {
        moekit_device_call call = mk_host_call(streams, token_ids, tokens, NULL);
        call.residual = residual;
        return mk_layer_offload(layer)->forward(layer, workspace, &call, error);
    }
    int64_t token_bytes = mk_streams_size(residual) * (int64_t)sizeof(float);
    struct around around = {&residual->info, .tokens = mk_layer_chunk(layer, tokens, token_bytes)};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_STREAMS], carve_around, &around, error));
    for (int64_t done = 0; done < tokens; done += around.tokens) {
        int64_t count = mk_min(around.tokens, tokens - done);
        float *chunk = streams + done * mk_streams_size(residual);
        MK_TRY(moekit_residual_read(residual, workspace, chunk, NULL, count, around.x, around.gates,
                                    error));
        MK_TRY(moekit_forward(layer, workspace, around.x, token_ids ? token_ids + done : NULL,
                              count, around.x, error));
        mk_parallel(
            threads_of(residual, workspace), count, run_tail,
            &(struct tail){residual, .y = around.x, .gates = around.gates, .streams = chunk});
    }
    return MOEKIT_OK;
}
