#include "cluster/round.h"

#include "experts/permute.h"
#include "experts/sums.h"
#include "experts/wrapper.h"
#include "options/workspace.h"
#include "threads/parallel.h"
#include <limits.h>

struct mk_request {
    int32_t expert;
    float weight;
};

/* The counts for one of this rank's own tokens. */
struct mk_token_counts {
    int32_t requests, copies, sums; /* `copies` is how many other peers it is sent to */
};

/* The requests of one token that go to one peer. */
struct destination {
    int peer;
    const struct mk_request *requests;
    int32_t count;
    bool first_experts; /* they are the token's first, so they are added into one sum */
};

/* A destination's requests as they are sent. There is room for `top_k` requests, followed by the
 * token's values. */
struct record {
    int16_t count, first_experts;
    struct mk_request requests[];
};

static int64_t values_offset(const struct mk_round *round) {
    return (int64_t)(sizeof(struct record) + round->top_k * sizeof(struct mk_request));
}

static int64_t record_bytes(const struct mk_round *round) {
    return mk_round_up(values_offset(round) + mk_wire_token_bytes(round->layer), sizeof(float));
}

static int64_t bytes_in(const struct mk_round *round, enum mk_flow flow) {
    int64_t sum_bytes = mk_wire_sum_bytes(round->layer, false);
    switch (flow) {
    case MK_TOKENS_OUT:
        return mk_min(round->top_k, round->traffic->peers - 1) * record_bytes(round);
    case MK_TOKENS_IN: return record_bytes(round);
    case MK_SUMS_OUT: return round->top_k * sum_bytes;
    default: return (round->top_k + 1) * sum_bytes; /* with those that are computed here */
    }
}

/* The most bytes that one token adds to any one buffer, and to all scratch memory. */
struct token_cost {
    int64_t buffer, scratch;
};

static struct token_cost token_cost(const struct mk_round *round) {
    const moekit_layer *layer = round->layer;
    int64_t tokens = mk_max(bytes_in(round, MK_TOKENS_OUT), bytes_in(round, MK_TOKENS_IN));
    int64_t sums = bytes_in(round, MK_SUMS_IN);
    const struct mk_expert_kind *routed = &layer->kinds[MK_ROUTED];
    const struct mk_expert_kind *shared = &layer->kinds[MK_SHARED];
    int64_t rows = mk_activation_bytes(layer->input_needs, mk_wire_width(layer)) +
                   round->top_k * mk_activation_bytes(routed->needs, routed->intermediate_size) +
                   mk_activation_bytes(shared->needs, shared->intermediate_size);
    if (layer->wrapped) rows += mk_wrapper_token_bytes(layer, round->top_k);
    if (routed->output_norm) rows += sums;
    /* A token is either this rank's own or a remote one, and the fused pass holds a second copy of
     * its sums. */
    return (struct token_cost){mk_max(tokens, sums), tokens + 2 * sums + rows};
}

/* Scratch memory limits a round, and so does the int in which MPI counts a message's bytes. */
moekit_status mk_round_choose_capacity(struct mk_round *round, moekit_error *error) {
    /* Scratch is reserved for the worst routing. Usual routing touches only a part of it, so more
     * may be reserved than a stage normally uses. */
    enum { OVERBOOKING = 4 };
    struct token_cost cost = token_cost(round);
    round->capacity = mk_max(mk_layer_chunk(round->layer, INT_MAX, cost.scratch),
                             mk_chunk_tokens(INT_MAX, mk_ceil_div(cost.scratch, OVERBOOKING)));
    round->capacity = mk_min(round->capacity, INT_MAX / cost.buffer);
    if (round->capacity) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_LIMIT,
                   "one token's messages could take %" PRId64 " bytes, and MPI carries at most %d",
                   cost.buffer, INT_MAX);
}

void mk_traffic_take(struct mk_traffic *traffic, struct mk_arena *arena) {
    traffic->tokens_out = MK_TAKE(arena, int32_t, traffic->peers);
    traffic->tokens_in = MK_TAKE(arena, int32_t, traffic->peers);
    for (int flow = 0; flow < MK_FLOWS; flow++) {
        traffic->blocks[flow].bytes = MK_TAKE(arena, int, traffic->peers);
        traffic->blocks[flow].starts = MK_TAKE(arena, int, traffic->peers);
    }
}

