#include "report/workload.h"

#include "base/numbers.h"
#include <stdlib.h>

enum { DROPPED = -1 };

/* The least stride that bounds the simulation's work. An eviction by moekit's policy looks at every
 * layer, and at every expert of a layer or two. */
static int64_t choose_sample_stride(const struct load *load) {
    enum { MOST_LOOKS = 200000000, LOOKS_PER_REQUEST = 60, SMALLEST_SAMPLE = 256 };
    int64_t sample_stride = 1;
    for (; load->used / (sample_stride + 1) >= SMALLEST_SAMPLE; sample_stride++) {
        int64_t looks =
            LOOKS_PER_REQUEST + 2 * (load->layer_count + load->most_experts / sample_stride);
        if (load->requests / sample_stride * looks <= MOST_LOOKS) break;
    }
    return sample_stride;
}

struct candidate {
    int64_t bytes, requests, place;
};

static int by_size_and_use(const void *a, const void *b) {
    const struct candidate *left = a;
    const struct candidate *right = b;
    if (left->bytes != right->bytes) return left->bytes < right->bytes ? -1 : 1;
    if (left->requests != right->requests) return left->requests < right->requests ? -1 : 1;
    return (left->place > right->place) - (left->place < right->place);
}

/* Gives each of the load's experts its number within its layer, or DROPPED. */
static moekit_status choose_experts(struct workload *workload, int32_t *numbers,
                                    moekit_error *error) {
    const struct load *load = workload->load;
    struct candidate *candidates = calloc(load->used, sizeof *candidates);
    if (!candidates) return mk_fail_memory(error, "a simulation");
    for (int64_t place = 0, count = 0; place < load->expert_places; place++) {
        const struct expert_load *expert = &load->experts[place];
        numbers[place] = DROPPED;
        if (expert->requests)
            candidates[count++] = (struct candidate){expert->bytes, expert->requests, place};
    }
    qsort(candidates, load->used, sizeof *candidates, by_size_and_use);
    for (int64_t i = workload->sample_stride / 2; i < load->used; i += workload->sample_stride)
        numbers[candidates[i].place] = 0;
    free(candidates);

    for (int64_t i = 0, place = 0; i < load->layer_count; i++) {
        for (int64_t e = 0; e <= load->layers[i].shape.experts; e++, place++) {
            if (numbers[place] == DROPPED) continue;
            numbers[place] = (int32_t)(workload->expert_count - workload->firsts[i]);
            workload->experts[workload->expert_count++] = load->experts[place];
            workload->bytes += load->experts[place].bytes;
            workload->demand_count += load->experts[place].requests;
        }
        workload->firsts[i + 1] = (int32_t)workload->expert_count;
    }
    return MOEKIT_OK;
}

static int by_expert(const void *a, const void *b) {
    return ((const struct mk_demand *)a)->expert - ((const struct mk_demand *)b)->expert;
}

/* `tokens` has a zero for each expert of the layer, and is left so. */
static void add_call(struct workload *workload, const struct mk_trace_call *call,
                     const int32_t *numbers, int32_t *tokens) {
    const struct layer_load *layer = &workload->load->layers[call->layer];
    numbers += layer->experts - workload->load->experts;
    int32_t begin = workload->call_count ? workload->calls[workload->call_count - 1].end : 0;
    struct mk_demand *demands = workload->demands + begin;
    int32_t count = 0;
    bool idle = !call->shared;
    for (int64_t i = 0; i < call->tokens * call->top_k; i++) {
        if (call->ids[i] < 0) continue;
        idle = false;
        int32_t number = numbers[call->ids[i]];
        if (number != DROPPED && !tokens[number]++) demands[count++].expert = number;
    }
    if (idle) return; /* the real cache never hears of such a call */
    qsort(demands, count, sizeof *demands, by_expert);
    for (int32_t i = 0; i < count; i++) {
        demands[i].tokens = tokens[demands[i].expert];
        tokens[demands[i].expert] = 0;
    }
    int32_t shared = numbers[layer->shape.experts];
    if (call->shared && shared != DROPPED)
        demands[count++] = (struct mk_demand){shared, (int32_t)call->tokens};
    workload->calls[workload->call_count++] =
        (struct workload_call){(int32_t)call->layer, (int32_t)call->tokens, begin, begin + count};
}

static moekit_status fill(struct workload *workload, const struct mk_recording *recording,
                          int32_t *numbers, int32_t *tokens, moekit_error *error) {
    const struct load *load = workload->load;
    workload->experts = calloc(load->used, sizeof *workload->experts);
    workload->firsts = calloc(load->layer_count + 1, sizeof *workload->firsts);
    workload->calls = calloc(load->calls, sizeof *workload->calls);
    if (!numbers || !tokens || !workload->experts || !workload->firsts || !workload->calls)
        return mk_fail_memory(error, "a simulation");
    MK_TRY(choose_experts(workload, numbers, error));
    workload->demands = calloc(workload->demand_count + 1, sizeof *workload->demands);
    if (!workload->demands) return mk_fail_memory(error, "a simulation");
    for (int64_t i = 0; i < recording->call_count; i++)
        add_call(workload, &recording->calls[i], numbers, tokens);
    return MOEKIT_OK;
}

moekit_status workload_make(struct workload *workload, const struct mk_recording *recording,
                            const struct load *load, bool exact, moekit_error *error) {
    *workload =
        (struct workload){.load = load, .sample_stride = exact ? 1 : choose_sample_stride(load)};
    int32_t *numbers = calloc(load->expert_places, sizeof *numbers);
    int32_t *tokens = calloc(load->most_experts, sizeof *tokens);
    moekit_status status = fill(workload, recording, numbers, tokens, error);
    free(numbers);
    free(tokens);
    return status;
}

void workload_free(struct workload *workload) {
    free(workload->experts);
    free(workload->firsts);
    free(workload->calls);
    free(workload->demands);
}
