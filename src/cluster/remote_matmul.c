/* The grouped matmul of a leader's layer. Rows are sorted by expert, so each rank's are one run. */
#include "cluster/leader.h"
#include "experts/experts.h"
#include "os/clock.h"
#include <stdlib.h>

struct call {
    const moekit_layer *layer;
    const struct mk_grouped_io *io;
    int64_t x_bytes, y_bytes; /* of a row */
};

static struct mk_token_range rows_of(const struct call *call, int rank) {
    struct mk_share share = call->layer->remote->shares[rank];
    const int64_t *offsets = call->io->offsets;
    return (struct mk_token_range){offsets[share.first], offsets[share.end] - offsets[share.first]};
}

/* Gives the offsets with no rows for other ranks' experts, less `origin`. */
static void keep_offsets(const struct call *call, int rank, int64_t experts, int64_t origin,
                         int64_t *kept) {
    struct mk_token_range rows = rows_of(call, rank);
    for (int64_t e = 0; e <= experts; e++)
        kept[e] =
            mk_min(mk_max(call->io->offsets[e], rows.first), rows.first + rows.count) - origin;
}

static moekit_status send_rows(const struct call *call, int rank, moekit_error *error) {
    moekit_cluster *cluster = call->layer->remote->cluster;
    struct mk_token_range rows = rows_of(call, rank);
    int64_t experts = mk_stored_experts(call->layer);
    int64_t bytes = (experts + 1) * (int64_t)sizeof(int64_t) + rows.count * call->x_bytes;
    struct mk_order order = {MK_ORDER_MATMUL, .projection = (int16_t)call->io->projection,
                             .raw = call->io->raw};
    struct mk_message *message = mk_order_create(call->layer, order, bytes);
    if (message) {
        int64_t *offsets = mk_order_body(message);
        keep_offsets(call, rank, experts, rows.first, offsets);
        memcpy(offsets + experts + 1, (const uint8_t *)call->io->x + rows.first * call->x_bytes,
               rows.count * call->x_bytes);
    }
    cluster->info.bytes_sent += bytes;
    return mk_link_send(cluster->link, rank, message, error);
}

static moekit_status multiply_own(const struct call *call, moekit_workspace *workspace,
                                  moekit_error *error) {
    int64_t experts = call->layer->info.experts;
    int64_t *offsets = malloc((experts + 1) * sizeof *offsets);
    if (!offsets) return mk_fail_memory(error, "the experts' offsets");
    keep_offsets(call, 0, experts, 0, offsets);
    struct mk_grouped_io own = *call->io;
    own.offsets = offsets;
    moekit_status status = mk_grouped_matmul_held(call->layer, workspace, &own, error);
    free(offsets);
    return status;
}

static moekit_status run(const struct call *call, moekit_workspace *workspace,
                         moekit_error *error) {
    moekit_cluster *cluster = call->layer->remote->cluster;
    bool any = false;
    for (int rank = 1; rank < cluster->ranks; rank++) {
        if (!rows_of(call, rank).count) continue;
        MK_TRY(send_rows(call, rank, error));
        any = true;
    }
    mk_link_overlap(cluster->link, true);
    moekit_status status = multiply_own(call, workspace, error);
    mk_link_overlap(cluster->link, false);
    double began = mk_seconds_now();
    for (int rank = 1; rank < cluster->ranks; rank++) {
        struct mk_token_range rows = rows_of(call, rank);
        if (!rows.count) continue;
        status = mk_take_reply(cluster, rank, (uint8_t *)call->io->y + rows.first * call->y_bytes,
                               rows.count * call->y_bytes, status, error);
        cluster->info.bytes_received += rows.count * call->y_bytes;
    }
    cluster->info.round_trips += any;
    cluster->info.seconds_waited += mk_seconds_now() - began;
    return status;
}

moekit_status mk_remote_matmul(const moekit_layer *layer, moekit_workspace *workspace,
                               const struct mk_grouped_io *io, moekit_error *error) {
    moekit_cluster *cluster = layer->remote->cluster;
    int64_t wide = layer->kinds[MK_ROUTED].width * (int64_t)sizeof(float);
    int64_t inner = layer->info.intermediate_size * (int64_t)sizeof(float);
    bool down = io->projection == MOEKIT_DOWN;
    struct call call = {layer, io, down ? inner : wide, down ? wide : inner};
    int64_t most = MK_LONGEST_MESSAGE / 2 / mk_max(wide, inner);
    for (int rank = 1; rank < cluster->ranks; rank++)
        if (rows_of(&call, rank).count > most)
            return mk_fail(error, MOEKIT_ERR_LIMIT,
                           "a grouped matmul can send at most %" PRId64 " rows to one rank", most);
    MK_TRY(mk_begin_turn(cluster, error));
    moekit_status status = run(&call, workspace, error);
    mk_end_turn(cluster);
    return status;
}
