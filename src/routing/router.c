/* The routing stage: computes the logits of a chunk of tokens, and routes the tokens in
 * parallel. */
#include "routing/router.h"
#include "base/sized.h"
#include "base/vectors.h"
#include "layer/layer.h"
#include "matmul/matmul.h"
#include "matmul/unpack.h"
#include "routing/resident_rule.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"

struct job {
    const moekit_routing *routing;
    const moekit_layer *layer; /* computes the logits from x; NULL if they are given */
    const float *input;        /* x, or the logits */
    const int32_t *token_ids;
    int64_t tokens;
    int32_t *ids;
    float *weights;
    bool applies_rule;
    moekit_resident_rule rule;
    float *kept_logits; /* gets the logits of all tokens; may be NULL */

    int threads;
    int64_t chunk, first; /* the chunk size, and the current chunk's first token */
    const float *logits;  /* of the current chunk */
    float *own_logits, *scratch;
    bool *own_resident;
    struct mk_token_stats *token_stats;
};

static void carve(void *object, struct mk_arena *arena) {
    struct job *job = object;
    int64_t experts = job->routing->experts;
    job->own_logits = MK_TAKE(arena, float, job->layer ? job->chunk *experts : 0);
    job->scratch = MK_TAKE(arena, float, job->threads *mk_route_scratch(job->routing));
    job->own_resident = MK_TAKE(arena, bool, experts);
    job->token_stats = MK_TAKE(arena, struct mk_token_stats, job->chunk);
}

static void route_tokens(const void *context, struct mk_range range) {
    const struct job *job = context;
    const moekit_routing *routing = job->routing;
    static const moekit_resident_rule plain = {0};
    float *scratch = job->scratch + range.thread * mk_route_scratch(routing);
    for (int64_t i = range.begin; i < range.end; i++) {
        int64_t t = job->first + i;
        int32_t *ids = job->ids + t * routing->top_k;
        float *weights = job->weights + t * routing->top_k;
        mk_route_token(routing, job->logits + i * routing->experts,
                       job->token_ids ? job->token_ids[t] : 0, scratch, ids, weights);
        bool in_tail = job->tokens - t <= job->rule.exact_tail;
        if (job->applies_rule)
            job->token_stats[i] = mk_apply_resident_rule(routing, in_tail ? &plain : &job->rule,
                                                         scratch, ids, weights);
    }
}

static moekit_status route_on_device(const struct job *job, moekit_workspace *workspace,
                                     moekit_routing_stats *routing_stats, moekit_error *error) {
    moekit_device_call call = mk_host_call(job->input, job->token_ids, job->tokens, NULL);
    call.ids = mk_host_array(job->ids);
    call.weights = mk_host_array(job->weights);
    call.rule = job->applies_rule ? &job->rule : NULL;
    call.routing_stats = routing_stats;
    return mk_layer_offload(job->layer)->forward(job->layer, workspace, &call, error);
}

