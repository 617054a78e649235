#include "bench/streaming.h"

#include "bench/timing.h"
#include "bench/traffic.h"
#include "cache/trace.h"
#include "json.h"
#include "layer/layer.h"
#include "os/clock.h"
#include "progress.h"
#include "summary.h"

/* The cache fills before it is timed, for at most this many times --seconds. */
enum { LONGEST_WARM_UP = 10 };

struct tally {
    struct summed_counters before;
    int64_t calls, tokens;
    double seconds;
};

static moekit_status time_one_call(struct calls *calls, struct tally *tally, moekit_error *error) {
    calls_advance(calls);
    double start = mk_seconds_now();
    MK_TRY(calls_forward(calls, error));
    tally->seconds += mk_seconds_now() - start;
    tally->calls++;
    tally->tokens += calls->tokens;
    return caching_call_finished(&calls->caching, error);
}

static moekit_status measure(struct calls *calls, int64_t tokens, struct tally *tally,
                             moekit_error *error) {
    MK_TRY(calls_set_tokens(calls, tokens, error));
    struct tally warming = {0};
    moekit_cache_counters now;
    do {
        MK_TRY(time_one_call(calls, &warming, error));
        now = calls_totals(calls).cache;
        progress_show("filling the cache, MB", now.resident_bytes / 1000000,
                      mk_min(now.budget, now.expert_bytes) / 1000000);
    } while (!now.evictions && now.resident_bytes < now.expert_bytes &&
             warming.seconds < LONGEST_WARM_UP * calls->plan.seconds);
    *tally = (struct tally){.before = calls_totals(calls)};
    calls->caching.routing_stats = moekit_default_routing_stats();
    do {
        MK_TRY(time_one_call(calls, tally, error));
        progress_show("seconds timed", (int64_t)tally->seconds, (int64_t)calls->plan.seconds);
    } while (tally->seconds < calls->plan.seconds);
    return MOEKIT_OK;
}

static moekit_status find_layer(const struct layer_set *set, const struct mk_layer_shape *shape,
                                const moekit_layer **layer, moekit_error *error) {
    for (int64_t i = 0; i < set->count; i++) {
        *layer = set->layers[i];
        if ((*layer)->index == shape->index)
            return mk_check_equal("a layer's expert count in the trace", shape->experts,
                                  "the model's", (*layer)->info.experts, error);
    }
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "the trace uses layer %" PRId64
                   ", which is not among the MoE layers being timed",
                   shape->index);
}

static moekit_status replay(struct calls *calls, const struct mk_recording *recording,
                            struct tally *tally, moekit_error *error) {
    const moekit_layer *layer = NULL;
    if (!recording->call_count) return mk_fail(error, MOEKIT_ERR_FORMAT, "the trace has no calls");
    for (int64_t i = 0; i < recording->layer_count; i++)
        MK_TRY(find_layer(&calls->set, &recording->layers[i], &layer, error));
    *tally = (struct tally){.before = calls_totals(calls)};
    for (const struct mk_trace_call *call = recording->calls; tally->calls < recording->call_count;
         call++, tally->calls++) {
        progress_show("calls", tally->calls, recording->call_count);
        MK_TRY(find_layer(&calls->set, &recording->layers[call->layer], &layer, error));
        int64_t top_k = calls->set.info.top_k; /* the arrays hold this many ids a token */
        MK_TRY(calls_set_tokens(calls, call->tokens * mk_max(1, mk_ceil_div(call->top_k, top_k)),
                                error));
        calls_fill_input(calls);
        for (int64_t i = 0; i < call->tokens * call->top_k; i++) calls->weights[i] = 1;
        double start = mk_seconds_now();
        MK_TRY(calls->set.processes->experts(
            layer, calls->workspace, call->shared ? MOEKIT_ALL_EXPERTS : MOEKIT_ROUTED_EXPERTS,
            calls->x, call->tokens, call->ids, calls->weights, call->top_k, calls->y, error));
        tally->seconds += mk_seconds_now() - start;
        tally->tokens += call->tokens;
        MK_TRY(caching_call_finished(&calls->caching, error));
    }
    return MOEKIT_OK;
}

