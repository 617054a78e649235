#include "cache/claim.h"

#include "base/clock.h"
#include "base/threads.h"
#include "cache/slots.h"

enum { MISSED = 1, ARRIVED = 2 };

void mk_claim_take(struct mk_claim *claim, int64_t experts, struct mk_arena *arena) {
    claim->demands = MK_TAKE(arena, struct mk_demand, experts + 1);
    claim->arrivals = MK_TAKE(arena, int32_t, experts + 1);
    claim->marks = MK_TAKE(arena, uint8_t, experts + 1);
    claim->missing = MK_TAKE(arena, int32_t, (experts + 1) * MK_PROJECTIONS);
}

static struct mk_entry *entry_at(const struct mk_claim *claim, int64_t position) {
    return &claim->tenant->entries[claim->demands[position].expert];
}

static void begin(struct mk_claim *claim, int64_t tokens) {
    struct mk_tenant *tenant = claim->tenant;
    claim->ready = claim->released = claim->held = 0;
    memset(claim->marks, 0, claim->count);
    if (tokens) {
        mk_policy_observe(&tenant->cache->policy, &tenant->usage, claim->demands, claim->count,
                          tokens);
        mk_profile_observe(tenant->profiled, claim->demands, claim->count, tokens);
    }
    for (int64_t i = 0; i < claim->count; i++) entry_at(claim, i)->wants++;
    for (int64_t e = 0; e < tenant->usage.experts; e++) {
        struct mk_entry *entry = &tenant->entries[e];
        if (!entry->wants && !entry->expected) continue;
        /* A wrong guess that no reader has started on need not be read at all. */
        bool needed = entry->wants || entry->holds || entry->pinned;
        if (!needed && entry->queue && !entry->next_matrix) mk_entry_dequeue(entry);
        entry->expected = false;
        mk_entry_settle(entry);
    }
}

static void release_before(struct mk_claim *claim, int64_t end) {
    for (; claim->released < end; claim->released++) {
        struct mk_entry *entry = entry_at(claim, claim->released);
        entry->holds -= claim->released < claim->held;
        entry->wants--;
        mk_entry_settle(entry);
    }
}

static void hold_more(struct mk_claim *claim) {
    moekit_cache *cache = claim->tenant->cache;
    int64_t allowed = mk_read_ahead(cache->counters.budget, claim->tenant->largest);
    for (int64_t i = claim->released; i < claim->held; i++) allowed -= claim->marks[i] & MISSED;
    for (; claim->held < claim->count; claim->held++) {
        struct mk_entry *entry = entry_at(claim, claim->held);
        bool missed = entry->residence == MK_ABSENT;
        if (missed && allowed-- <= 0) return;
        /* An expert that a call still needs goes only to keep one read beside one computation. */
        mk_entry_fetch(entry, &cache->urgent,
                       claim->held - claim->released < 2 ? MK_WANTED : MK_EXPECTED);
        if (entry->residence == MK_ABSENT) return;
        claim->marks[claim->held] = missed ? MISSED : 0;
        cache->counters.misses += missed;
        cache->counters.hits += !missed;
        entry->holds++;
        mk_entry_settle(entry);
    }
}

static moekit_status collect_arrivals(struct mk_claim *claim, moekit_error *error) {
    hold_more(claim);
    claim->arrival_count = 0;
    for (int64_t i = claim->released; i < claim->held; i++) {
        const struct mk_entry *entry = entry_at(claim, i);
        MK_TRY(mk_entry_status(entry, error));
        if (entry->residence != MK_RESIDENT || claim->marks[i] & ARRIVED) continue;
        claim->marks[i] |= ARRIVED;
        claim->arrivals[claim->arrival_count++] = (int32_t)i;
    }
    while (claim->ready < claim->held && claim->marks[claim->ready] & ARRIVED) claim->ready++;
    return MOEKIT_OK;
}

struct wait {
    struct mk_claim *claim;
    bool patient;
};

static void await_loads(const struct mk_claim *claim) {
    for (int64_t i = claim->released; i < claim->held; i++) mk_entry_await(entry_at(claim, i));
}

static moekit_status await_arrivals(void *context, moekit_error *error) {
    struct wait *wait = context;
    moekit_cache *cache = wait->claim->tenant->cache;
    double start = mk_seconds_now();
    pthread_mutex_lock(&cache->lock);
    /* A few tokens take little computing. A step for each arrival would cost more, as its workers
     * spin at barriers on cores that the readers need. */
    if (wait->patient && wait->claim->held == wait->claim->count) await_loads(wait->claim);
    moekit_status status;
    while ((status = collect_arrivals(wait->claim, error)) == MOEKIT_OK &&
           !wait->claim->arrival_count)
        pthread_cond_wait(&cache->changed, &cache->lock);
    cache->counters.seconds_waited += mk_seconds_now() - start;
    pthread_mutex_unlock(&cache->lock);
    return status;
}

static moekit_status load_all_at_once(struct mk_claim *claim, moekit_error *error) {
    int64_t missing = 0;
    for (int32_t i = 0; i < claim->count; i++) {
        claim->arrivals[i] = i;
        for (int32_t p = 0; p < MK_PROJECTIONS; p++) {
            int32_t matrix = claim->demands[i].expert * MK_PROJECTIONS + p;
            if (!mk_weights_ready(&claim->store->weights[matrix]))
                claim->missing[missing++] = matrix;
        }
    }
    claim->released = 0;
    claim->arrival_count = claim->ready = claim->count;
    return mk_store_load(claim->store, claim->missing, missing, claim->threads, error);
}

moekit_status mk_claim_run(struct mk_claim *claim, int64_t tokens, mk_claim_step *step,
                           const void *context, moekit_error *error) {
    if (!claim->tenant || !claim->count) {
        MK_TRY(load_all_at_once(claim, error));
        return step(claim, context, error);
    }
    moekit_cache *cache = claim->tenant->cache;
    MK_TRY(mk_cache_lock(cache, error));
    begin(claim, tokens);
    struct wait wait = {claim, tokens > 0 && tokens <= MK_SMALL_BATCH};
    moekit_status status = MOEKIT_OK;
    while (status == MOEKIT_OK && claim->ready < claim->count) {
        release_before(claim, claim->ready);
        status = collect_arrivals(claim, error);
        mk_cache_unlock(cache);
        if (status == MOEKIT_OK && !claim->arrival_count)
            status = mk_together(claim->threads, await_arrivals, &wait, error); /* workers sleep */
        if (status == MOEKIT_OK) status = step(claim, context, error);
        pthread_mutex_lock(&cache->lock);
    }
    await_loads(claim); /* after a failure, so that the next call does not inherit theirs */
    release_before(claim, claim->count);
    mk_cache_unlock(cache);
    return status;
}
