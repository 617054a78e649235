/* A call, as rounds that every rank takes together: offers, tokens out, a verdict, sums back.
 * Whatever a rank does alone that can fail comes just before the offers or the verdict, which is
 * why none is ever left waiting. */
#include "base/workspace.h"
#include "layer/dispatch.h"
#include "layer/route.h"
#include "mpi/round.h"
#include "mpi/shards.h"
#include <limits.h>

struct call {
    struct mk_round round;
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
    MK_TRY(mk_check_range("part", call->part, 0, MOEKIT_SHARED_EXPERT, error));
    MK_TRY(mk_check_ids(call->ids, call->tokens, call->round.slots, layer->info.experts, error));
    MK_REQUIRE_IF(call->tokens * call->round.slots, weights, error);
    return MOEKIT_OK;
}

/* MPI counts bytes in an int. */
static moekit_status choose_room(struct mk_round *round, moekit_error *error) {
    /* Scratch is reserved for the worst routing, and usual routing touches a part of it. */
    enum { OVERBOOKING = 4 };
    struct mk_token_cost cost = mk_round_cost(round);
    round->room = mk_max(mk_layer_chunk(round->layer, INT_MAX, cost.scratch),
                         mk_chunk_tokens(INT_MAX, mk_ceil_div(cost.scratch, OVERBOOKING)));
    round->room = mk_min(round->room, INT_MAX / cost.buffer);
    if (round->room) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_LIMIT,
                   "one token's messages could take %" PRId64 " bytes, and MPI carries at most %d",
                   cost.buffer, INT_MAX);
}

static void carve_routing(void *object, struct mk_arena *arena) {
    struct call *call = object;
    int64_t requests = mk_min(call->tokens, call->round.room) * call->round.slots;
    call->ids = call->own_ids = MK_TAKE(arena, int32_t, requests);
    call->weights = call->own_weights = MK_TAKE(arena, float, requests);
}

static moekit_status begin(struct call *call, moekit_error *error) {
    struct mk_round *round = &call->round;
    const moekit_layer *layer = round->layer;
    MK_TRY(mk_check_shard(round->mpi, layer, error));
    if (call->routes) round->slots = layer->info.slots;
    MK_TRY(check_arguments(call, error));
    round->threads = mk_workspace_threads(call->workspace, layer->engine.threads);
    round->shared = call->part != MOEKIT_ROUTED_EXPERTS && layer->info.shared_width;
    MK_TRY(choose_room(round, error));
    MK_TRY(mk_pages_carve(&round->mpi->round, mk_round_carve, round, error));
    if (call->routes) return mk_pages_carve(&round->mpi->routing, carve_routing, call, error);
    call->routed_to = call->tokens;
    return MOEKIT_OK;
}

static moekit_status route_more(struct call *call, moekit_error *error) {
    const moekit_layer *layer = call->round.layer;
    int64_t count = mk_min(call->round.room, call->tokens - call->done);
    call->routed_from = call->done;
    call->routed_to = call->done + count;
    return moekit_route(layer, call->workspace, call->x + call->done * layer->info.hidden,
                        call->token_ids ? call->token_ids + call->done : NULL, count, call->own_ids,
                        call->own_weights, error);
}

/* Hands the round as many tokens as it would take from this rank alone. */
static moekit_status take_tokens(struct call *call, moekit_error *error) {
    struct mk_round *round = &call->round;
    round->tokens = 0;
    if (call->done == call->tokens) return MOEKIT_OK;
    if (call->done == call->routed_to) MK_TRY(route_more(call, error));
    round->tokens = mk_min(round->room, call->routed_to - call->done);
    round->x = call->x + call->done * round->layer->info.hidden;
    round->y = call->y + call->done * round->layer->info.hidden;
    if (!round->slots) return MOEKIT_OK;
    round->ids = call->ids + (call->done - call->routed_from) * round->slots;
    round->weights = call->weights + (call->done - call->routed_from) * round->slots;
    return MOEKIT_OK;
}

