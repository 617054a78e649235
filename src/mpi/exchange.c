/* A call runs in rounds that all ranks take together. In a round they exchange headers, send out
 * tokens, agree that the experts succeeded, and send back sums. Everything that can fail on one
 * rank alone comes just before the headers or an agreement, so a failure never leaves a rank
 * waiting. */
#include "cluster/round.h"
#include "experts/permute.h"
#include "experts/wrapper.h"
#include "layer/routing_spec.h"
#include "mpi/shards.h"
#include "options/workspace.h"

struct call {
    struct mk_round round;
    moekit_mpi *mpi;
    moekit_workspace *workspace;
    moekit_experts_part part;
    bool routes; /* else `ids` and `weights` are the caller's */
    const float *x, *weights;
    const int32_t *token_ids, *ids;
    int64_t tokens;
    float *y;

    int64_t done;
    int64_t routed_from, routed_to; /* the tokens that `ids` and `weights` are for */
    int32_t *own_ids;
    float *own_weights;
    struct mk_wrapper wrapper;
};

static moekit_status check_arguments(const struct call *call, moekit_error *error) {
    const moekit_layer *layer = call->round.layer;
    const moekit_workspace *workspace = call->workspace;
    const float *x = call->x;
    const float *y = call->y;
    const float *weights = call->weights;
    MK_REQUIRE(workspace, error);
    MK_TRY(mk_check_tokens(call->tokens, error));
    MK_REQUIRE_IF(call->tokens, x, error);
    MK_REQUIRE_IF(call->tokens, y, error);
    if (call->routes)
        return call->tokens
                   ? mk_check_token_ids(&layer->routing, call->token_ids, call->tokens, error)
                   : MOEKIT_OK;
    MK_TRY(mk_check_part(layer, call->part, error));
    MK_TRY(mk_check_ids(call->ids, call->tokens, call->round.top_k, layer->info.experts, error));
    MK_REQUIRE_IF(call->tokens * call->round.top_k, weights, error);
    return MOEKIT_OK;
}

static int rank_of_expert(const struct mk_round *round, int64_t token, int32_t expert) {
    (void)token;
    int ranks = round->traffic->peers;
    return mk_rank_of_part(ranks, mk_shard_of(mk_stored_experts(round->layer), expert, ranks));
}

static void carve_routing(void *object, struct mk_arena *arena) {
    struct call *call = object;
    int64_t requests = mk_min(call->tokens, call->round.capacity) * call->round.top_k;
    call->ids = call->own_ids = MK_TAKE(arena, int32_t, requests);
    call->weights = call->own_weights = MK_TAKE(arena, float, requests);
}

static moekit_status begin(struct call *call, moekit_error *error) {
    struct mk_round *round = &call->round;
    const moekit_layer *layer = round->layer;
    MK_TRY(mk_check_shard(call->mpi, layer, error));
    if (call->routes) round->top_k = layer->info.top_k;
    MK_TRY(check_arguments(call, error));
    round->threads = mk_workspace_threads(call->workspace, layer->settings.threads);
    round->shared = mk_part_has_shared(layer, call->part);
    round->traffic = &call->mpi->traffic;
    round->peer_of = rank_of_expert;
    MK_TRY(mk_round_choose_capacity(round, error));
    MK_TRY(mk_pages_carve(&call->mpi->round, mk_round_carve, round, error));
    call->wrapper =
        (struct mk_wrapper){layer, mk_min(call->tokens, round->capacity), round->top_k,
                            call->part != MOEKIT_SHARED_EXPERT, .shared = round->shared};
    if (layer->wrapped)
        MK_TRY(mk_pages_carve(&call->workspace->scratch[MK_SCRATCH_WRAPPER], mk_wrapper_take,
                              &call->wrapper, error));
    if (call->routes) return mk_pages_carve(&call->mpi->routing, carve_routing, call, error);
    call->routed_to = call->tokens;
    return MOEKIT_OK;
}

