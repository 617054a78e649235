#include "report/simulation.h"

#include "base/numbers.h"
#include "cache/records.h"
#include "report/priority_set.h"

_Static_assert((int64_t)MK_RECORDS_MOST_BYTES <= PRIORITY_SET_CAPACITY,
               "a request takes at least a byte of the trace");

enum { NO_VICTIM = -1 };

struct entry {
    int32_t priority; /* of its last request, in an eviction order */
    bool resident;
    bool missed; /* by the call that holds it */
};

struct cache {
    const struct workload *workload;
    struct entry *entries; /* by expert */
    int64_t budget, free_bytes;
    int64_t most_held; /* by a call at once */
    int64_t hits;
    double hit_file_bytes;

    /* Either moekit's policy, or an eviction order with the priorities of the idle experts. */
    struct mk_policy policy;
    struct mk_usage *usages; /* by layer */
    const struct eviction_order *order;
    struct priority_set idle;

    /* The running call holds the demands from `released` to `held`, of which `reading` missed.
     * None from `needed_end` on is resident. */
    const struct workload_call *call;
    int32_t released, held, reading, needed_end;
};

static int32_t expert_at(const struct cache *cache, int32_t demand) {
    return workload_expert(cache->workload, cache->call, demand);
}

static void set_priority(struct cache *cache, int32_t demand, enum mk_eviction_priority priority) {
    mk_usage_set_priority(&cache->usages[cache->call->layer],
                          cache->workload->demands[demand].expert, priority);
}

static int32_t take_policy_victim(struct cache *cache, bool even_needed) {
    struct mk_usage *usage = mk_policy_victim(&cache->policy);
    if (!usage || (usage->priorities[usage->weakest] == MK_NEEDED && !even_needed))
        return NO_VICTIM;
    int32_t victim = cache->workload->firsts[usage - cache->usages] + (int32_t)usage->weakest;
    mk_usage_set_priority(usage, usage->weakest, MK_UNEVICTABLE);
    return victim;
}

static int32_t take_ordered_victim(struct cache *cache, bool even_needed) {
    int32_t priority = priority_set_least(&cache->idle);
    if (priority >= 0) {
        priority_set_remove(&cache->idle, priority);
        return cache->order->experts[priority];
    }
    while (even_needed && cache->needed_end > cache->held) {
        int32_t expert = expert_at(cache, --cache->needed_end);
        if (cache->entries[expert].resident) return expert;
    }
    return NO_VICTIM;
}

static bool make_room(struct cache *cache, int64_t bytes) {
    bool even_needed = cache->held - cache->released < 2;
    while (cache->free_bytes < bytes) {
        int32_t victim = cache->order ? take_ordered_victim(cache, even_needed)
                                      : take_policy_victim(cache, even_needed);
        if (victim == NO_VICTIM) return false;
        cache->entries[victim].resident = false;
        cache->free_bytes += cache->workload->experts[victim].bytes;
    }
    return true;
}

static void begin_call(struct cache *cache, const struct workload_call *call) {
    cache->call = call;
    cache->released = cache->held = call->begin;
    cache->needed_end = call->end;
    if (!cache->order)
        mk_policy_observe(&cache->policy, &cache->usages[call->layer],
                          cache->workload->demands + call->begin, call->end - call->begin,
                          call->tokens);
    for (int32_t i = call->begin; i < call->end; i++) {
        const struct entry *entry = &cache->entries[expert_at(cache, i)];
        if (!entry->resident) continue;
        if (cache->order) priority_set_remove(&cache->idle, entry->priority);
        else set_priority(cache, i, MK_NEEDED);
    }
}

static void hold_more(struct cache *cache, int64_t read_ahead) {
    for (; cache->held < cache->call->end && cache->held - cache->released < cache->most_held;
         cache->held++) {
        const struct expert_load *expert = &cache->workload->experts[expert_at(cache, cache->held)];
        struct entry *entry = &cache->entries[expert_at(cache, cache->held)];
        entry->missed = !entry->resident;
        if (entry->missed) {
            if (cache->reading == read_ahead || !make_room(cache, expert->bytes)) return;
            cache->free_bytes -= expert->bytes;
            cache->reading++;
            entry->resident = true;
        } else {
            cache->hits++;
            cache->hit_file_bytes += (double)expert->file_bytes;
            if (!cache->order) set_priority(cache, cache->held, MK_UNEVICTABLE);
        }
    }
}

