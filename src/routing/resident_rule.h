/* Routing that favours resident experts, for one token. */
#ifndef MK_ROUTING_RESIDENT_RULE_H
#define MK_ROUTING_RESIDENT_RULE_H

#include "routing/top_k.h"
#include <moekit/resident.h>

#define MK_LARGEST_BONUS 40.0F
/* A floor for the divisor in renormalising, since the rule may pick experts with tiny scores. */
#define MK_LEAST_SUM 0x1p-14F

static inline bool mk_rule_acts(const moekit_routing *routing, const moekit_resident_rule *rule) {
    return rule->protect < mk_winners(routing) && (rule->bonus > 0 || rule->skip_below > 0);
}

/* Copies a caller's rule, and refuses one that cannot be followed. */
moekit_status mk_resident_rule_read(moekit_resident_rule *rule, const moekit_resident_rule *given,
                                    moekit_error *error);

/* What the rule did to one token. */
struct mk_token_stats {
    int32_t picks, replaced, skipped;
    float lost_weight;
};

void mk_add_token_stats(moekit_routing_stats *routing_stats, struct mk_token_stats stats);

/* Changes the ids and weights that mk_route_token() has just given, using the scratch that it
 * left. */
struct mk_token_stats mk_apply_resident_rule(const moekit_routing *routing,
                                             const moekit_resident_rule *rule, float *scratch,
                                             int32_t *ids, float *weights);

#endif