static moekit_status route_more(struct call *call, moekit_error *error) {
    const moekit_layer *layer = call->round.layer;
    int64_t count = mk_min(call->round.capacity, call->tokens - call->done);
    call->routed_from = call->done;
    call->routed_to = call->done + count;
    return moekit_route(layer, call->workspace, call->x + call->done * layer->info.hidden,
                        call->token_ids ? call->token_ids + call->done : NULL, count, call->own_ids,
                        call->own_weights, error);
}

/* Gives the round as many of this rank's tokens as would fit if no other rank had any. */
static moekit_status take_tokens(struct call *call, moekit_error *error) {
    struct mk_round *round = &call->round;
    round->own = (struct mk_experts_io){.top_k = round->top_k, .shared = round->shared};
    if (call->done == call->tokens) return MOEKIT_OK;
    if (call->done == call->routed_to) MK_TRY(route_more(call, error));
    round->own.tokens = mk_min(round->capacity, call->routed_to - call->done);
    round->own.x[MK_ROUTED] = round->own.x[MK_SHARED] =
        call->x + call->done * round->layer->info.hidden;
    round->own.y[MK_ROUTED] = round->own.y[MK_SHARED] =
        call->y + call->done * round->layer->info.hidden;
    if (!round->top_k) return MOEKIT_OK;
    round->own.ids = call->ids + (call->done - call->routed_from) * round->top_k;
    round->own.weights = call->weights + (call->done - call->routed_from) * round->top_k;
    return MOEKIT_OK;
}

/* `status` says whether this rank has failed so far. */
static moekit_status exchange_headers(struct call *call, moekit_status status,
                                      moekit_error *error) {
    struct mk_round *round = &call->round;
    moekit_mpi *mpi = call->mpi;
    struct mk_round_header own = {.failed = true};
    if (status == MOEKIT_OK)
        own = (struct mk_round_header){.serial = round->layer->serial,
                                       .top_k = (int32_t)round->top_k,
                                       .capacity = (int32_t)round->capacity,
                                       .tokens = (int32_t)round->own.tokens,
                                       .more = call->done + round->own.tokens < call->tokens};
    if (status == MOEKIT_OK) mk_round_plan(round);
    for (int rank = 0; rank < mpi->ranks; rank++) {
        mpi->sent_headers[rank] = own;
        if (!own.failed) mpi->sent_headers[rank].remote_tokens = mpi->traffic.tokens_out[rank];
    }
    MK_TRY(mk_mpi_exchange_headers(mpi, error));
    for (int rank = 0; rank < mpi->ranks; rank++)
        mpi->traffic.tokens_in[rank] = mpi->received_headers[rank].remote_tokens;

    const struct mk_round_header *first = mpi->received_headers;
    bool failed = false;
    bool differ = false;
    for (const struct mk_round_header *header = first; header < first + mpi->ranks; header++) {
        failed |= header->failed;
        differ |= header->serial != first->serial || header->top_k != first->top_k;
    }
    if (!failed && !differ) return status;
    if (!failed) status = mk_check_serial(own.serial, first->serial, error);
    if (!failed && status == MOEKIT_OK)
        status = mk_check_equal("its number of slots", own.top_k, "rank 0's", first->top_k, error);
    return moekit_mpi_agree(mpi, status, error);
}

/* If the ranks together have more tokens than the smallest capacity, each reduces its own in
 * proportion. Returns whether they did. */
static bool reduce_tokens(const moekit_mpi *mpi, struct mk_round *round) {
    int64_t capacity = round->capacity;
    int64_t total = 0;
    int64_t before = 0;
    for (int rank = 0; rank < mpi->ranks; rank++) {
        if (rank == mpi->rank) before = total;
        total += mpi->received_headers[rank].tokens;
        capacity = mk_min(capacity, mpi->received_headers[rank].capacity);
    }
    if (!total || total <= capacity) return false;
    round->own.tokens = (before + round->own.tokens) * capacity / total - before * capacity / total;
    return true;
}

/* The rank that owns a token takes a wrapped layer's other steps, so that tokens and sums travel in
 * the latent width. */
static moekit_status begin_wrapper(struct call *call, moekit_error *error) {
    struct mk_experts_io *own = &call->round.own;
    MK_TRY(mk_wrapper_begin(&call->wrapper, call->workspace, own->x[MK_SHARED], own->tokens,
                            own->ids, own->weights, error));
    *own = call->wrapper.inner;
    return MOEKIT_OK;
}