void mk_round_carve_for_server(struct mk_round *round, struct mk_arena *arena) {
    struct mk_partial *partial = &round->partial;
    int64_t capacity = round->capacity;
    int64_t requests = capacity * round->top_k;
    partial->remote_tokens = MK_TAKE(arena, const void *, capacity);
    partial->ids = MK_TAKE(arena, int32_t, requests);
    partial->weights = MK_TAKE(arena, float, requests);
    partial->request_sums = MK_TAKE(arena, int32_t, requests);
    partial->shared_sums = MK_TAKE(arena, int32_t, capacity);
    partial->sums = MK_TAKE(arena, struct mk_sum, requests + capacity);
}

void mk_round_carve(void *object, struct mk_arena *arena) {
    struct mk_round *round = object;
    const moekit_layer *layer = round->layer;
    int64_t capacity = round->capacity;
    int64_t requests = capacity * round->top_k;
    round->rows =
        mk_activations_take(arena, layer->routed.input_needs, round->threads, mk_wire_width(layer));
    for (int i = 0; i < MK_COUNT(round->cursors); i++)
        round->cursors[i] = MK_TAKE(arena, int, round->traffic->peers);
    round->requests = MK_TAKE(arena, struct mk_request, requests);
    round->token_counts = MK_TAKE(arena, struct mk_token_counts, capacity);
    round->copies = MK_TAKE(arena, uint8_t *, requests);
    round->awaited = MK_TAKE(arena, struct mk_sum, requests + capacity);
    mk_round_carve_for_server(round, arena);
    for (int flow = 0; flow < MK_FLOWS; flow++)
        round->buffers[flow] = mk_arena_take(arena, capacity * bytes_in(round, flow));
}

static void sort_requests(struct mk_round *round, int64_t token) {
    int64_t first = token * round->top_k;
    int64_t slots[MOEKIT_MAX_TOP_K];
    int32_t count =
        round->top_k ? (int32_t)mk_sort_short(round->own.ids + first, round->top_k, slots) : 0;
    /* Identity experts come last, and are the wrapper's work. */
    while (count && round->own.ids[first + slots[count - 1]] >= mk_stored_experts(round->layer))
        count--;
    for (int32_t i = 0; i < count; i++)
        round->requests[first + i] = (struct mk_request){round->own.ids[first + slots[i]],
                                                         round->own.weights[first + slots[i]]};
    round->token_counts[token] = (struct mk_token_counts){.requests = count};
}

/* Iterates over a token's destinations, starting from a zeroed one. */
static bool next_destination(const struct mk_round *round, int64_t token,
                             struct destination *destination) {
    const struct mk_token_counts *counts = &round->token_counts[token];
    const struct mk_request *first = round->requests + token * round->top_k;
    const struct mk_request *end = first + counts->requests;
    const struct mk_request *next =
        destination->count ? destination->requests + destination->count : first;
    if (next == end) return false;
    *destination =
        (struct destination){round->peer_of(round, token, next->expert), next, 1, next == first};
    while (++next < end && round->peer_of(round, token, next->expert) == destination->peer)
        destination->count++;
    return true;
}

static int32_t sums_of(const struct destination *destination) {
    return destination->first_experts ? 1 : destination->count;
}

static bool is_narrow(const struct mk_round *round, const struct destination *destination) {
    return mk_wire_is_narrow(round->layer, destination->first_experts ? destination->count : 1);
}

static int returned_bytes(const struct mk_round *round, const struct destination *destination) {
    return (int)(sums_of(destination) *
                 mk_wire_sum_bytes(round->layer, is_narrow(round, destination)));
}

/* Places a destination's sums one after another from `values`. */
static void place_sums(const struct mk_round *round, const struct destination *destination,
                       uint8_t *values, struct mk_sum *sums) {
    bool narrow = is_narrow(round, destination);
    for (int32_t i = 0; i < sums_of(destination); i++)
        sums[i] = (struct mk_sum){values + i * mk_wire_sum_bytes(round->layer, narrow), narrow};
}

