/* The parts of an MoE block that are read in the same way from GGUF and from safetensors. */
#ifndef MK_FAMILY_BLOCK_H
#define MK_FAMILY_BLOCK_H

#include "family/families.h"
#include "family/keys.h"
#include "family/stack.h"

struct mk_ffn {
    const char *block; /* goes before each stem */
    struct mk_ffn_names names;
    int64_t hidden, intermediate_size;
};

/* Joins a block's name and a name within it. "../" leaves the block. */
struct mk_name mk_in_block(const char *block, const char *name);

struct mk_name mk_ffn_stem(const char *block, const char *pattern, int64_t expert);

/* Allocates description->experts, and reads the routed experts that are neither fixed nor identity
 * experts. The routing must be set. */
void mk_read_experts(struct mk_scope *scope, const struct mk_ffn *ffn,
                     struct mk_description *description);

void mk_read_fixed_experts(struct mk_scope *scope, const struct mk_ffn *ffn,
                           struct mk_description *description);

void mk_read_shared_expert(struct mk_scope *scope, const struct mk_ffn *ffn,
                           struct mk_description *description);

/* Reads top_k and the number of experts, and adds the identity experts to that. */
void mk_read_counts(struct mk_keys keys, const char *experts_key, const char *top_k_key,
                    int64_t identity_experts, moekit_routing *routing);

/* A count of 0 or 1 means no groups. */
void mk_read_groups(struct mk_keys keys, const char *count_key, int64_t default_count,
                    const char *used_key, int64_t default_used, moekit_routing *routing);

/* Reads a hash layer's table of experts by token id. */
void mk_read_token_experts(struct mk_scope *scope, const struct mk_tensor *table,
                           struct mk_description *description);

/* Says whether to renormalise. `key` is that of the rules that have one. */
bool mk_read_renormalize(struct mk_keys keys, const char *key, enum mk_renormalize rule,
                         int64_t top_k);

/* Refuses a router without the bias that its family has. */
void mk_check_router_bias(struct mk_scope *scope, const char *stem, const struct mk_source *router);

#endif
