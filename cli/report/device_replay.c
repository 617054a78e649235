#include "report/device_replay.h"

#include "base/numbers.h"
#include <stdlib.h>

static struct replayed_pool *pool_for(struct device_replay *replay, int64_t bytes) {
    struct replayed_pool *pool = replay->pools;
    while (pool < replay->pools + replay->pool_count && pool->slot_bytes != bytes) pool++;
    if (pool < replay->pools + replay->pool_count) return pool;
    replay->pool_count++;
    *pool = (struct replayed_pool){.slot_bytes = bytes};
    return pool;
}

moekit_status device_replay_open(struct device_replay *replay, const struct load *load,
                                 int64_t budget, moekit_error *error) {
    *replay =
        (struct device_replay){load, calloc(load->layer_count, sizeof *replay->layers),
                               calloc(load->layer_count, sizeof *replay->pools),
                               calloc(load->expert_places, sizeof *replay->experts),
                               .demands = calloc(load->most_experts, sizeof *replay->demands)};
    if (!replay->layers || !replay->pools || !replay->experts || !replay->demands)
        return mk_fail_memory(error, "a simulation");
    int64_t wanted = 0;
    for (int64_t i = 0; i < load->layer_count; i++) {
        const struct mk_layer_shape *shape = &load->layers[i].shape;
        struct replayed_layer *layer = &replay->layers[i];
        struct replayed_pool *pool = pool_for(replay, shape->bytes[0]);
        MK_TRY(mk_slots_add(&pool->slots, &layer->slotted, shape->experts, error));
        layer->pool = pool;
        layer->experts = replay->experts + (load->layers[i].experts - load->experts);
        wanted += shape->experts * shape->bytes[0];
    }
    for (struct replayed_pool *p = replay->pools; p < replay->pools + replay->pool_count; p++)
        MK_TRY(mk_slots_reset(&p->slots,
                              mk_slots_divide(&p->slots, p->slot_bytes, &budget, &wanted), error));
    return MOEKIT_OK;
}

void device_replay_close(struct device_replay *replay) {
    for (int64_t i = 0; replay->layers && i < replay->load->layer_count; i++)
        if (replay->layers[i].pool)
            mk_slots_remove(&replay->layers[i].pool->slots, &replay->layers[i].slotted);
    for (int64_t i = 0; i < replay->pool_count; i++)
        mk_slots_reset(&replay->pools[i].slots, 0, NULL);
    free(replay->layers);
    free(replay->pools);
    free(replay->experts);
    free(replay->demands);
}

void device_replay_begin(struct device_replay *replay, const struct mk_trace_call *call,
                         int64_t hits[PLACEMENT_COUNT]) {
    const struct replayed_layer *layer = &replay->layers[call->layer];
    replay->demand_count = 0;
    for (const int32_t *id = call->ids; id < call->ids + call->tokens * call->top_k; id++)
        if (*id >= 0 && !layer->experts[*id].tokens++)
            replay->demands[replay->demand_count++].expert = *id;
    for (struct mk_demand *d = replay->demands; d < replay->demands + replay->demand_count; d++) {
        struct replayed_expert *expert = &layer->experts[d->expert];
        d->tokens = expert->tokens;
        expert->picks += expert->tokens;
        expert->tokens = 0;
        hits[PLACEMENT_MOEKIT] += mk_slots_has(&layer->slotted, d->expert);
        hits[PLACEMENT_LRU] += expert->in_lru;
        hits[PLACEMENT_FIXED] += expert->fixed;
    }
}

/* LRU uploads every miss, however many there are. */
static void touch(struct replayed_pool *pool, struct replayed_expert *expert) {
    if (expert->in_lru) MK_LIST_REMOVE(&pool->lru, expert);
    pool->lru_count += !expert->in_lru;
    expert->in_lru = true;
    MK_LIST_APPEND(&pool->lru, expert);
}

static void drop_oldest(struct replayed_pool *pool) {
    for (; pool->lru_count > pool->slots.count; pool->lru_count--) {
        struct replayed_expert *oldest = pool->lru.first;
        oldest->in_lru = false;
        MK_LIST_REMOVE(&pool->lru, oldest);
    }
}

/* The hits are held while the misses are admitted, as they are in a real call. */
int device_replay_end(struct device_replay *replay, const struct mk_trace_call *call) {
    struct replayed_layer *layer = &replay->layers[call->layer];
    struct mk_slot_layer *slotted = &layer->slotted;
    struct mk_slots *slots = &layer->pool->slots;
    const struct mk_demand *end = replay->demands + replay->demand_count;
    mk_policy_observe(&slots->policy, &slotted->usage, replay->demands, replay->demand_count,
                      call->tokens);
    for (const struct mk_demand *d = replay->demands; d < end; d++) {
        if (mk_slots_has(slotted, d->expert)) mk_slots_hold(slotted, d->expert, 1);
        touch(layer->pool, &layer->experts[d->expert]);
    }
    drop_oldest(layer->pool);
    struct mk_admission admissions[MK_MOST_ADMISSIONS];
    int count = mk_slots_admit(slots, slotted, replay->demands, replay->demand_count,
                               MK_MOST_ADMISSIONS, admissions);
    for (const struct mk_demand *d = replay->demands; d < end; d++)
        if (mk_slots_has(slotted, d->expert)) mk_slots_hold(slotted, d->expert, -1);
    for (int i = 0; i < count; i++)
        mk_slots_put(slots, slotted, admissions[i].expert, admissions[i].slot, true);
    return count;
}

void device_replay_fix(struct device_replay *replay) {
    for (const struct replayed_layer *layer = replay->layers;
         layer < replay->layers + replay->load->layer_count; layer++) {
        const struct mk_slots *slots = &layer->pool->slots;
        int64_t experts = layer->slotted.usage.experts;
        for (int32_t e = 0; e < experts; e++)
            replay->demands[e] = (struct mk_demand){e, layer->experts[e].picks};
        mk_sort_by_tokens(replay->demands, experts);
        for (int64_t i = 0; i < experts * slots->count / slots->experts; i++)
            layer->experts[replay->demands[i].expert].fixed = true;
    }
}
