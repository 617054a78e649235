/* A family is one row of a table: what its layers compute, and how each container says so. */
#ifndef MK_FAMILY_FAMILIES_H
#define MK_FAMILY_FAMILIES_H

#include "family/scope.h"

/* The stems of a feed-forward network's matrices, and how they are stored. A stem is a tensor's
 * name without the layer's prefix and without a suffix such as ".weight". A '#' stands for the
 * expert's number. Routed experts whose stems have none are stacked in one tensor. */
struct mk_ffn_names {
    const char *gate, *up, *down;
    bool fused;       /* `up` holds the gate's rows too */
    bool interleaved; /* in its even rows, instead of its first half */
    /* Stored as [inputs, outputs]. For fused matrices, the shapes decide instead. */
    bool up_transposed, down_transposed;
    bool flattened; /* a stack's first two axes are one */
};

#define MK_PROJ_NAMES(stem)                                                                        \
    { .gate = stem "gate_proj", .up = stem "up_proj", .down = stem "down_proj" }

/* The parts around the experts, which few families have. See moekit_layer_spec. */
struct mk_optional_names {
    const char *latent_in, *latent_out; /* stems */
    const char *norms[MK_NORM_PLACES];  /* the gains' whole names; "" for a norm without one */
};

/* The tensors of a safetensors checkpoint. `block` is relative to the layer, and the others to the
 * block, but for those that start with "../". */
struct mk_hf_names {
    const char *block, *router, *correction_bias;
    struct mk_ffn_names experts;
    const char *shared_block; /* NULL without a shared expert */
    struct mk_ffn_names shared;
    const char *shared_router;
    struct mk_optional_names optional;
    const char *weights_scale; /* one number that multiplies the routing weights */
    const char *expert_scales; /* one number for each expert's output */
    const char *output_bias;
    bool router_transposed;
    bool dense_mlp_beside; /* "mlp." is the engine's, and no other name for the block */
    /* Used in place of these if its router is there. The usual renamings need none: see
     * hf_names.c. */
    const struct mk_hf_names *renamed;
};

enum mk_layer_rule {
    MK_ALL_LAYERS,
    MK_IF_ENABLED,      /* enable_moe_block */
    MK_SPARSE_STEP,     /* mlp_only_layers and decoder_sparse_step */
    MK_AFTER_DENSE,     /* mlp_layer_types, else a count of dense layers and moe_layer_freq */
    MK_ENUMERATED,      /* the same, but moe_layers_enum comes before the count */
    MK_BLOCK_TYPES,     /* layers_block_type, else hybrid_override_pattern */
    MK_INTERLEAVED,     /* moe_layers, else interleave_moe_layer_step */
    MK_RANGE_OF_LAYERS, /* moe_layer_start_index, moe_layer_end_index and moe_layer_interval */
    MK_PERIODIC,        /* expert_layer_period and expert_layer_offset */
};

/* The key is norm_topk_prob in a config, and expert_weights_norm in GGUF. */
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

enum mk_score_key { MK_FIXED_SCORE, MK_SCORING_FUNC, MK_EXPERT_SELECTION_FN };

/* Which experts have a limit on their gate and up. */
enum mk_limit_rule { MK_NO_LIMIT, MK_LIMIT_FOR_ALL, MK_LIMIT_FOR_ROUTED, MK_LIMIT_FOR_EACH };

/* The output's factor, in a layer that has a shared expert. */
enum mk_shared_blend { MK_SUM, MK_AVERAGE, MK_SUM_OVER_ROOT_TWO };

enum mk_presence { MK_ABSENT, MK_OPTIONAL, MK_REQUIRED };

#define MK_NO_DEFAULT (-1.0F)

/* A key's name may be several spellings with spaces between them, and NULL means the usual ones.
 * The numbers are transformers' defaults for absent keys. A float of 0 means that the family has no
 * such key. */
struct mk_hf_family {
    const struct mk_hf_names *names;
    const char *layers_key, *hidden_key;
    const char *experts_config; /* the object that holds the experts' keys, if they have one */
    const char *intermediate_key, *latent_key;
    /* The shared expert's size is the stated one, or else `shared_experts` times the routed one. */
    const char *shared_size_key;
    int shared_experts;       /* with a key for its size: 1 if that key is required */
    bool shared_size_is_each; /* the stated size is multiplied by their count too */
    bool shared_are_routed;   /* see fixed_experts in moekit_routing */
    int identity_experts;

    enum mk_layer_rule layers;
    const char *dense_key;
    int dense_layers, hash_layers;

    enum mk_score_key score_key;
    enum mk_renormalize renormalize;
    enum mk_group_rule group_rule;
    int groups, groups_used;
    const char *scale_key;
    float scale, temperature, logit_factor, jitter, renormalize_epsilon;
    bool has_logit_cap;

    const char *activation_key; /* "" if the model's code reads none */
    const char *limit_key, *shared_limit_key, *gate_cap_key, *up_cap_key;
    float limit, gate_cap, up_cap;

    float epsilon, output_epsilon; /* of the norms; the second if the outputs' has its own */
    float gain_offset;
    int fp8_block; /* the block size of FP8 scales; 0 for the usual one */
    bool colibri;  /* Colibri's packed formats can be read for it */
};

/* What llama.cpp takes from an architecture's name. Converters have already folded some of a
 * config's numbers into the tensors. */
struct mk_gguf_family {
    bool score_key; /* expert_gating_func overrides the family's score */
    bool guesses;   /* it stands for several generations: see gguf_dialect.c */
    enum mk_renormalize renormalize;
    enum mk_presence correction_bias, shared;
    const struct mk_ffn_names *shared_names; /* NULL for the usual ones */
    bool shared_router, hash_layers, ignores_groups;
    bool pruned; /* a layer may have fewer experts than the key says */
    float limit;
    const char *latent_key;
    struct mk_optional_names optional;
    const char *output_epsilon_key;
    const char *outside; /* the starts of tensors that are named like the block's, but are not */
};

struct mk_family {
    const char *name;
    /* Lists with spaces between their words, or NULL. Where rows share an architecture, the first
     * of them reads it. */
    const char *model_types, *architectures;
    const char *refusal; /* why moekit cannot run it */

    moekit_score score;
    bool router_bias, bias_on_logits;
    moekit_activation activation;
    bool ungated, expert_biases, weight_on_input;
    enum mk_limit_rule limits;
    bool limit_after_activation;
    enum mk_shared_blend blend;
    bool router_gain_over_root; /* the gain of the router's norm is divided by sqrt(hidden) */
    bool output_gain_first;     /* see moekit_norm */

    struct mk_hf_family hf;
    struct mk_gguf_family gguf;
};

extern const struct mk_family mk_families[];
extern const int64_t mk_family_count;

/* Returns NULL if there is none. `name` is a model type or an architecture. */
const struct mk_family *mk_family_find(enum mk_container container, const char *name);

/* Sets the catalog's family and its name, or refuses one that is unknown or cannot be run. */
void mk_family_choose(struct mk_scope *scope, struct mk_catalog *catalog, const char *name);

#endif
