/* Model families as Hugging Face checkpoints store them. Defaults are those of transformers. */
#ifndef MK_FAMILY_HF_FAMILIES_H
#define MK_FAMILY_HF_FAMILIES_H

#include "family/block.h"

struct mk_hf_names {
    const char *block;                    /* relative to the layer */
    const char *router, *correction_bias; /* these and `experts` are relative to the block */
    struct mk_ffn_names experts;
    const char *shared_block; /* relative to the layer; NULL without a shared expert */
    struct mk_ffn_names shared;
    const char *shared_router; /* relative to the block */
    /* The names that transformers 5 has in memory, if they differ. It has a block and a router, and
     * whatever else is renamed. */
    const struct mk_hf_names *renamed;
};

#define MK_PROJ_NAMES(stem)                                                                        \
    { stem "gate_proj", stem "up_proj", stem "down_proj", false }

enum mk_layer_rule {
    MK_ALL_LAYERS,
    MK_SPARSE_STEP, /* mlp_only_layers and decoder_sparse_step */
    MK_AFTER_DENSE, /* mlp_layer_types, else first_k_dense_replace and moe_layer_freq */
    MK_BLOCK_TYPES, /* layers_block_type, else hybrid_override_pattern */
};

/* What norm_topk_prob does. */
enum mk_renormalize {
    MK_ALWAYS,
    MK_NEVER,
    MK_BY_KEY_ELSE_NO,
    MK_BY_KEY_ELSE_YES,
    MK_BY_KEY_UNLESS_TOP_1,
};

enum mk_group_rule {
    MK_NO_GROUPS,
    MK_GROUPS_BY_METHOD, /* only if topk_method asks; a group scores as its best expert */
    MK_GROUPS_BY_KEYS,
};

/* The numbers are defaults for absent keys. A `scale`, `limit` or `temperature` of 0 means that the
 * family has no such key. */
struct mk_hf_family {
    const char *model_type;
    const struct mk_hf_names *names;
    const char *intermediate_key;        /* NULL: moe_intermediate_size */
    const char *shared_intermediate_key; /* NULL: n_shared_experts times the routed size */
    int shared_experts;                  /* with a key for its size: 1 if that key is required */
    enum mk_layer_rule layers;
    int dense_layers, hash_layers;
    moekit_score score;
    enum mk_renormalize renormalize;
    enum mk_group_rule group_rule;
    int groups, groups_used;
    float scale, limit, temperature;
    moekit_activation activation;
    int fp8_block;  /* the block size of FP8 scales; 0 for the usual one */
    bool score_key; /* scoring_func may choose another score */
    bool colibri;   /* Colibri's packed formats can be read for it */
};

/* Returns NULL if there is none. Ignores a "_text" at the end of the type. */
const struct mk_hf_family *mk_hf_family_find(const char *model_type);

#endif
