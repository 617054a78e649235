/* Routing that favours resident experts, for one token. */
#ifndef MK_LAYER_RESIDENT_RULE_H
#define MK_LAYER_RESIDENT_RULE_H

#include "layer/route.h"
#include <moekit/resident.h>

/* Copies a caller's rule, and refuses one that cannot be followed. */
moekit_status mk_resident_rule_read(moekit_resident_rule *rule, const moekit_resident_rule *given,
                                    moekit_error *error);

/* What the rule did to one token. */
struct mk_change {
    int32_t picks, replaced, skipped;
    float lost_weight;
};

/* Revises what mk_route_token() has just given, from the scratch that it left. */
struct mk_change mk_revise_token(const moekit_routing *routing, const moekit_resident_rule *rule,
                                 float *scratch, int32_t *ids, float *weights);

#endif