void mk_round_plan(struct mk_round *round) {
    struct mk_traffic *traffic = round->traffic;
    int *returning = traffic->blocks[MK_SUMS_IN].bytes;
    for (int peer = 0; peer < traffic->peers; peer++)
        traffic->tokens_out[peer] = returning[peer] = 0;
    for (int64_t t = 0; t < round->own.tokens; t++) {
        sort_requests(round, t);
        for (struct destination destination = {0}; next_destination(round, t, &destination);) {
            if (destination.peer == traffic->own) continue;
            traffic->tokens_out[destination.peer]++;
            returning[destination.peer] += returned_bytes(round, &destination);
        }
    }
}

/* Places each peer's block of a buffer after the one before, and returns their total bytes. */
static int place_blocks(const struct mk_traffic *traffic, enum mk_flow flow) {
    int total = 0;
    for (int peer = 0; peer < traffic->peers; peer++) {
        traffic->blocks[flow].starts[peer] = total;
        total += traffic->blocks[flow].bytes[peer];
    }
    return total;
}

/* Sets the requests of one token of the partial pass. There may be none. */
static void set_requests(struct mk_round *round, int64_t token,
                         const struct destination *destination, uint8_t *values) {
    struct mk_partial *partial = &round->partial;
    for (int32_t i = 0; i < round->top_k; i++) {
        int64_t at = token * round->top_k + i;
        partial->ids[at] = i < destination->count ? destination->requests[i].expert : -1;
        partial->weights[at] = i < destination->count ? destination->requests[i].weight : 0;
        partial->request_sums[at] =
            (int32_t)partial->sum_count + (destination->first_experts ? 0 : i);
    }
    place_sums(round, destination, values, partial->sums + partial->sum_count);
    partial->sum_count += sums_of(destination);
}

static void write_record(struct mk_round *round, int64_t token,
                         const struct destination *destination, uint8_t *bytes) {
    struct record *record = (struct record *)bytes;
    *record = (struct record){(int16_t)destination->count, destination->first_experts};
    memcpy(record->requests, destination->requests,
           destination->count * sizeof *destination->requests);
    round->copies[token * round->top_k + round->token_counts[token].copies++] =
        bytes + values_offset(round);
}

static void send_token(struct mk_round *round, int64_t token) {
    struct mk_partial *partial = &round->partial;
    struct mk_token_counts *counts = &round->token_counts[token];
    struct mk_sum *awaited = round->awaited + token * (round->top_k + 1);
    int *sent = round->cursors[0];
    int *returned = round->cursors[1];
    int own_peer = round->traffic->own;
    set_requests(round, token, &(struct destination){0}, NULL);
    for (struct destination destination = {0}; next_destination(round, token, &destination);) {
        uint8_t *values = round->buffers[MK_SUMS_IN] + returned[destination.peer];
        returned[destination.peer] += returned_bytes(round, &destination);
        place_sums(round, &destination, values, awaited + counts->sums);
        counts->sums += sums_of(&destination);
        if (destination.peer == own_peer) {
            set_requests(round, token, &destination, values);
            continue;
        }
        write_record(round, token, &destination,
                     round->buffers[MK_TOKENS_OUT] + sent[destination.peer]);
        sent[destination.peer] += (int)record_bytes(round);
    }
    /* A wrapped layer's shared expert writes to its own y, not to a sum. */
    if (!round->shared || round->layer->wrapped) return;
    struct mk_sum sum = {round->buffers[MK_SUMS_IN] + returned[own_peer], false};
    returned[own_peer] += (int)mk_wire_sum_bytes(round->layer, false);
    partial->shared_sums[token] = (int32_t)partial->sum_count;
    awaited[counts->sums++] = partial->sums[partial->sum_count++] = sum;
}

static void pack_values(const void *context, struct mk_range range) {
    const struct mk_round *round = context;
    const moekit_layer *layer = round->layer;
    for (int64_t t = range.begin; t < range.end; t++) {
        uint8_t **copies = round->copies + t * round->top_k;
        int32_t count = round->token_counts[t].copies;
        if (count)
            mk_wire_pack(layer, round->own.x[MK_ROUTED] + t * mk_wire_width(layer), &round->rows,
                         range.thread, copies[0]);
        for (int32_t i = 1; i < count; i++)
            memcpy(copies[i], copies[0], mk_wire_token_bytes(layer));
    }
}

