#include "cache/slots.h"

#include "base/numbers.h"
#include <stdlib.h>

/* An upload reads an expert, writes it to pinned memory, and has the bus read it there. That takes
 * as much of the host's bandwidth as computing three misses does. With one upload for every four
 * hits, the cache therefore saves more than it costs, however poor its hit rate is. */
static const double uploads_per_hit = 0.25;

moekit_status mk_slots_add(struct mk_slots *slots, struct mk_slot_layer *layer, int64_t experts,
                           moekit_error *error) {
    *layer = (struct mk_slot_layer){.entries = malloc(experts * sizeof *layer->entries)};
    moekit_status status = layer->entries
                               ? mk_policy_add(&slots->policy, &layer->usage, experts, error)
                               : mk_fail_memory(error, "a layer's place in the device's cache");
    if (status != MOEKIT_OK) {
        free(layer->entries);
        return status;
    }
    for (int64_t e = 0; e < experts; e++) layer->entries[e] = (struct mk_slot_entry){MK_NO_SLOT, 0};
    slots->experts += experts;
    return MOEKIT_OK;
}

static void settle(struct mk_slot_layer *layer, int64_t expert) {
    bool idle = mk_slots_has(layer, expert) && !layer->entries[expert].holds;
    mk_usage_set_priority(&layer->usage, expert, idle ? MK_IDLE : MK_UNEVICTABLE);
}

/* Returns the slot that the expert had. */
static int32_t evict(struct mk_slot_layer *layer, int64_t expert) {
    int32_t slot = layer->entries[expert].slot;
    layer->entries[expert].slot = MK_NO_SLOT;
    layer->resident--;
    settle(layer, expert);
    return slot;
}

static void evict_all(struct mk_slots *slots, struct mk_slot_layer *layer) {
    for (int64_t e = 0; e < layer->usage.experts; e++)
        if (mk_slots_has(layer, e)) mk_slots_give_back(slots, evict(layer, e));
}

void mk_slots_remove(struct mk_slots *slots, struct mk_slot_layer *layer) {
    evict_all(slots, layer);
    slots->experts -= layer->usage.experts;
    mk_policy_remove(&slots->policy, &layer->usage);
    free(layer->entries);
}

int64_t mk_slots_divide(const struct mk_slots *slots, int64_t slot_bytes, int64_t *budget,
                        int64_t *wanted) {
    double fitting = (double)*budget * (double)slots->experts / (double)*wanted;
    int64_t count = mk_min((int64_t)fmin(fitting, (double)slots->experts), *budget / slot_bytes);
    *wanted -= slots->experts * slot_bytes;
    *budget -= count * slot_bytes;
    return count;
}

/* The window needs two slots, so that one fills while the other is multiplied. It is at most an
 * eighth of a larger cache, so that a prompt leaves the rest to decoding. */
static int64_t window_for(int64_t count, int64_t experts) {
    if (count < 4 || count >= experts) return 0;
    return mk_max(2, mk_min(count / 8, MK_MOST_WINDOW));
}

moekit_status mk_slots_reset(struct mk_slots *slots, int64_t count, moekit_error *error) {
    int32_t *list = count ? malloc(count * sizeof *list) : NULL;
    if (count && !list) return mk_fail_memory(error, "the list of a device's slots");
    slots->window = window_for(count, slots->experts);
    int64_t shared_out = count - slots->window;
    int64_t before = 0;
    for (struct mk_usage *usage = slots->policy.layers.first; usage; usage = usage->next) {
        struct mk_slot_layer *layer = (struct mk_slot_layer *)usage;
        evict_all(slots, layer);
        /* Rounding the running total, not each share, leaves no slot over. */
        layer->share = (before + usage->experts) * shared_out / slots->experts -
                       before * shared_out / slots->experts;
        before += usage->experts;
    }
    free(slots->free);
    slots->free = list;
    slots->count = slots->free_count = count;
    for (int64_t i = 0; i < count; i++) list[i] = (int32_t)(count - 1 - i);
    return MOEKIT_OK;
}

void mk_slots_hold(struct mk_slot_layer *layer, int64_t expert, int change) {
    layer->entries[expert].holds += change;
    settle(layer, expert);
}

int32_t mk_slots_take(struct mk_slots *slots) {
    if (slots->free_count) return slots->free[--slots->free_count];
    struct mk_usage *victim = mk_policy_victim(&slots->policy);
    if (!victim) return MK_NO_SLOT;
    slots->evictions++;
    return evict((struct mk_slot_layer *)victim, victim->weakest);
}

void mk_slots_put(struct mk_slots *slots, struct mk_slot_layer *layer, int64_t expert, int32_t slot,
                  bool filled) {
    if (!filled) mk_slots_give_back(slots, slot);
    layer->entries[expert].slot = filled ? slot : MK_NO_SLOT;
    layer->resident += filled;
    settle(layer, expert);
}

bool mk_slots_prefer(struct mk_slots *slots, const struct mk_slot_layer *layer, int64_t expert) {
    const struct mk_usage *victim = mk_policy_victim(&slots->policy);
    return victim && mk_policy_time_to_use(&slots->policy, &layer->usage, expert) <
                         mk_policy_time_to_use(&slots->policy, victim, victim->weakest);
}

/* Returns -1 if there is no miss left. */
static int32_t likeliest_miss(const struct mk_slot_layer *layer, const struct mk_demand *demands,
                              int64_t count) {
    const float *frequencies = layer->usage.frequencies;
    int32_t best = -1;
    for (int64_t i = 0; i < count; i++) {
        int32_t expert = demands[i].expert;
        if (layer->entries[expert].slot != MK_NO_SLOT) continue;
        if (best < 0 || frequencies[expert] > frequencies[best]) best = expert;
    }
    return best;
}

int mk_slots_admit(struct mk_slots *slots, struct mk_slot_layer *layer,
                   const struct mk_demand *demands, int64_t count, int most,
                   struct mk_admission admissions[MK_MOST_ADMISSIONS]) {
    int64_t hits = 1; /* every call earns a little, or an empty cache would stay empty */
    for (int64_t i = 0; i < count; i++) hits += mk_slots_has(layer, demands[i].expert);
    slots->credit = fmin(slots->credit + uploads_per_hit * (double)hits, MK_MOST_ADMISSIONS);
    int admitted = 0;
    for (; admitted < most && slots->credit >= 1; admitted++) {
        int32_t expert = likeliest_miss(layer, demands, count);
        if (expert < 0 || !(slots->free_count || mk_slots_prefer(slots, layer, expert))) break;
        admissions[admitted] = (struct mk_admission){expert, mk_slots_take(slots)};
        layer->entries[expert].slot = MK_SLOT_FILLING;
        slots->credit--;
    }
    return admitted;
}
