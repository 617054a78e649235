/* The routing stage over many tokens. */
#include "base/threads.h"
#include "base/vectors.h"
#include "layer/layer.h"
#include "layer/product.h"
#include "layer/route.h"

struct job {
    const moekit_routing *routing;
    int threads;
    int64_t logit_tokens; /* how many tokens' logits the job has room for */
    float *own_logits, *scratch;
    const float *logits;
    const int32_t *token_ids;
    int32_t *ids;
    float *weights;
};

static void carve(void *object, struct mk_arena *arena) {
    struct job *job = object;
    job->own_logits = MK_TAKE(arena, float, job->logit_tokens * job->routing->experts);
    job->scratch = MK_TAKE(arena, float, job->threads *mk_route_scratch(job->routing));
}

static void route_tokens(const void *context, struct mk_range range) {
    const struct job *job = context;
    const moekit_routing *routing = job->routing;
    for (int64_t t = range.begin; t < range.end; t++)
        mk_route_token(routing, job->logits + t * routing->experts,
                       job->token_ids ? job->token_ids[t] : 0,
                       job->scratch + range.thread * mk_route_scratch(routing),
                       job->ids + t * routing->slots, job->weights + t * routing->slots);
}

static moekit_status start(struct job *job, moekit_workspace *workspace, const int32_t *token_ids,
                           int64_t tokens, int32_t *ids, float *weights, moekit_error *error) {
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, ids, error);
    MK_REQUIRE_IF(tokens, weights, error);
    MK_TRY(mk_check_token_ids(job->routing, token_ids, tokens, error));
    job->token_ids = token_ids;
    job->ids = ids;
    job->weights = weights;
    return mk_pages_carve(&workspace->scratch[MK_SCRATCH_ROUTING], carve, job, error);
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

static moekit_status multiply_router(const moekit_layer *layer, moekit_workspace *workspace,
                                     int class, const float *x, int64_t tokens, float *logits,
                                     moekit_error *error) {
    struct mk_weights *router = mk_router_weights(layer, class);
    if (!mk_source_exists(&router->source))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "this layer was made without a router");
    struct mk_engine exact = mk_exact_engine(&layer->engine);
    return mk_multiply(&exact, workspace, router, x, tokens, logits, error);
}

moekit_status moekit_logits(const moekit_layer *layer, moekit_workspace *workspace, const float *x,
                            int64_t tokens, float *logits, moekit_error *error) {
    MK_TRY(check_input(layer, workspace, x, tokens, logits, error));
    return multiply_router(layer, workspace, MK_ROUTED, x, tokens, logits, error);
}

moekit_status moekit_route(const moekit_layer *layer, moekit_workspace *workspace, const float *x,
                           const int32_t *token_ids, int64_t tokens, int32_t *ids, float *weights,
                           moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_REQUIRE_IF(tokens, x, error);
    const moekit_routing *routing = &layer->routing;
    int64_t chunk = mk_chunk_tokens(tokens, routing->experts * (int64_t)sizeof(float));
    struct job job = {.routing = routing,
                      .threads = mk_workspace_threads(workspace, layer->engine.threads),
                      .logit_tokens = chunk};
    MK_TRY(start(&job, workspace, token_ids, tokens, ids, weights, error));
    job.logits = job.own_logits;
    for (int64_t done = 0; done < tokens; done += chunk) {
        int64_t count = mk_min(chunk, tokens - done);
        MK_TRY(moekit_logits(layer, workspace, x + done * layer->info.hidden, count, job.own_logits,
                             error));
        job.token_ids = token_ids ? token_ids + done : NULL;
        job.ids = ids + done * routing->slots;
        job.weights = weights + done * routing->slots;
        mk_parallel(job.threads, count, route_tokens, &job);
    }
    return MOEKIT_OK;
}

moekit_status moekit_route_logits(const moekit_routing *routing, moekit_workspace *workspace,
                                  const float *logits, const int32_t *token_ids, int64_t tokens,
                                  int32_t *ids, float *weights, moekit_error *error) {
    moekit_routing rule;
    MK_TRY(mk_routing_read(&rule, routing, error));
    MK_REQUIRE_IF(tokens, logits, error);
    struct job job = {.routing = &rule, .threads = 1, .logits = logits};
    MK_TRY(start(&job, workspace, token_ids, tokens, ids, weights, error));
    route_tokens(&job, (struct mk_range){0, tokens, 0});
    return MOEKIT_OK;
}

moekit_status moekit_scores(const moekit_routing *routing, const float *logits, int64_t tokens,
                            float *scores, float *ranks, moekit_error *error) {
    moekit_routing rule;
    MK_TRY(mk_routing_read(&rule, routing, error));
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, logits, error);
    MK_REQUIRE_IF(tokens, scores, error);
    MK_REQUIRE_IF(tokens, ranks, error);
    for (int64_t at = 0; at < tokens * rule.experts; at += rule.experts)
        mk_score_token(&rule, logits + at, scores + at, ranks + at);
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
