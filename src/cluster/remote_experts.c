/* The experts stage of a leader's layer. In a round the leader sends each server the tokens that
 * need it, computes its own experts meanwhile, and adds up the sums that come back. A decoding step
 * is thus one message to a server and one back.
 *
 * For a prompt, a server's work is cut into slices, with a message each way for each. The server
 * computes one slice while the next arrives and the one before goes back. */
#include "cache/cached_layer.h"
#include "cluster/leader.h"
#include "cluster/round.h"
#include "options/workspace.h"
#include "os/clock.h"
#include "threads/interrupt.h"

enum {
    MOST_SLICES = 4,
    FEWEST_SLICED_TOKENS = 32,
    /* With fewer tokens for each expert, reading its weights takes longer than the arithmetic. */
    EFFICIENT_BATCH = 24,
};

struct call {
    struct mk_round round; /* first, for peer_of() */
    struct mk_traffic traffic;
    moekit_cluster *cluster;
    const struct mk_share *shares;
    int slices;       /* for each server; some may stay empty */
    int token_slices; /* how many of them a server has if its slices are runs of tokens */
};

/* The round's peer 0 is the leader. Then come the first slices of all servers, then the second. */
static int rank_of_peer(const struct call *call, int peer) {
    return 1 + (peer - 1) % (call->cluster->ranks - 1);
}

/* Slices of tokens add no bytes, but each reads all of the server's experts. Slices of experts read
 * each once, but a token goes to several. Those would also undo the saving of the server with the
 * first experts, which returns one row a token. */
static int peer_of(const struct mk_round *round, int64_t token, int32_t expert) {
    const struct call *call = (const struct call *)round;
    if (expert >= call->shares[0].first) return 0;
    int rank = 1;
    while (expert >= call->shares[rank].end) rank++;
    struct mk_share share = call->shares[rank];
    int64_t slice = call->token_slices == call->slices || share.first == 0
                        ? token * call->token_slices / round->own.tokens
                        : (expert - share.first) * call->slices / (share.end - share.first);
    return rank + (int)slice * (call->cluster->ranks - 1);
}

static void choose_slices(struct call *call, int64_t tokens) {
    const moekit_layer *layer = call->round.layer;
    bool streams =
        call->cluster->streams || (layer->cached_layer && layer->cached_layer->cache->streaming);
    int64_t batch = tokens * call->round.top_k / layer->info.experts;
    call->slices = tokens < FEWEST_SLICED_TOKENS ? 1 : MOST_SLICES;
    call->token_slices =
        streams ? 1 : (int)mk_max(1, mk_min(batch / EFFICIENT_BATCH, call->slices));
    call->traffic.peers = 1 + call->slices * (call->cluster->ranks - 1);
}

static void carve(void *object, struct mk_arena *arena) {
    struct call *call = object;
    mk_traffic_take(&call->traffic, arena);
    mk_round_carve(&call->round, arena);
}

static moekit_status send_tokens(const struct call *call, moekit_error *error) {
    const struct mk_round *round = &call->round;
    const struct mk_blocks *blocks = &call->traffic.blocks[MK_TOKENS_OUT];
    for (int peer = 1; peer < call->traffic.peers; peer++) {
        struct mk_order order = {MK_ORDER_EXPERTS, .tokens = call->traffic.tokens_out[peer],
                                 .top_k = (int32_t)round->top_k, .overlaps = call->slices > 1};
        if (!order.tokens) continue;
        struct mk_message *message = mk_order_create(round->layer, order, blocks->bytes[peer]);
        if (message)
            memcpy(mk_order_body(message), round->buffers[MK_TOKENS_OUT] + blocks->starts[peer],
                   blocks->bytes[peer]);
        MK_TRY(mk_link_send(call->cluster->link, rank_of_peer(call, peer), message, error));
        call->cluster->info.bytes_sent += blocks->bytes[peer];
    }
    return MOEKIT_OK;
}

static moekit_status take_sums(const struct call *call, moekit_status status, moekit_error *error) {
    const struct mk_blocks *blocks = &call->traffic.blocks[MK_SUMS_IN];
    moekit_cluster_info *info = &call->cluster->info;
    double began = mk_seconds_now();
    bool any = false;
    for (int peer = 1; peer < call->traffic.peers; peer++) {
        if (!call->traffic.tokens_out[peer]) continue;
        status = mk_take_reply(call->cluster, rank_of_peer(call, peer),
                               call->round.buffers[MK_SUMS_IN] + blocks->starts[peer],
                               blocks->bytes[peer], status, error);
        info->bytes_received += blocks->bytes[peer];
        any = true;
    }
    info->round_trips += any;
    info->seconds_waited += mk_seconds_now() - began;
    return status;
}

static moekit_status run_round(struct call *call, moekit_workspace *workspace,
                               moekit_error *error) {
    struct mk_round *round = &call->round;
    struct mk_link *link = call->cluster->link;
    MK_TRY(mk_pages_carve(&call->cluster->round, carve, call, error));
    memset(call->traffic.tokens_in, 0, call->traffic.peers * sizeof *call->traffic.tokens_in);
    mk_round_plan(round);
    mk_round_pack(round);
    MK_TRY(send_tokens(call, error));
    if (call->slices > 1) mk_link_overlap(link, true);
    moekit_status status = mk_round_serve(round, workspace, error);
    if (call->slices > 1) mk_link_overlap(link, false);
    MK_TRY(take_sums(call, status, error));
    mk_round_combine(round);
    return MOEKIT_OK;
}

moekit_status mk_remote_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                const struct mk_experts_io *io, moekit_error *error) {
    struct call call = {{.traffic = &call.traffic,
                         .peer_of = peer_of,
                         .layer = layer,
                         .threads = mk_workspace_threads(workspace, layer->settings.threads),
                         .top_k = io->top_k,
                         .shared = io->shared},
                        .cluster = layer->remote->cluster,
                        .shares = layer->remote->shares};
    struct mk_round *round = &call.round;
    for (int64_t done = 0; done < io->tokens; done += round->capacity) {
        MK_TRY(mk_check_interrupt(error));
        MK_TRY(mk_begin_turn(call.cluster, error));
        choose_slices(&call, io->tokens - done);
        moekit_status status = mk_round_choose_capacity(round, error);
        if (status == MOEKIT_OK) {
            round->capacity = mk_min(round->capacity, io->tokens - done);
            choose_slices(&call, round->capacity);
            round->own = mk_io_part(layer, *io, done, round->capacity);
            status = run_round(&call, workspace, error);
        }
        mk_end_turn(call.cluster);
        MK_TRY(status);
    }
    return MOEKIT_OK;
}