static moekit_status run(struct job *job, moekit_workspace *workspace,
                         moekit_routing_stats *routing_stats, moekit_error *error) {
    const moekit_layer *layer = job->layer;
    int64_t experts = job->routing->experts;
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(job->tokens, error));
    int32_t *ids = job->ids;
    float *weights = job->weights;
    MK_REQUIRE_IF(job->tokens, ids, error);
    MK_REQUIRE_IF(job->tokens, weights, error);
    MK_TRY(mk_check_token_ids(job->routing, job->token_ids, job->tokens, error));
    /* A tape keeps the logits, and its whole pass runs on the CPU. */
    if (layer && layer->offloaded && !job->kept_logits)
        return route_on_device(job, workspace, routing_stats, error);
    moekit_routing_stats total = moekit_default_routing_stats();
    if (routing_stats)
        MK_TRY(mk_sized_read(&total, sizeof total, routing_stats, "routing_stats", error));
    job->threads = layer ? mk_workspace_threads(workspace, layer->settings.threads) : 1;
    job->chunk = mk_chunk_tokens(job->tokens, experts * (int64_t)sizeof(float));
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_ROUTING], carve, job, error));
    if (job->applies_rule && !job->rule.resident) {
        if (!layer)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT, "the rule does not say what is resident");
        MK_TRY(moekit_layer_resident(layer, job->own_resident, error));
        job->rule.resident = job->own_resident;
    }
    for (; job->first < job->tokens; job->first += job->chunk) {
        MK_TRY(mk_check_interrupt(error));
        int64_t count = mk_min(job->chunk, job->tokens - job->first);
        if (job->kept_logits) job->own_logits = job->kept_logits + job->first * experts;
        job->logits = layer ? job->own_logits : job->input + job->first * experts;
        if (layer)
            MK_TRY(moekit_logits(layer, workspace, job->input + job->first * layer->info.hidden,
                                 count, job->own_logits, error));
        mk_parallel(mk_threads_for_tokens(job->threads, count), count, route_tokens, job);
        for (int64_t i = 0; routing_stats && i < count; i++)
            mk_add_token_stats(&total, job->token_stats[i]);
    }
    if (routing_stats) mk_sized_write(routing_stats, &total, sizeof total);
    return MOEKIT_OK;
}

static moekit_status check_input(const moekit_layer *layer, const moekit_workspace *workspace,
                                 const float *x, int64_t tokens, const float *output,
                                 moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, x, error);
    MK_REQUIRE_IF(tokens, output, error);
    return MOEKIT_OK;
}

moekit_status mk_check_router(const moekit_layer *layer, int kind, moekit_error *error) {
    if (mk_source_exists(&mk_router_weights(layer, kind)->source)) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "this layer was made without a router");
}

moekit_status moekit_layer_read_router(const moekit_layer *layer, float *weights, float *bias,
                                       moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_TRY(mk_check_router(layer, MK_ROUTED, error));
    const struct mk_weights *router = mk_router_weights(layer, MK_ROUTED);
    if (weights) MK_TRY(mk_unpack_weights(&layer->settings, router, weights, error));
    return bias ? mk_unpack_bias(&layer->settings, router, bias, error) : MOEKIT_OK;
}

static moekit_status multiply_router(const moekit_layer *layer, moekit_workspace *workspace,
                                     int kind, const float *x, int64_t tokens, float *logits,
                                     moekit_error *error) {
    MK_TRY(mk_check_router(layer, kind, error));
    struct mk_weights *router = mk_router_weights(layer, kind);
    return mk_matmul_router(&layer->settings, workspace, router, x, tokens, logits, error);
}

struct normed_input {
    int64_t values;
    float *rows;
};

static void carve_normed_input(void *object, struct mk_arena *arena) {
    struct normed_input *input = object;
    input->rows = MK_TAKE(arena, float, input->values);
}

static moekit_status norm_and_multiply(const moekit_layer *layer, moekit_workspace *workspace,
                                       const float *x, int64_t tokens, float *logits,
                                       moekit_error *error) {
    int64_t hidden = layer->info.hidden;
    int64_t chunk = mk_chunk_tokens(tokens, hidden * (int64_t)sizeof(float));
    struct normed_input input = {.values = chunk * hidden};
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_ROUTER_INPUT], carve_normed_input, &input,
                          error));
    for (int64_t done = 0; done < tokens; done += chunk) {
        int64_t count = mk_min(chunk, tokens - done);
        mk_norm_rows(&layer->norms[MK_ROUTER_NORM],
                     mk_workspace_threads(workspace, layer->settings.threads), x + done * hidden,
                     count, input.rows);
        MK_TRY(multiply_router(layer, workspace, MK_ROUTED, input.rows, count,
                               logits + done * layer->info.experts, error));
    }
    return MOEKIT_OK;
}

moekit_status moekit_logits(const moekit_layer *layer, moekit_workspace *workspace, const float *x,
                            int64_t tokens, float *logits, moekit_error *error) {
    MK_TRY(check_input(layer, workspace, x, tokens, logits, error));
    if (layer->info.has_router_norm)
        return norm_and_multiply(layer, workspace, x, tokens, logits, error);
    return multiply_router(layer, workspace, MK_ROUTED, x, tokens, logits, error);
}

