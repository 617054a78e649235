/* From logits to ids and routing weights, by the portable kernel that knows every rule. */
#ifndef MK_GPU_ROUTING_H
#define MK_GPU_ROUTING_H

#include "gpu/device.h"

struct mk_device_pass;

struct mk_device_routing {
    moekit_resident_rule rule;
    moekit_routing_stats *routing_stats; /* or NULL */
    moekit_device_array logits, keys, resident, changes;

    /* Of the chunk in hand. */
    moekit_device_array token_ids;
    int64_t later_tokens; /* of the call, after the chunk */
};

void mk_cut_routing(const struct mk_device_pass *pass, int64_t tokens, struct mk_cutter *cutter);

/* Gives a rule that has no list of resident experts those that a device cache holds now. */
moekit_status mk_list_cached_experts(const struct mk_device_pass *pass, moekit_error *error);

/* The layer's rule and the call's, as kernels read them. */
struct mk_gpu_route mk_route_rule(const struct mk_device_pass *pass);

moekit_status mk_route_chunk(const struct mk_device_pass *pass, moekit_error *error);

#endif