void mk_round_pack(struct mk_round *round) {
    struct mk_traffic *traffic = round->traffic;
    struct mk_blocks *blocks = traffic->blocks;
    for (int peer = 0; peer < traffic->peers; peer++) {
        blocks[MK_TOKENS_OUT].bytes[peer] = (int)(traffic->tokens_out[peer] * record_bytes(round));
        blocks[MK_TOKENS_IN].bytes[peer] = (int)(traffic->tokens_in[peer] * record_bytes(round));
    }
    place_blocks(traffic, MK_TOKENS_OUT);
    place_blocks(traffic, MK_TOKENS_IN);
    int returning = place_blocks(traffic, MK_SUMS_IN);
    memcpy(round->cursors[0], blocks[MK_TOKENS_OUT].starts, traffic->peers * sizeof(int));
    memcpy(round->cursors[1], blocks[MK_SUMS_IN].starts, traffic->peers * sizeof(int));
    round->cursors[1][traffic->own] = returning; /* local sums follow those that arrive */
    round->partial.sum_count = 0;
    for (int64_t t = 0; t < round->own.tokens; t++) send_token(round, t);
    mk_parallel(mk_threads_for_tokens(round->threads, round->own.tokens), round->own.tokens,
                pack_values, round);
}

static void add_remote_tokens(struct mk_round *round) {
    struct mk_traffic *traffic = round->traffic;
    struct mk_partial *partial = &round->partial;
    const struct mk_blocks *blocks = &traffic->blocks[MK_SUMS_OUT];
    const uint8_t *bytes = round->buffers[MK_TOKENS_IN];
    int used = 0;
    partial->remote_count = 0;
    for (int peer = 0; peer < traffic->peers; peer++) {
        blocks->starts[peer] = used;
        for (int32_t i = 0; i < traffic->tokens_in[peer]; i++, bytes += record_bytes(round)) {
            const struct record *record = (const struct record *)bytes;
            struct destination destination = {traffic->own, record->requests, record->count,
                                              record->first_experts};
            set_requests(round, round->own.tokens + partial->remote_count, &destination,
                         round->buffers[MK_SUMS_OUT] + used);
            partial->remote_tokens[partial->remote_count++] = bytes + values_offset(round);
            used += returned_bytes(round, &destination);
        }
        blocks->bytes[peer] = used - blocks->starts[peer];
    }
}

moekit_status mk_round_check_tokens(const struct mk_round *round, const uint8_t *tokens,
                                    int64_t bytes, int64_t *sum_bytes, moekit_error *error) {
    MK_TRY(mk_check_equal("the size of the tokens", bytes, "what their number needs",
                          round->capacity * record_bytes(round), error));
    *sum_bytes = 0;
    for (int64_t at = 0; at < bytes; at += record_bytes(round)) {
        const struct record *record = (const struct record *)(tokens + at);
        MK_TRY(mk_check_range("a token's requests", record->count, 1, round->top_k, error));
        for (int i = 0; i < record->count; i++) {
            int32_t expert = record->requests[i].expert;
            MK_TRY(
                mk_check_range("an expert id", expert, 0, round->layer->info.experts - 1, error));
            MK_TRY(mk_check_held(round->layer, expert, error));
        }
        struct destination own = {.count = record->count, .first_experts = record->first_experts};
        *sum_bytes += returned_bytes(round, &own);
    }
    return MOEKIT_OK;
}

moekit_status mk_round_serve(struct mk_round *round, moekit_workspace *workspace,
                             moekit_error *error) {
    struct mk_partial *partial = &round->partial;
    add_remote_tokens(round);
    partial->own = round->own;
    partial->unpack = mk_wire_unpack;
    return mk_experts_partial(round->layer, workspace, partial, error);
}

static void combine_tokens(const void *context, struct mk_range range) {
    const struct mk_round *round = context;
    int64_t width = mk_wire_width(round->layer);
    for (int64_t t = range.begin; t < range.end; t++)
        mk_wire_add(round->layer, mk_initial_sum(round->own.x[MK_ROUTED] + t * width, width),
                    round->awaited + t * (round->top_k + 1), round->token_counts[t].sums,
                    round->own.y[MK_ROUTED] + t * width);
}

void mk_round_combine(const struct mk_round *round) {
    if (round->own.y[MK_ROUTED])
        mk_parallel(mk_threads_for_tokens(round->threads, round->own.tokens), round->own.tokens,
                    combine_tokens, round);
}