moekit_status moekit_route(const moekit_layer *layer, moekit_workspace *workspace, const float *x,
                           const int32_t *token_ids, int64_t tokens, int32_t *ids, float *weights,
                           moekit_error *error) {
    return mk_route(layer, workspace, x, token_ids, tokens, NULL, ids, weights, error);
}

moekit_status mk_route(const moekit_layer *layer, moekit_workspace *workspace, const float *x,
                       const int32_t *token_ids, int64_t tokens, float *logits, int32_t *ids,
                       float *weights, moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE_IF(tokens, x, error);
    struct job job = {&layer->routing, layer, x,       token_ids,
                      tokens,          ids,   weights, .kept_logits = logits};
    return run(&job, workspace, NULL, error);
}

moekit_status moekit_route_resident(const moekit_layer *layer, moekit_workspace *workspace,
                                    const moekit_resident_rule *rule, const float *x,
                                    const int32_t *token_ids, int64_t tokens, int32_t *ids,
                                    float *weights, moekit_routing_stats *routing_stats,
                                    moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE_IF(tokens, x, error);
    struct job job = {&layer->routing, layer, x,       token_ids,
                      tokens,          ids,   weights, .applies_rule = true};
    MK_TRY(mk_resident_rule_read(&job.rule, rule, error));
    return run(&job, workspace, routing_stats, error);
}

moekit_status moekit_route_logits(const moekit_routing *routing, moekit_workspace *workspace,
                                  const float *logits, const int32_t *token_ids, int64_t tokens,
                                  int32_t *ids, float *weights, moekit_error *error) {
    moekit_routing completed;
    MK_TRY(mk_routing_read(&completed, routing, error));
    MK_REQUIRE_IF(tokens, logits, error);
    struct job job = {&completed, NULL, logits, token_ids, tokens, ids, .weights = weights};
    return run(&job, workspace, NULL, error);
}

moekit_status moekit_route_logits_resident(const moekit_routing *routing,
                                           moekit_workspace *workspace,
                                           const moekit_resident_rule *rule, const float *logits,
                                           const int32_t *token_ids, int64_t tokens, int32_t *ids,
                                           float *weights, moekit_routing_stats *routing_stats,
                                           moekit_error *error) {
    moekit_routing completed;
    MK_TRY(mk_routing_read(&completed, routing, error));
    MK_REQUIRE_IF(tokens, logits, error);
    struct job job = {&completed, NULL, logits,  token_ids,
                      tokens,     ids,  weights, .applies_rule = true};
    MK_TRY(mk_resident_rule_read(&job.rule, rule, error));
    return run(&job, workspace, routing_stats, error);
}

moekit_status moekit_scores(const moekit_routing *routing, const float *logits, int64_t tokens,
                            float *scores, float *selection_scores, moekit_error *error) {
    moekit_routing rule;
    MK_TRY(mk_routing_read(&rule, routing, error));
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, logits, error);
    MK_REQUIRE_IF(tokens, scores, error);
    MK_REQUIRE_IF(tokens, selection_scores, error);
    for (int64_t at = 0; at < tokens * rule.experts; at += rule.experts)
        mk_score_token(&rule, logits + at, scores + at, selection_scores + at);
    return MOEKIT_OK;
}

moekit_status moekit_shared_weights(const moekit_layer *layer, moekit_workspace *workspace,
                                    const float *x, int64_t tokens, float *weights,
                                    moekit_error *error) {
    MK_TRY(check_input(layer, workspace, x, tokens, weights, error));
    bool gated = layer->info.has_shared_router;
    if (gated) MK_TRY(multiply_router(layer, workspace, MK_SHARED, x, tokens, weights, error));
    for (int64_t t = 0; t < tokens; t++) weights[t] = gated ? mk_sigmoid(weights[t]) : 1;
    return MOEKIT_OK;
}
