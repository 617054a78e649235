#include "gpu/cache/claim.h"

#include "gpu/cache/pools.h"
#include "os/clock.h"

static struct mk_member *member_of(const moekit_layer *layer) { return layer->offloaded->member; }

void mk_claim_take(struct mk_claim *claim, struct mk_arena *arena) {
    int64_t experts = mk_stored_experts(claim->layer);
    claim->hits = MK_TAKE(arena, struct mk_demand, experts);
    claim->misses = MK_TAKE(arena, struct mk_demand, experts);
    claim->transfers = MK_TAKE(arena, struct mk_transfer, experts);
}

/* A slot counts as filled only once its upload has ended well, so no kernel sees half an expert. */
static void transfer_ended(struct mk_transfer *transfer, moekit_status status,
                           const moekit_error *error) {
    struct mk_member *member = member_of(transfer->layer);
    moekit_device_cache *cache = member->cache;
    struct mk_claim *claim = transfer->claim;
    bool filled = status == MOEKIT_OK;
    pthread_mutex_lock(&cache->lock);
    transfer->running = false;
    transfer->filled = filled;
    member->uploads--;
    cache->uploads--;
    cache->counters.uploads += filled;
    cache->counters.failed_uploads += !filled;
    cache->counters.bytes_uploaded += filled * member->sizes.block;
    if (!claim)
        mk_slots_put(&member->pool->slots, &member->slotted, transfer->expert, transfer->slot,
                     filled);
    else if (!filled) claim->failure = *error;
    else claim->seconds[MK_BUS] = mk_seconds_now() - claim->started;
    mk_device_cache_unlock(cache);
}

static struct mk_transfer transfer_for(struct mk_claim *claim, int32_t expert, int32_t slot) {
    return (struct mk_transfer){claim->layer, claim->view, expert, slot, .claim = claim};
}

static void queue(struct mk_transfer *transfer) {
    struct mk_member *member = member_of(transfer->layer);
    transfer->running = true;
    member->uploads++;
    member->cache->uploads++;
    mk_uploaders_queue(member->cache->uploaders, transfer);
}

static void queue_up_to(struct mk_claim *claim, int64_t end) {
    if (!claim->queued) claim->started = mk_seconds_now();
    while (claim->queued < mk_min(end, claim->transfer_count))
        queue(&claim->transfers[claim->queued++]);
}

/* Waits for the queued transfers, and gives back every slot that the claim has taken. */
static void end_transfers(struct mk_claim *claim) {
    struct mk_member *member = member_of(claim->layer);
    struct mk_slots *slots = &member->pool->slots;
    for (int64_t i = 0; i < claim->queued; i++)
        while (claim->transfers[i].running) mk_device_cache_await_change(member->cache);
    for (const struct mk_transfer *t = claim->transfers; t < claim->transfers + claim->kept; t++)
        mk_slots_put(slots, &member->slotted, t->expert, t->slot, t->filled);
    for (int64_t i = 0; i < claim->window; i++) mk_slots_give_back(slots, claim->window_slots[i]);
}

static moekit_status status_of(const struct mk_claim *claim, moekit_error *error) {
    if (claim->failure.status != MOEKIT_OK && error) *error = claim->failure;
    return claim->failure.status;
}

/* Uploads a layer's share of the slots: its most used experts, or without a profile its first. */
static moekit_status fill_share(struct mk_claim filling, moekit_error *error) {
    struct mk_member *member = member_of(filling.layer);
    struct mk_slots *slots = &member->pool->slots;
    int64_t experts = member->slotted.usage.experts;
    for (int32_t e = 0; e < experts; e++)
        filling.misses[e] =
            (struct mk_demand){e, (int32_t)mk_min(filling.layer->offloaded->uses[e], INT32_MAX)};
    mk_sort_by_tokens(filling.misses, experts);
    for (int64_t i = 0; i < member->slotted.share && slots->free_count; i++)
        if (!mk_slots_has(&member->slotted, filling.misses[i].expert))
            filling.transfers[filling.kept++] =
                transfer_for(&filling, filling.misses[i].expert, mk_slots_take(slots));
    filling.transfer_count = filling.kept;
    queue_up_to(&filling, filling.kept);
    end_transfers(&filling);
    member->unfilled = filling.failure.status != MOEKIT_OK;
    return status_of(&filling, error);
}