/* The first held expert, and those after it that need no read. */
static void release_ready(struct cache *cache) {
    do {
        struct entry *entry = &cache->entries[expert_at(cache, cache->released)];
        cache->reading -= entry->missed;
        if (cache->order) {
            entry->priority = cache->order->priorities[cache->released];
            priority_set_add(&cache->idle, entry->priority);
        } else {
            set_priority(cache, cache->released, MK_IDLE);
        }
    } while (++cache->released < cache->held &&
             !cache->entries[expert_at(cache, cache->released)].missed);
}

static void run_calls(struct cache *cache) {
    const struct workload *workload = cache->workload;
    for (const struct workload_call *call = workload->calls;
         call < workload->calls + workload->call_count; call++) {
        const int64_t *bytes = workload->load->layers[call->layer].shape.bytes;
        int64_t read_ahead = mk_read_ahead(cache->budget, mk_max(bytes[0], bytes[1]));
        read_ahead = mk_ceil_div(read_ahead, workload->sample_stride);
        for (begin_call(cache, call); cache->released < call->end; release_ready(cache))
            hold_more(cache, read_ahead);
    }
}

/* The budget for a sample of the experts. The read in flight takes one expert's memory however few
 * are sampled, so only the rest is scaled. */
static int64_t sample_budget(const struct workload *workload, int64_t budget) {
    const struct load *load = workload->load;
    if (budget >= load->used_bytes) return budget;
    int64_t one = workload->bytes / workload->expert_count;
    double share = (double)(budget - one) / (double)(load->used_bytes - one);
    return mk_max(load->largest_bytes, one + llround(share * (double)(workload->bytes - one)));
}

static moekit_status open_cache(struct cache *cache, moekit_error *error) {
    const struct workload *workload = cache->workload;
    const struct load *load = workload->load;
    cache->free_bytes =
        workload->sample_stride > 1 ? sample_budget(workload, cache->budget) : cache->budget;
    cache->entries = calloc(workload->expert_count, sizeof *cache->entries);
    cache->usages = calloc(load->layer_count, sizeof *cache->usages);
    if (!cache->entries || !cache->usages ||
        (cache->order && !priority_set_make(&cache->idle, workload->demand_count)))
        return mk_fail_memory(error, "a simulation");
    for (int64_t i = 0; !cache->order && i < load->layer_count; i++) {
        int64_t experts = workload->firsts[i + 1] - workload->firsts[i];
        MK_TRY(mk_policy_add(&cache->policy, &cache->usages[i], mk_max(1, experts), error));
    }
    return MOEKIT_OK;
}

static void close_cache(struct cache *cache) {
    while (cache->usages && cache->policy.layer_count)
        mk_policy_remove(&cache->policy, &cache->usages[cache->policy.layer_count - 1]);
    priority_set_free(&cache->idle);
    free(cache->usages);
    free(cache->entries);
}

static struct outcome outcome_of(const struct cache *cache) {
    const struct workload *workload = cache->workload;
    int64_t repeats = workload->demand_count - workload->expert_count;
    if (cache->hits == repeats) return (struct outcome){.hit_rate = 1};
    double repeated_bytes = 0;
    for (int64_t e = 0; e < workload->expert_count; e++)
        repeated_bytes +=
            (double)(workload->experts[e].requests - 1) * (double)workload->experts[e].file_bytes;
    double read_share = fmax(0, repeated_bytes - cache->hit_file_bytes) / fmax(1, repeated_bytes);
    return (struct outcome){
        (double)cache->hits / (double)repeats,
        read_share * workload->load->requested_file_bytes / (double)workload->load->tokens,
    };
}

moekit_status simulate(const struct workload *workload, enum policy policy,
                       const struct eviction_order *order, int64_t budget, struct outcome *outcome,
                       moekit_error *error) {
    struct cache cache = {
        .workload = workload,
        .budget = budget,
        .order = policy == POLICY_MOEKIT ? NULL : order,
        /* Reading ahead can only cost hits, so a policy that is to bound all others does not. */
        .most_held = policy == POLICY_OPTIMAL ? 1 : INT64_MAX,
    };
    moekit_status status = open_cache(&cache, error);
    if (status == MOEKIT_OK) {
        run_calls(&cache);
        *outcome = outcome_of(&cache);
    }
    close_cache(&cache);
    return status;
}
