/* The parts of an MoE block that both containers describe alike. */
#ifndef MK_FAMILY_BLOCK_H
#define MK_FAMILY_BLOCK_H

#include "family/keys.h"
#include "family/stack.h"

/* The stems of a feed-forward network's matrices. A '#' stands for the expert's number; routed
 * experts without one are stacked. */
struct mk_ffn_names {
    const char *gate, *up, *down;
    bool fused; /* `up` holds the gate's rows too */
};

struct mk_ffn {
    const char *block; /* goes before each stem */
    const struct mk_ffn_names *names;
    int64_t hidden, intermediate_size;
    bool transposed, interleaved;
};

struct mk_name mk_ffn_stem(const char *block, const char *pattern, int64_t expert);

/* Allocates description->experts. The routing and the activation must be set. */
void mk_read_experts(struct mk_scope *scope, const struct mk_ffn *ffn,
                     struct mk_description *description);

void mk_read_shared_expert(struct mk_scope *scope, const struct mk_ffn *ffn,
                           struct mk_description *description);

/* Sets the number of experts, and of those that a token uses. */
void mk_read_counts(struct mk_keys keys, const char *experts_key, const char *top_k_key,
                    moekit_routing *routing);

/* A count of 0 or 1 means no groups. */
void mk_read_groups(struct mk_keys keys, const char *count_key, int64_t default_count,
                    const char *used_key, int64_t default_used, moekit_routing *routing);

/* A hash layer's table. */
void mk_read_token_experts(struct mk_scope *scope, const struct mk_tensor *table,
                           struct mk_description *description);

/* Refuses experts that work in a width of their own, between two projections. */
void mk_refuse_latent_experts(struct mk_keys keys);

#endif