static void find_hits(struct mk_claim *claim) {
    const struct mk_slot_layer *slotted = &member_of(claim->layer)->slotted;
    claim->hit_count = claim->miss_count = 0;
    for (const struct mk_demand *d = claim->demands; d < claim->demands + claim->count; d++)
        if (mk_slots_has(slotted, d->expert)) claim->hits[claim->hit_count++] = *d;
        else claim->misses[claim->miss_count++] = *d;
}

static void hold_hits(const struct mk_claim *claim, int change) {
    for (int64_t i = 0; i < claim->hit_count; i++)
        mk_slots_hold(&member_of(claim->layer)->slotted, claim->hits[i].expert, change);
}

static double work_of(enum mk_worker worker, const struct mk_demand *demands, int64_t count) {
    double work = 0;
    for (int64_t i = 0; i < count; i++) work += mk_expert_work(worker, demands[i].tokens);
    return work;
}

/* Sorts a prompt's misses, and returns how many of the first are worth uploading. */
static int64_t choose_uploads(struct mk_claim *claim) {
    const struct mk_member *member = member_of(claim->layer);
    int64_t least = member->cache->options.upload_tokens;
    find_hits(claim);
    mk_sort_by_tokens(claim->misses, claim->miss_count);
    if (!least)
        return mk_split_misses(&member->pool->rates,
                               work_of(MK_DEVICE, claim->hits, claim->hit_count), claim->misses,
                               claim->miss_count)
            .uploads;
    int64_t count = 0;
    while (count < claim->miss_count && claim->misses[count].tokens >= least) count++;
    return count;
}

static void borrow_window(struct mk_claim *claim, int64_t uploads) {
    struct mk_slots *slots = &member_of(claim->layer)->pool->slots;
    while (claim->window < mk_min(uploads, slots->window)) {
        int32_t slot = mk_slots_take(slots);
        if (slot == MK_NO_SLOT) return;
        claim->window_slots[claim->window++] = slot;
    }
}

/* A prompt keeps what it uploads while its layer has less than its share. Beyond that it replaces
 * at most a sixteenth of the share, so that it does not flush what decoding needs. */
static void keep_the_busiest(struct mk_claim *claim, int64_t uploads) {
    struct mk_member *member = member_of(claim->layer);
    struct mk_slots *slots = &member->pool->slots;
    const struct mk_slot_layer *slotted = &member->slotted;
    int64_t replacements = slotted->share / 16;
    for (; !member->cache->options.fixed && claim->kept < uploads; claim->kept++) {
        int32_t expert = claim->misses[claim->kept].expert;
        bool may_keep = slots->free_count
                            ? slotted->resident + claim->kept < slotted->share
                            : replacements-- > 0 && mk_slots_prefer(slots, slotted, expert);
        if (!may_keep) return;
        claim->transfers[claim->kept] = transfer_for(claim, expert, mk_slots_take(slots));
    }
}

static void plan_prompt(struct mk_claim *claim) {
    borrow_window(claim, choose_uploads(claim));
    int64_t uploads = choose_uploads(claim); /* the window may have taken the slots of some hits */
    hold_hits(claim, 1);
    keep_the_busiest(claim, uploads);
    claim->transfer_count = claim->window ? uploads : claim->kept;
    for (int64_t i = claim->kept; i < claim->transfer_count; i++)
        claim->transfers[i] = transfer_for(claim, claim->misses[i].expert,
                                           claim->window_slots[(i - claim->kept) % claim->window]);
    queue_up_to(claim, claim->kept + claim->window);
}

