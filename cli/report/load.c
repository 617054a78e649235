#include "report/load.h"

#include "base/numbers.h"
#include <stdlib.h>

enum { MOST_EXPERTS = 1 << 20 };

static moekit_status place_experts(struct load *load, const struct mk_recording *recording,
                                   moekit_error *error) {
    int64_t routed = 0;
    for (int64_t i = 0; i < recording->layer_count; i++) routed += recording->layers[i].experts;
    if (routed > MOST_EXPERTS)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "its layers have %" PRId64 " experts, past the limit of %d", routed,
                       MOST_EXPERTS);
    if (!routed || !recording->call_count)
        return mk_fail(error, MOEKIT_ERR_FORMAT, "the trace has no calls");
    load->layers = calloc(recording->layer_count, sizeof *load->layers);
    load->experts = calloc(routed + recording->layer_count, sizeof *load->experts);
    if (!load->layers || !load->experts) return mk_fail_memory(error, "the experts' load");
    for (; load->layer_count < recording->layer_count; load->layer_count++) {
        const struct mk_layer_shape *shape = &recording->layers[load->layer_count];
        struct expert_load *experts = load->experts + load->expert_places;
        load->layers[load->layer_count] = (struct layer_load){.shape = *shape, .experts = experts};
        for (int64_t e = 0; e <= shape->experts; e++) {
            experts[e].bytes = shape->bytes[e == shape->experts];
            experts[e].file_bytes = shape->file_bytes[e == shape->experts];
        }
        load->expert_places += shape->experts + 1;
        load->most_experts = mk_max(load->most_experts, shape->experts);
    }
    return MOEKIT_OK;
}

static void count_picks(struct expert_load *expert, int64_t picks, int64_t call) {
    expert->picks += picks;
    expert->requests += expert->last_call != call;
    expert->last_call = call;
}

static void count_call(struct load *load, const struct mk_trace_call *call) {
    struct layer_load *layer = &load->layers[call->layer];
    load->calls++;
    layer->tokens += call->tokens;
    for (int64_t i = 0; i < call->tokens * call->top_k; i++)
        if (call->ids[i] >= 0) count_picks(&layer->experts[call->ids[i]], 1, load->calls);
    if (call->shared) count_picks(&layer->experts[layer->shape.experts], call->tokens, load->calls);
}

static int descending(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a;
    int64_t right = *(const int64_t *)b;
    return (left < right) - (left > right);
}

static moekit_status sum_layer(struct layer_load *layer, moekit_error *error) {
    int64_t experts = layer->shape.experts;
    layer->sorted_picks = calloc(experts + 1, sizeof *layer->sorted_picks);
    if (!layer->sorted_picks) return mk_fail_memory(error, "the experts' load");
    for (int64_t e = 0; e < experts; e++) {
        int64_t picks = layer->sorted_picks[e] = layer->experts[e].picks;
        layer->picks += picks;
        layer->used += picks > 0;
        if (picks > layer->experts[layer->busiest].picks) layer->busiest = e;
    }
    qsort(layer->sorted_picks, experts, sizeof *layer->sorted_picks, descending);
    int64_t top = 0;
    for (int64_t e = 0; e < mk_ceil_div(experts, 4); e++) top += layer->sorted_picks[e];
    layer->top_quarter_share = (double)top / (double)mk_max(1, layer->picks);
    return MOEKIT_OK;
}

static void sum_expert(struct load *load, const struct expert_load *expert) {
    load->declared += expert->bytes > 0;
    load->declared_bytes += expert->bytes;
    load->largest_bytes = mk_max(load->largest_bytes, expert->bytes);
    if (!expert->requests) return;
    load->used++;
    load->used_bytes += expert->bytes;
    load->requests += expert->requests;
    load->requested_file_bytes += (double)expert->requests * (double)expert->file_bytes;
}

moekit_status load_count(struct load *load, const struct mk_recording *recording,
                         moekit_error *error) {
    *load = (struct load){0};
    MK_TRY(place_experts(load, recording, error));
    for (int64_t i = 0; i < recording->call_count; i++) count_call(load, &recording->calls[i]);
    for (int64_t i = 0; i < load->expert_places; i++) sum_expert(load, &load->experts[i]);
    for (struct layer_load *layer = load->layers; layer < load->layers + load->layer_count;
         layer++) {
        MK_TRY(sum_layer(layer, error));
        load->picks += layer->picks;
        load->tokens = mk_max(load->tokens, layer->tokens);
        load->tokens_per_call += (double)layer->tokens / (double)load->calls;
    }
    return load->used ? MOEKIT_OK
                      : mk_fail(error, MOEKIT_ERR_FORMAT, "no call in the trace uses an expert");
}

void load_free(struct load *load) {
    for (int64_t i = 0; i < load->layer_count; i++) free(load->layers[i].sorted_picks);
    free(load->layers);
    free(load->experts);
}