static void print_row(const struct calls *calls, const struct tally *tally, bool json,
                      double verified_error) {
    struct summed_counters totals = calls_totals(calls);
    struct traffic traffic = traffic_between(&tally->before, &totals);
    moekit_cache_counters now = totals.cache;
    bool distributed = calls->set.processes->ranks > 1;
    int64_t tokens = (tally->tokens + tally->calls / 2) / mk_max(1, tally->calls);
    int64_t hits = now.hits - tally->before.cache.hits;
    int64_t misses = now.misses - tally->before.cache.misses;
    int64_t bytes = now.bytes_read - tally->before.cache.bytes_read;
    double milliseconds = tally->seconds * 1e3 / (double)tally->calls;
    double hit_rate = (double)hits / (double)mk_max(1, hits + misses);
    double read_rate = (double)bytes / tally->seconds / 1e9;
    double waiting = (now.seconds_waited - tally->before.cache.seconds_waited) / tally->seconds;
    progress_clear();
    if (!json) {
        printf("%7" PRId64 " %12.3f %9.1f%% %11.2f %8.0f%% %10s", tokens, milliseconds,
               100 * hit_rate, read_rate, 100 * waiting, bytes_text(now.resident_bytes).text);
        if (distributed) print_traffic(traffic, tokens);
        putchar('\n');
        if (caching_has_rule(&calls->caching))
            print_routing_stats(stdout, &calls->caching.routing_stats);
        return;
    }
    json_object *object = layer_set_json_row(&calls->set, tokens, milliseconds, verified_error);
    put_integer(object, "calls", tally->calls);
    put_integer(object, "hits", hits);
    put_integer(object, "misses", misses);
    put_real(object, "hit_rate", hit_rate);
    put_integer(object, "bytes_read", bytes);
    put_real(object, "read_gb_per_s", read_rate);
    put_real(object, "waiting_share", waiting);
    put_integer(object, "budget", now.budget);
    put_integer(object, "resident_bytes", now.resident_bytes);
    put_integer(object, "expert_bytes", now.expert_bytes);
    if (distributed) put_traffic(object, traffic, tokens);
    const moekit_routing_stats *routing_stats = &calls->caching.routing_stats;
    if (routing_stats->tokens)
        put_real(object, "lost_weight", routing_stats->lost_weight / (double)routing_stats->tokens);
    print_json(object);
}

moekit_status time_streaming(struct calls *calls, const struct arguments *arguments,
                             double verified_error, moekit_error *error) {
    bool json = arguments->flags[FLAG_JSON];
    if (!json) {
        moekit_cache_counters counters = calls_totals(calls).cache;
        print_layer_set(&calls->set, arguments, verified_error);
        printf("  cache    %s for %s of experts\n\n", bytes_text(counters.budget).text,
               bytes_text(counters.expert_bytes).text);
        printf(" tokens   ms a layer   hit rate   GB/s read   waiting   resident%s\n",
               calls->set.processes->ranks > 1 ? traffic_heading : "");
    }
    struct tally tally;
    const char *trace = arguments->flags[FLAG_REPLAY];
    for (int i = 0; !trace && i < calls->plan.count; i++) {
        fflush(stdout);
        MK_TRY(measure(calls, calls->plan.counts[i], &tally, error));
        print_row(calls, &tally, json, verified_error);
    }
    if (!trace) return MOEKIT_OK;
    struct mk_recording recording;
    moekit_status status = mk_recording_read(&recording, trace, error);
    if (status == MOEKIT_OK) status = replay(calls, &recording, &tally, error);
    mk_recording_free(&recording);
    if (status == MOEKIT_OK) print_row(calls, &tally, json, verified_error);
    return status;
}