static void count_round(moekit_mpi *mpi, int64_t own_tokens) {
    const struct mk_traffic *traffic = &mpi->traffic;
    moekit_mpi_counters *counters = &mpi->counters;
    for (int rank = 0; rank < mpi->ranks; rank++) {
        int64_t token_bytes = traffic->blocks[MK_TOKENS_OUT].bytes[rank];
        int64_t result_bytes = traffic->blocks[MK_SUMS_OUT].bytes[rank];
        counters->remote_tokens += traffic->tokens_in[rank];
        counters->token_bytes += token_bytes;
        counters->result_bytes += result_bytes;
        counters->bytes_sent += token_bytes + result_bytes;
    }
    counters->tokens += own_tokens;
    counters->rounds++;
}

static moekit_status run_round(struct call *call, moekit_error *error) {
    struct mk_round *round = &call->round;
    moekit_mpi *mpi = call->mpi;
    uint8_t **buffers = round->buffers;
    bool wrapped = round->layer->wrapped;
    float *y = round->own.y[MK_SHARED];
    if (wrapped) MK_TRY(moekit_mpi_agree(mpi, begin_wrapper(call, error), error));
    mk_round_pack(round);
    MK_TRY(
        mk_mpi_transfer(mpi, MK_TOKENS_OUT, buffers[MK_TOKENS_OUT], buffers[MK_TOKENS_IN], error));
    MK_TRY(moekit_mpi_agree(mpi, mk_round_serve(round, call->workspace, error), error));
    MK_TRY(mk_mpi_transfer(mpi, MK_SUMS_OUT, buffers[MK_SUMS_OUT], buffers[MK_SUMS_IN], error));
    mk_round_combine(round);
    if (wrapped)
        MK_TRY(moekit_mpi_agree(mpi, mk_wrapper_end(&call->wrapper, call->workspace, y, error),
                                error));
    call->done += round->own.tokens;
    count_round(mpi, round->own.tokens);
    return MOEKIT_OK;
}

static bool any_has_more(const moekit_mpi *mpi) {
    for (int rank = 0; rank < mpi->ranks; rank++)
        if (mpi->received_headers[rank].more) return true;
    return false;
}

static moekit_status run(struct call *call, moekit_error *error) {
    const moekit_mpi *mpi = call->mpi;
    MK_REQUIRE(mpi, error);
    moekit_error own; /* other ranks need the message even if this caller does not */
    if (!error) error = &own;
    moekit_status status = begin(call, error);
    do {
        if (status == MOEKIT_OK) status = take_tokens(call, error);
        MK_TRY(exchange_headers(call, status, error));
        if (reduce_tokens(mpi, &call->round)) MK_TRY(exchange_headers(call, status, error));
        MK_TRY(run_round(call, error));
    } while (any_has_more(mpi));
    return MOEKIT_OK;
}

moekit_status moekit_mpi_forward(moekit_mpi *mpi, const moekit_layer *layer,
                                 moekit_workspace *workspace, const float *x,
                                 const int32_t *token_ids, int64_t tokens, float *y,
                                 moekit_error *error) {
    struct call call = {{.layer = layer},
                        mpi,
                        workspace,
                        MOEKIT_ALL_EXPERTS,
                        .routes = true,
                        .x = x,
                        .token_ids = token_ids,
                        .tokens = tokens,
                        .y = y};
    return run(&call, error);
}

moekit_status moekit_mpi_experts(moekit_mpi *mpi, const moekit_layer *layer,
                                 moekit_workspace *workspace, moekit_experts_part part,
                                 const float *x, int64_t tokens, const int32_t *ids,
                                 const float *weights, int64_t top_k, float *y,
                                 moekit_error *error) {
    if (part == MOEKIT_SHARED_EXPERT) top_k = 0;
    struct call call = {{.layer = layer, .top_k = top_k},
                        mpi,
                        workspace,
                        part,
                        .x = x,
                        .weights = weights,
                        .ids = ids,
                        .tokens = tokens,
                        .y = y};
    return run(&call, error);
}