/* `status` is this rank's so far. */
static moekit_status swap_offers(struct call *call, moekit_status status, moekit_error *error) {
    struct mk_round *round = &call->round;
    moekit_mpi *mpi = round->mpi;
    struct mk_offer own = {.failed = true};
    if (status == MOEKIT_OK)
        own = (struct mk_offer){.serial = round->layer->serial,
                                .slots = (int32_t)round->slots,
                                .room = (int32_t)round->room,
                                .tokens = (int32_t)round->tokens,
                                .more = call->done + round->tokens < call->tokens};
    for (int rank = 0; rank < mpi->ranks; rank++) mpi->made[rank] = own;
    if (status == MOEKIT_OK) mk_round_plan(round);
    MK_TRY(mk_mpi_swap_offers(mpi, error));

    const struct mk_offer *first = mpi->heard;
    bool failed = false;
    bool differ = false;
    for (const struct mk_offer *offer = first; offer < first + mpi->ranks; offer++) {
        failed |= offer->failed;
        differ |= offer->serial != first->serial || offer->slots != first->slots;
    }
    if (!failed && !differ) return status;
    if (!failed) status = mk_check_serial(own.serial, first->serial, error);
    if (!failed && status == MOEKIT_OK)
        status = mk_check_equal("its number of slots", own.slots, "rank 0's", first->slots, error);
    return moekit_mpi_agree(mpi, status, error);
}

/* If the ranks together have offered more than one has room for, each cuts its offer in proportion.
 * Returns whether they did. */
static bool cut_offers(struct mk_round *round) {
    const moekit_mpi *mpi = round->mpi;
    int64_t room = round->room;
    int64_t total = 0;
    int64_t before = 0;
    for (int rank = 0; rank < mpi->ranks; rank++) {
        if (rank == mpi->rank) before = total;
        total += mpi->heard[rank].tokens;
        room = mk_min(room, mpi->heard[rank].room);
    }
    if (!total || total <= room) return false;
    round->tokens = (before + round->tokens) * room / total - before * room / total;
    return true;
}

static moekit_status run_round(struct call *call, moekit_error *error) {
    struct mk_round *round = &call->round;
    moekit_mpi *mpi = round->mpi;
    uint8_t **buffers = round->buffers;
    mk_round_pack(round);
    MK_TRY(
        mk_mpi_transfer(mpi, MK_TOKENS_OUT, buffers[MK_TOKENS_OUT], buffers[MK_TOKENS_IN], error));
    MK_TRY(moekit_mpi_agree(mpi, mk_round_serve(round, call->workspace, error), error));
    MK_TRY(mk_mpi_transfer(mpi, MK_SUMS_OUT, buffers[MK_SUMS_OUT], buffers[MK_SUMS_IN], error));
    mk_round_combine(round);
    call->done += round->tokens;
    mpi->counters.tokens += round->tokens;
    mpi->counters.rounds++;
    return MOEKIT_OK;
}

static bool any_has_more(const moekit_mpi *mpi) {
    for (int rank = 0; rank < mpi->ranks; rank++)
        if (mpi->heard[rank].more) return true;
    return false;
}

static moekit_status run(struct call *call, moekit_error *error) {
    const moekit_mpi *mpi = call->round.mpi;
    MK_REQUIRE(mpi, error);
    moekit_error own; /* for the other ranks, if this one's caller wants no message */
    if (!error) error = &own;
    moekit_status status = begin(call, error);
    do {
        if (status == MOEKIT_OK) status = take_tokens(call, error);
        MK_TRY(swap_offers(call, status, error));
        if (cut_offers(&call->round)) MK_TRY(swap_offers(call, status, error));
        MK_TRY(run_round(call, error));
    } while (any_has_more(mpi));
    return MOEKIT_OK;
}

moekit_status moekit_mpi_forward(moekit_mpi *mpi, const moekit_layer *layer,
                                 moekit_workspace *workspace, const float *x,
                                 const int32_t *token_ids, int64_t tokens, float *y,
                                 moekit_error *error) {
    struct call call = {{.mpi = mpi, .layer = layer},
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
                                 const float *weights, int64_t slots, float *y,
                                 moekit_error *error) {
    if (part == MOEKIT_SHARED_EXPERT) slots = 0;
    struct call call = {{.mpi = mpi, .layer = layer, .slots = slots},
                        workspace,
                        part,
                        .x = x,
                        .weights = weights,
                        .ids = ids,
                        .tokens = tokens,
                        .y = y};
    return run(&call, error);
}