static void admit_in_background(struct mk_claim *claim) {
    struct mk_member *member = member_of(claim->layer);
    moekit_device_cache *cache = member->cache;
    struct mk_transfer *idle[MK_MOST_ADMISSIONS];
    int room = 0;
    for (int i = 0; i < MK_COUNT(cache->background) && room < MK_COUNT(idle); i++)
        if (!cache->background[i].running) idle[room++] = &cache->background[i];
    struct mk_admission admissions[MK_MOST_ADMISSIONS];
    int count = mk_slots_admit(&member->pool->slots, &member->slotted, claim->demands, claim->count,
                               room, admissions);
    for (int i = 0; i < mk_min(count, room); i++) {
        *idle[i] = transfer_for(claim, admissions[i].expert, admissions[i].slot);
        idle[i]->claim = NULL;
        queue(idle[i]);
    }
}

static bool is_prompt(const struct mk_claim *claim) {
    return claim->tokens > MK_MOST_DECODED_TOKENS;
}

static moekit_status plan(struct mk_claim *claim, moekit_error *error) {
    struct mk_member *member = member_of(claim->layer);
    moekit_device_cache *cache = member->cache;
    claim->view = member->view;
    bool takes_bus = is_prompt(claim) || member->unfilled;
    if (takes_bus) {
        while (cache->streaming) mk_device_cache_await_change(cache);
        cache->streaming = member;
        while (member->uploads) mk_device_cache_await_change(cache);
    }
    moekit_status status = member->unfilled ? fill_share(*claim, error) : MOEKIT_OK;
    if (status == MOEKIT_OK) {
        mk_policy_observe(&member->pool->slots.policy, &member->slotted.usage, claim->demands,
                          claim->count, claim->tokens);
        if (is_prompt(claim)) {
            plan_prompt(claim);
        } else {
            find_hits(claim);
            hold_hits(claim, 1);
        }
    }
    if (takes_bus && !claim->transfer_count) cache->streaming = NULL;
    if (status == MOEKIT_OK && !cache->options.fixed && cache->streaming != member)
        admit_in_background(claim);
    return status;
}

moekit_status mk_claim_begin(struct mk_claim *claim, moekit_error *error) {
    moekit_device_cache *cache = member_of(claim->layer)->cache;
    MK_TRY(mk_device_cache_lock(cache, error));
    moekit_status status = mk_pools_prepare(cache, transfer_ended, error);
    if (status == MOEKIT_OK) {
        cache->calls++;
        status = plan(claim, error);
        cache->calls -= status != MOEKIT_OK;
    }
    cache->counters.hits += claim->hit_count;
    cache->counters.misses += claim->miss_count;
    cache->counters.streamed += claim->transfer_count;
    mk_device_cache_unlock(cache);
    return status;
}

void mk_claim_advance(struct mk_claim *claim, int64_t done) {
    moekit_device_cache *cache = member_of(claim->layer)->cache;
    pthread_mutex_lock(&cache->lock);
    queue_up_to(claim, mk_max(done, claim->kept) + claim->window);
    pthread_mutex_unlock(&cache->lock);
}

moekit_status mk_claim_await(struct mk_claim *claim, int64_t first, int64_t end,
                             moekit_error *error) {
    moekit_device_cache *cache = member_of(claim->layer)->cache;
    pthread_mutex_lock(&cache->lock);
    for (int64_t i = first; i < end; i++)
        while (claim->transfers[i].running) mk_device_cache_await_change(cache);
    moekit_status status = status_of(claim, error);
    pthread_mutex_unlock(&cache->lock);
    return status;
}

static void update_rates(const struct mk_claim *claim, struct mk_rates *rates) {
    int64_t streamed = claim->transfer_count;
    for (int worker = 0; worker < MK_WORKERS; worker++) {
        double work = worker == MK_CPU
                          ? work_of(worker, claim->misses + streamed, claim->miss_count - streamed)
                          : work_of(worker, claim->misses, streamed);
        mk_rates_update(rates, worker, work, claim->seconds[worker]);
    }
}

void mk_claim_end(struct mk_claim *claim, bool succeeded) {
    struct mk_member *member = member_of(claim->layer);
    moekit_device_cache *cache = member->cache;
    pthread_mutex_lock(&cache->lock);
    end_transfers(claim);
    hold_hits(claim, -1);
    if (claim->transfer_count) cache->streaming = NULL;
    if (succeeded && is_prompt(claim) && claim->miss_count)
        update_rates(claim, &member->pool->rates);
    cache->calls--;
    mk_device_cache_unlock(cache);
}
