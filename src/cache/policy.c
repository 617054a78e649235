#include "cache/policy.h"

#include "base/numbers.h"
#include <stdlib.h>

/* In tokens. One call counts as at most two half-lives, so that a prompt does not erase the
 * history. */
enum { HALF_LIFE = 32, LONGEST_STEP = 2 * HALF_LIFE };

static const float seeded_weight = 0.5F;
static const float least_frequency = 1e-9F; /* keeps frequencies from becoming denormal */

moekit_status mk_policy_add(struct mk_policy *policy, struct mk_usage *usage, int64_t experts,
                            moekit_error *error) {
    float *frequencies = calloc(experts, sizeof *usage->frequencies + sizeof *usage->priorities);
    if (!frequencies) return mk_fail_memory(error, "a layer's usage");
    *usage = (struct mk_usage){.experts = experts,
                               .frequencies = frequencies,
                               .priorities = (uint8_t *)(frequencies + experts),
                               .last_turn = policy->turn++,
                               .weakest = -1};
    MK_LIST_PREPEND(&policy->layers, usage);
    policy->layer_count++;
    return MOEKIT_OK;
}

void mk_policy_remove(struct mk_policy *policy, struct mk_usage *usage) {
    MK_LIST_REMOVE(&policy->layers, usage);
    policy->layer_count--;
    free(usage->frequencies);
}

void mk_policy_observe(struct mk_policy *policy, struct mk_usage *usage,
                       const struct mk_demand *demands, int64_t count, int64_t tokens) {
    /* Calls of one layer in a row are one turn. */
    if (usage->last_turn != policy->turn) usage->last_turn = ++policy->turn;
    float kept = exp2f(-(float)mk_min(tokens, LONGEST_STEP) / HALF_LIFE);
    usage->weight = usage->weight * kept + (1 - kept);
    for (int64_t e = 0; e < usage->experts; e++)
        usage->frequencies[e] =
            usage->frequencies[e] > least_frequency ? usage->frequencies[e] * kept : 0;
    for (int64_t i = 0; i < count; i++)
        usage->frequencies[demands[i].expert] +=
            (1 - kept) * (float)demands[i].tokens / (float)tokens;
    usage->stale = true;
}

void mk_usage_seed(struct mk_usage *usage, int64_t expert, float frequency) {
    usage->weight = seeded_weight;
    usage->frequencies[expert] = frequency * seeded_weight;
}

/* The probability that the layer's next turn uses the expert. An expert that a running call needs
 * gets a value above 1, which is higher for the lower ids, since the call takes those first. */
static double chance(const struct mk_usage *usage, int64_t expert) {
    if (usage->priorities[expert] == MK_NEEDED) return (double)(2 + usage->experts - expert);
    if (usage->priorities[expert] == MK_PREFETCHED) return 1;
    float frequency = usage->frequencies[expert] + least_frequency;
    return frequency < usage->weight ? frequency / usage->weight
           : usage->weight > 0       ? 1
                                     : least_frequency;
}

static void find_weakest(struct mk_usage *usage) {
    double least = INFINITY;
    usage->weakest = -1;
    usage->stale = false;
    for (int64_t e = 0; e < usage->experts; e++) {
        if (usage->priorities[e] == MK_UNEVICTABLE || chance(usage, e) >= least) continue;
        least = chance(usage, e);
        usage->weakest = e;
    }
}

/* Once a layer is overdue this grows again, so that the experts of a model that has gone idle are
 * evicted. */
double mk_policy_time_to_use(const struct mk_policy *policy, const struct mk_usage *usage,
                             int64_t expert) {
    double p = chance(usage, expert);
    if (p > 1) return -p;
    double sweep = (double)policy->layer_count;
    return fabs(sweep - (double)(policy->turn - usage->last_turn)) + sweep * (1 / p - 1);
}

struct mk_usage *mk_policy_victim(struct mk_policy *policy) {
    struct mk_usage *victim = NULL;
    double latest = -INFINITY;
    for (struct mk_usage *usage = policy->layers.first; usage; usage = usage->next) {
        if (usage->stale) find_weakest(usage);
        if (usage->weakest < 0) continue;
        double time = mk_policy_time_to_use(policy, usage, usage->weakest);
        if (time <= latest) continue;
        latest = time;
        victim = usage;
    }
    return victim;
}

int64_t mk_read_ahead(int64_t budget, int64_t bytes) {
    enum { FEWEST = 2, MOST = 16, FRACTION_OF_BUDGET = 8 };
    return mk_max(FEWEST, mk_min(MOST, budget / FRACTION_OF_BUDGET / bytes));
}
