/* The experts stage. It cuts the tokens into chunks, sorts each chunk's requests into batches by
 * expert, and runs the fused pass or the reference on them. */
#include "experts/experts.h"
#include "cache/cached_layer.h"
#include "experts/fused.h"
#include "experts/reference.h"
#include "experts/wrapper.h"
#include "threads/interrupt.h"
#include "threads/parallel.h"

struct stage {
    struct mk_pass pass;
    bool reference;
    moekit_workspace *workspace;
    int64_t *offsets, *requests;
};

static void carve(void *object, struct mk_arena *arena) {
    struct stage *stage = object;
    struct mk_pass *pass = &stage->pass;
    if (stage->reference) return; /* it allocates for itself */
    int64_t experts = pass->layer->info.experts;
    int64_t requests = pass->capacity * (pass->io.top_k + 1);
    stage->offsets = MK_TAKE(arena, int64_t, experts + 1);
    stage->requests = MK_TAKE(arena, int64_t, requests);
    pass->sorted_tokens = MK_TAKE(arena, int32_t, requests);
    pass->sorted_sums = pass->partial ? MK_TAKE(arena, int32_t, requests) : pass->sorted_tokens;
    pass->sorted_weights = MK_TAKE(arena, float, requests);
    pass->batches = MK_TAKE(arena, struct mk_batch, mk_most_batches(pass));
    pass->scratch = mk_fused_take_scratch(pass, arena);
}

/* Measures the scratch at two capacities, so that the part that does not grow with the tokens
 * cancels out. */
static int64_t bytes_per_token(struct stage stage) {
    enum { TOKENS = 64 };
    if (stage.reference) return mk_widest_sum(stage.pass.layer) * (int64_t)sizeof(double);
    int64_t used[2];
    for (int i = 0; i < 2; i++) {
        struct mk_arena arena = {0};
        stage.pass.capacity = TOKENS << i;
        carve(&stage, &arena);
        used[i] = arena.used;
    }
    return (used[1] - used[0]) / TOKENS;
}

static void add_batches(struct mk_pass *pass, int64_t expert, int64_t first, int64_t count) {
    for (int64_t i = 0; i < mk_batch_count(count); i++) {
        struct mk_token_range batch = mk_batch_at(&pass->layer->settings, count, i);
        pass->batches[pass->batch_count++] =
            (struct mk_batch){expert, first + batch.first, batch.count};
    }
}

/* Returns how many requests there are. For a token or two, comparing the requests with each other
 * is faster than counting those of every expert. */
static int64_t sort_requests(const struct stage *stage) {
    enum { MOST_COMPARED = 16 };
    int64_t experts = stage->pass.layer->info.experts;
    int64_t count = mk_pass_tokens(&stage->pass) * stage->pass.io.top_k;
    if (count <= MOST_COMPARED) return mk_sort_short(stage->pass.io.ids, count, stage->requests);
    mk_sort(stage->pass.io.ids, count, experts, stage->offsets, stage->requests);
    return stage->offsets[experts];
}

static void add_routed(struct stage *stage) {
    struct mk_pass *pass = &stage->pass;
    pass->routed_requests = sort_requests(stage);
    for (int64_t i = 0; i < pass->routed_requests; i++) {
        pass->sorted_tokens[i] = (int32_t)(stage->requests[i] / pass->io.top_k);
        pass->sorted_weights[i] = pass->io.weights[stage->requests[i]];
    }
    for (int64_t i = 0; pass->partial && i < pass->routed_requests; i++)
        pass->sorted_sums[i] = pass->partial->request_sums[stage->requests[i]];
    for (int64_t first = 0, end = 0; first < pass->routed_requests; first = end) {
        int32_t expert = stage->pass.io.ids[stage->requests[first]];
        while (end < pass->routed_requests && stage->pass.io.ids[stage->requests[end]] == expert)
            end++;
        add_batches(pass, expert, first, end - first);
    }
    pass->routed_batches = pass->batch_count;
}

static moekit_status add_shared(struct mk_pass *pass, moekit_workspace *workspace,
                                moekit_error *error) {
    int64_t tokens = pass->io.tokens;
    bool own_sums = pass->partial && !pass->layer->wrapped;
    for (int32_t t = 0; t < tokens; t++) {
        pass->sorted_tokens[pass->routed_requests + t] = t;
        pass->sorted_sums[pass->routed_requests + t] = own_sums ? pass->partial->shared_sums[t] : t;
    }
    add_batches(pass, pass->layer->info.experts, pass->routed_requests, tokens);
    return moekit_shared_weights(pass->layer, workspace, pass->io.x[MK_SHARED], tokens,
                                 pass->sorted_weights + pass->routed_requests, error);
}

static struct stage stage_for(const moekit_layer *layer, moekit_workspace *workspace,
                              const struct mk_experts_io *io) {
    return (struct stage){
        .pass = {layer, mk_workspace_threads(workspace, layer->settings.threads), .io = *io},
        .reference = layer->settings.precision == MOEKIT_PRECISION_REFERENCE,
        .workspace = workspace,
    };
}

static moekit_status run_fused(struct stage *stage, moekit_error *error) {
    struct mk_pass *pass = &stage->pass;
    pass->batch_count = 0;
    if (pass->io.top_k) add_routed(stage);
    if (pass->io.shared) MK_TRY(add_shared(pass, stage->workspace, error));
    return mk_fused_run(pass, error);
}

static moekit_status run_reference(struct stage *stage, moekit_error *error) {
    const struct mk_pass *pass = &stage->pass;
    if (pass->partial)
        return mk_partial_reference(pass->layer, stage->workspace, pass->partial, error);
    return mk_reference_experts(pass->layer, stage->workspace, &pass->io, error);
}

