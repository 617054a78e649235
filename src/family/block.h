/* The parts of an MoE block that are read in the same way from GGUF and from safetensors. */
#ifndef MK_FAMILY_BLOCK_H
#define MK_FAMILY_BLOCK_H

#include "family/keys.h"
#include "family/stack.h"

/* The stems of a feed-forward network's matrices. A stem is a tensor's name without the layer's
 * prefix and without a suffix such as ".weight". A '#' stands for the expert's number. Routed
 * experts whose stems have none are stacked in one tensor. */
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

/* Reads the number of experts and top_k. */
void mk_read_counts(struct mk_keys keys, const char *experts_key, const char *top_k_key,
                    moekit_routing *routing);

/* A count of 0 or 1 means no groups. */
void mk_read_groups(struct mk_keys keys, const char *count_key, int64_t default_count,
                    const char *used_key, int64_t default_used, moekit_routing *routing);

/* Reads a hash layer's table of experts by token id. */
void mk_read_token_experts(struct mk_scope *scope, const struct mk_tensor *table,
                           struct mk_description *description);

/* Refuses latent MoE, whose experts work between two extra projections at a hidden size of their
 * own. */
void mk_refuse_latent_experts(struct mk_keys keys);

#endif
