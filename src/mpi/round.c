#include "mpi/round.h"

#include "experts/permute.h"
#include "experts/sums.h"
#include "experts/wrapper.h"
#include "threads/parallel.h"

struct mk_request {
    int32_t expert;
    float weight;
};

/* The counts for one of this rank's own tokens. */
struct mk_token_counts {
    int32_t requests, copies, sums; /* `copies` is how many other ranks it is sent to */
};

/* The requests of one token that go to one rank. */
struct destination {
    int rank;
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
    case MK_TOKENS_OUT: return mk_min(round->top_k, round->mpi->ranks - 1) * record_bytes(round);
    case MK_TOKENS_IN: return record_bytes(round);
    case MK_SUMS_OUT: return round->top_k * sum_bytes;
    default: return (round->top_k + 1) * sum_bytes; /* with those that are computed here */
    }
}

struct mk_token_cost mk_round_cost(const struct mk_round *round) {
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
    return (struct mk_token_cost){mk_max(tokens, sums), tokens + 2 * sums + rows};
}

void mk_round_carve(void *object, struct mk_arena *arena) {
    struct mk_round *round = object;
    struct mk_partial *partial = &round->partial;
    const moekit_layer *layer = round->layer;
    int64_t capacity = round->capacity;
    int64_t requests = capacity * round->top_k;
    round->rows =
        mk_activations_take(arena, layer->routed.input_needs, round->threads, mk_wire_width(layer));
    for (int i = 0; i < MK_COUNT(round->cursors); i++)
        round->cursors[i] = MK_TAKE(arena, int, round->mpi->ranks);
    round->requests = MK_TAKE(arena, struct mk_request, requests);
    round->token_counts = MK_TAKE(arena, struct mk_token_counts, capacity);
    round->copies = MK_TAKE(arena, uint8_t *, requests);
    round->awaited = MK_TAKE(arena, struct mk_sum, requests + capacity);
    partial->remote_tokens = MK_TAKE(arena, const void *, capacity);
    partial->ids = MK_TAKE(arena, int32_t, requests);
    partial->weights = MK_TAKE(arena, float, requests);
    partial->request_sums = MK_TAKE(arena, int32_t, requests);
    partial->shared_sums = MK_TAKE(arena, int32_t, capacity);
    partial->sums = MK_TAKE(arena, struct mk_sum, requests + capacity);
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

static int owner(const struct mk_round *round, int32_t expert) {
    return mk_rank_of_part(round->mpi,
                           mk_shard_of(mk_stored_experts(round->layer), expert, round->mpi->ranks));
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
    *destination = (struct destination){owner(round, next->expert), next, 1, next == first};
    while (++next < end && owner(round, next->expert) == destination->rank) destination->count++;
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
    moekit_mpi *mpi = round->mpi;
    int *returning = mpi->blocks[MK_SUMS_IN].bytes;
    for (int rank = 0; rank < mpi->ranks; rank++)
        mpi->sent_headers[rank].remote_tokens = returning[rank] = 0;
    for (int64_t t = 0; t < round->own.tokens; t++) {
        sort_requests(round, t);
        for (struct destination destination = {0}; next_destination(round, t, &destination);) {
            if (destination.rank == mpi->rank) continue;
            mpi->sent_headers[destination.rank].remote_tokens++;
            returning[destination.rank] += returned_bytes(round, &destination);
        }
    }
}

/* Places each rank's block of a buffer after the one before, and returns their total bytes. */
static int place_blocks(const moekit_mpi *mpi, enum mk_flow flow) {
    int total = 0;
    for (int rank = 0; rank < mpi->ranks; rank++) {
        mpi->blocks[flow].starts[rank] = total;
        total += mpi->blocks[flow].bytes[rank];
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
    int own_rank = round->mpi->rank;
    set_requests(round, token, &(struct destination){0}, NULL);
    for (struct destination destination = {0}; next_destination(round, token, &destination);) {
        uint8_t *values = round->buffers[MK_SUMS_IN] + returned[destination.rank];
        returned[destination.rank] += returned_bytes(round, &destination);
        place_sums(round, &destination, values, awaited + counts->sums);
        counts->sums += sums_of(&destination);
        if (destination.rank == own_rank) {
            set_requests(round, token, &destination, values);
            continue;
        }
        write_record(round, token, &destination,
                     round->buffers[MK_TOKENS_OUT] + sent[destination.rank]);
        sent[destination.rank] += (int)record_bytes(round);
    }
    /* A wrapped layer's shared expert writes to its own y, not to a sum. */
    if (!round->shared || round->layer->wrapped) return;
    struct mk_sum sum = {round->buffers[MK_SUMS_IN] + returned[own_rank], false};
    returned[own_rank] += (int)mk_wire_sum_bytes(round->layer, false);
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
    moekit_mpi *mpi = round->mpi;
    struct mk_blocks *blocks = mpi->blocks;
    for (int rank = 0; rank < mpi->ranks; rank++) {
        blocks[MK_TOKENS_OUT].bytes[rank] =
            (int)(mpi->sent_headers[rank].remote_tokens * record_bytes(round));
        blocks[MK_TOKENS_IN].bytes[rank] =
            (int)(mpi->received_headers[rank].remote_tokens * record_bytes(round));
    }
    int token_bytes = place_blocks(mpi, MK_TOKENS_OUT);
    place_blocks(mpi, MK_TOKENS_IN);
    int returning = place_blocks(mpi, MK_SUMS_IN);
    memcpy(round->cursors[0], blocks[MK_TOKENS_OUT].starts, mpi->ranks * sizeof(int));
    memcpy(round->cursors[1], blocks[MK_SUMS_IN].starts, mpi->ranks * sizeof(int));
    round->cursors[1][mpi->rank] = returning; /* local sums follow those that arrive */
    round->partial.sum_count = 0;
    for (int64_t t = 0; t < round->own.tokens; t++) send_token(round, t);
    mk_parallel(round->threads, round->own.tokens, pack_values, round);
    mpi->counters.token_bytes += token_bytes;
    mpi->counters.bytes_sent += token_bytes;
}

static void add_remote_tokens(struct mk_round *round) {
    moekit_mpi *mpi = round->mpi;
    struct mk_partial *partial = &round->partial;
    const struct mk_blocks *blocks = &mpi->blocks[MK_SUMS_OUT];
    const uint8_t *bytes = round->buffers[MK_TOKENS_IN];
    int used = 0;
    partial->remote_count = 0;
    for (int rank = 0; rank < mpi->ranks; rank++) {
        blocks->starts[rank] = used;
        for (int32_t i = 0; i < mpi->received_headers[rank].remote_tokens;
             i++, bytes += record_bytes(round)) {
            const struct record *record = (const struct record *)bytes;
            struct destination destination = {mpi->rank, record->requests, record->count,
                                              record->first_experts};
            set_requests(round, round->own.tokens + partial->remote_count, &destination,
                         round->buffers[MK_SUMS_OUT] + used);
            partial->remote_tokens[partial->remote_count++] = bytes + values_offset(round);
            used += returned_bytes(round, &destination);
        }
        blocks->bytes[rank] = used - blocks->starts[rank];
    }
    mpi->counters.remote_tokens += partial->remote_count;
    mpi->counters.result_bytes += used;
    mpi->counters.bytes_sent += used;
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
        mk_parallel(round->threads, round->own.tokens, combine_tokens, round);
}