static moekit_status run_chunk(void *context, moekit_error *error) {
    struct stage *stage = context;
    struct mk_pass *pass = &stage->pass;
    MK_TRY((stage->reference ? run_reference : run_fused)(stage, error));
    /* A layer on a device records its calls itself, with the experts that the device took. */
    if (pass->layer->cached_layer && !pass->layer->offloaded)
        mk_cached_layer_trace(pass->layer->cached_layer,
                              (struct mk_trace_call){.tokens = mk_pass_tokens(pass),
                                                     .top_k = pass->io.top_k,
                                                     .ids = stage->pass.io.ids,
                                                     .shared = pass->io.shared});
    return MOEKIT_OK;
}

moekit_status mk_experts_partial(const moekit_layer *layer, moekit_workspace *workspace,
                                 const struct mk_partial *partial, moekit_error *error) {
    struct mk_experts_io io = partial->own;
    io.shared &= io.tokens > 0;
    if (!partial->sum_count && !io.shared) return MOEKIT_OK;
    io.ids = io.top_k ? partial->ids : NULL;
    io.weights = partial->weights;
    struct stage stage = stage_for(layer, workspace, &io);
    struct mk_pass *pass = &stage.pass;
    pass->partial = partial;
    pass->capacity = mk_pass_tokens(pass);
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_EXPERTS], carve, &stage, error));
    return mk_parallel_region(pass->threads, run_chunk, &stage, error);
}

moekit_status mk_experts_on_cpu(const moekit_layer *layer, moekit_workspace *workspace,
                                const struct mk_experts_io *io, moekit_error *error) {
    if (layer->experts_in_place) return layer->experts_in_place(layer, workspace, io, error);
    if (layer->remote && io->top_k)
        return mk_layer_remote(layer)->experts(layer, workspace, io, error);
    struct stage stage = stage_for(layer, workspace, io);
    struct mk_pass *pass = &stage.pass;
    int64_t tokens = io->tokens;
    pass->capacity = tokens == 1 ? 1 : mk_layer_chunk(layer, tokens, bytes_per_token(stage));
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_EXPERTS], carve, &stage, error));
    for (int64_t done = 0; done < tokens; done += pass->capacity) {
        MK_TRY(mk_check_interrupt(error));
        pass->io = mk_io_part(layer, *io, done, mk_min(pass->capacity, tokens - done));
        MK_TRY(mk_parallel_region(pass->threads, run_chunk, &stage, error));
    }
    return MOEKIT_OK;
}

/* `outer` has the caller's x and y for both kinds of expert. */
static moekit_status run_wrapped(const moekit_layer *layer, moekit_workspace *workspace,
                                 bool routed, const struct mk_experts_io *outer,
                                 moekit_error *error) {
    int64_t top_k = outer->top_k;
    int64_t chunk = mk_layer_chunk(layer, outer->tokens, mk_wrapper_token_bytes(layer, top_k));
    struct mk_wrapper wrapper = {layer, chunk, top_k, routed, .shared = outer->shared};
    MK_TRY(
        mk_pages_carve(&workspace->scratch[MK_SCRATCH_WRAPPER], mk_wrapper_take, &wrapper, error));
    for (int64_t done = 0; done < outer->tokens; done += chunk) {
        /* The shared expert's arrays are the ones that are always in the hidden width. */
        struct mk_experts_io part = *outer;
        part.x[MK_ROUTED] = part.y[MK_ROUTED] = NULL;
        part = mk_io_part(layer, part, done, mk_min(chunk, outer->tokens - done));
        MK_TRY(mk_wrapper_begin(&wrapper, workspace, part.x[MK_SHARED], part.tokens, part.ids,
                                part.weights, error));
        MK_TRY(mk_experts_on_cpu(layer, workspace, &wrapper.inner, error));
        MK_TRY(mk_wrapper_end(&wrapper, workspace, part.y[MK_SHARED], error));
    }
    return MOEKIT_OK;
}

moekit_status moekit_experts(const moekit_layer *layer, moekit_workspace *workspace,
                             moekit_experts_part part, const float *x, int64_t tokens,
                             const int32_t *ids, const float *weights, int64_t top_k, float *y,
                             moekit_error *error) {
    MK_REQUIRE(layer, error);
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_part(layer, part, error));
    if (part == MOEKIT_SHARED_EXPERT) top_k = 0;
    MK_TRY(mk_check_ids(ids, tokens, top_k, layer->info.experts, error));
    MK_REQUIRE_IF(tokens * top_k, weights, error);
    MK_REQUIRE_IF(tokens, x, error);
    MK_REQUIRE_IF(tokens, y, error);
    for (int64_t i = 0; layer->shard.parts && !layer->remote && i < tokens * top_k; i++)
        if (ids[i] >= 0) MK_TRY(mk_check_held(layer, ids[i], error));
    if (!layer->offloaded) {
        struct mk_experts_io io = {tokens, top_k, ids, weights, mk_part_has_shared(layer, part),
                                   {x, x}, {y, y}};
        return layer->wrapped
                   ? run_wrapped(layer, workspace, part != MOEKIT_SHARED_EXPERT, &io, error)
                   : mk_experts_on_cpu(layer, workspace, &io, error);
    }
    moekit_device_call call = mk_host_call(x, NULL, tokens, y);
    call.routed = true;
    call.ids = mk_host_array(ids);
    call.weights = mk_host_array(weights);
    call.top_k = top_k;
    call.part = part;
    return mk_layer_offload(layer)->forward(layer, workspace, &call, error);
}
