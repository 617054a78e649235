#include "report/simulation.h"

#include "base/numbers.h"
#include "cache/records.h"
#include "report/rank_set.h"

_Static_assert((int64_t)MK_RECORDS_MOST_BYTES <= RANK_SET_CAPACITY, "a request takes a byte");

enum { NO_VICTIM = -1 };

struct slot {
    int32_t rank; /* of its last request, under a ranking */
    bool resident;
    bool missed; /* by the call that holds it */
};

struct cache {
    const struct workload *workload;
    struct slot *slots; /* by expert */
    int64_t budget, room;
    int64_t most_held; /* by a call at once */
    int64_t hits;
    double hit_file_bytes;

    /* Either moekit's policy, or a ranking with the ranks of the experts that no call needs. */
    struct mk_policy policy;
    struct mk_usage *usages; /* by layer */
    const struct ranking *ranking;
    struct rank_set spare;

    /* The running call holds the demands from `released` to `held`, of which `reading` missed.
     * None from `wanted_end` on is resident. */
    const struct step *step;
    int32_t released, held, reading, wanted_end;
};

static int32_t expert_at(const struct cache *cache, int32_t demand) {
    return workload_expert(cache->workload, cache->step, demand);
}

static void tell_policy(struct cache *cache, int32_t demand, enum mk_eviction_priority priority) {
    mk_usage_set_priority(&cache->usages[cache->step->layer],
                          cache->workload->demands[demand].expert, priority);
}

static int32_t take_policy_victim(struct cache *cache, bool even_wanted) {
    struct mk_usage *usage = mk_policy_victim(&cache->policy);
    if (!usage || (usage->priorities[usage->weakest] == MK_NEEDED && !even_wanted))
        return NO_VICTIM;
    int32_t victim = cache->workload->firsts[usage - cache->usages] + (int32_t)usage->weakest;
    mk_usage_set_priority(usage, usage->weakest, MK_UNEVICTABLE);
    return victim;
}

static int32_t take_ranked_victim(struct cache *cache, bool even_wanted) {
    int32_t rank = rank_set_least(&cache->spare);
    if (rank >= 0) {
        rank_set_remove(&cache->spare, rank);
        return cache->ranking->experts[rank];
    }
    while (even_wanted && cache->wanted_end > cache->held) {
        int32_t expert = expert_at(cache, --cache->wanted_end);
        if (cache->slots[expert].resident) return expert;
    }
    return NO_VICTIM;
}

static bool make_room(struct cache *cache, int64_t bytes) {
    bool even_wanted = cache->held - cache->released < 2;
    while (cache->room < bytes) {
        int32_t victim = cache->ranking ? take_ranked_victim(cache, even_wanted)
                                        : take_policy_victim(cache, even_wanted);
        if (victim == NO_VICTIM) return false;
        cache->slots[victim].resident = false;
        cache->room += cache->workload->experts[victim].bytes;
    }
    return true;
}

static void begin_call(struct cache *cache, const struct step *step) {
    cache->step = step;
    cache->released = cache->held = step->begin;
    cache->wanted_end = step->end;
    if (!cache->ranking)
        mk_policy_observe(&cache->policy, &cache->usages[step->layer],
                          cache->workload->demands + step->begin, step->end - step->begin,
                          step->tokens);
    for (int32_t i = step->begin; i < step->end; i++) {
        const struct slot *slot = &cache->slots[expert_at(cache, i)];
        if (!slot->resident) continue;
        if (cache->ranking) rank_set_remove(&cache->spare, slot->rank);
        else tell_policy(cache, i, MK_NEEDED);
    }
}

static void hold_more(struct cache *cache, int64_t read_ahead) {
    for (; cache->held < cache->step->end && cache->held - cache->released < cache->most_held;
         cache->held++) {
        const struct expert_load *expert = &cache->workload->experts[expert_at(cache, cache->held)];
        struct slot *slot = &cache->slots[expert_at(cache, cache->held)];
        slot->missed = !slot->resident;
        if (slot->missed) {
            if (cache->reading == read_ahead || !make_room(cache, expert->bytes)) return;
            cache->room -= expert->bytes;
            cache->reading++;
            slot->resident = true;
        } else {
            cache->hits++;
            cache->hit_file_bytes += (double)expert->file_bytes;
            if (!cache->ranking) tell_policy(cache, cache->held, MK_UNEVICTABLE);
        }
    }
}

/* The first held expert, and those after it that need no read. */
static void release_ready(struct cache *cache) {
    do {
        struct slot *slot = &cache->slots[expert_at(cache, cache->released)];
        cache->reading -= slot->missed;
        if (cache->ranking) {
            slot->rank = cache->ranking->ranks[cache->released];
            rank_set_add(&cache->spare, slot->rank);
        } else {
            tell_policy(cache, cache->released, MK_IDLE);
        }
    } while (++cache->released < cache->held &&
             !cache->slots[expert_at(cache, cache->released)].missed);
}

static void run_calls(struct cache *cache) {
    const struct workload *workload = cache->workload;
    for (const struct step *step = workload->steps; step < workload->steps + workload->step_count;
         step++) {
        const int64_t *bytes = workload->load->layers[step->layer].shape.bytes;
        int64_t read_ahead = mk_read_ahead(cache->budget, mk_max(bytes[0], bytes[1]));
        read_ahead = mk_ceil_div(read_ahead, workload->stride);
        for (begin_call(cache, step); cache->released < step->end; release_ready(cache))
            hold_more(cache, read_ahead);
    }
}

/* One expert's room goes to the read under way, in a sample as in the whole. The rest is scaled. */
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
    cache->room = workload->stride > 1 ? sample_budget(workload, cache->budget) : cache->budget;
    cache->slots = calloc(workload->expert_count, sizeof *cache->slots);
    cache->usages = calloc(load->layer_count, sizeof *cache->usages);
    if (!cache->slots || !cache->usages ||
        (cache->ranking && !rank_set_make(&cache->spare, workload->demand_count)))
        return mk_fail_memory(error, "a simulation");
    for (int64_t i = 0; !cache->ranking && i < load->layer_count; i++) {
        int64_t experts = workload->firsts[i + 1] - workload->firsts[i];
        MK_TRY(mk_policy_add(&cache->policy, &cache->usages[i], mk_max(1, experts), error));
    }
    return MOEKIT_OK;
}

static void close_cache(struct cache *cache) {
    while (cache->usages && cache->policy.layer_count)
        mk_policy_remove(&cache->policy, &cache->usages[cache->policy.layer_count - 1]);
    rank_set_free(&cache->spare);
    free(cache->usages);
    free(cache->slots);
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
                       const struct ranking *ranking, int64_t budget, struct outcome *outcome,
                       moekit_error *error) {
    struct cache cache = {
        .workload = workload,
        .budget = budget,
        .ranking = policy == POLICY_MOEKIT ? NULL : ranking,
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
