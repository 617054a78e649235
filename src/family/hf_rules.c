#include "family/hf_rules.h"

#include "base/numbers.h"
#include "family/block.h"

static const struct mk_family *family_of(struct mk_keys keys) {
    return keys.scope->catalog->family;
}

struct mk_name mk_hf_experts_key(struct mk_keys keys) {
    static const char NAMES[] = "n_routed_experts num_local_experts num_experts moe_num_experts";
    struct mk_name key = mk_key_spelling(keys, NULL, NAMES);
    return mk_key(keys, key.text) ? key : mk_name("num_experts");
}

int64_t mk_hf_count_shared(struct mk_keys keys, int64_t most) {
    struct mk_name key =
        mk_key_spelling(keys, NULL, "n_shared_experts num_shared_experts moe_num_shared_experts");
    return mk_key_integer(keys, key.text, family_of(keys)->hf.shared_experts, 0, most);
}

bool mk_hf_uses_correction_bias(struct mk_keys keys) {
    struct mk_name key = mk_key_sole_spelling(
        keys, NULL,
        "use_expert_bias use_routing_bias use_moe_router_bias moe_router_enable_expert_bias");
    return mk_key_flag(keys, key.text, true);
}

/* The published configs have switches that their own code obeys and transformers does not. Where
 * one departs from what the family computes, it is unclear which is meant. */
static void require_flags(struct mk_keys keys, const char *names, bool wanted) {
    for (struct mk_name key; mk_next_word(&names, &key);)
        if (mk_key_flag(keys, key.text, wanted) != wanted)
            mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
                      "key '%s' is %s, which is not supported in %s models", key.text,
                      wanted ? "false" : "true", keys.scope->catalog->family_name);
}

static moekit_score read_score(struct mk_keys keys) {
    static const char *const names[] = {[MOEKIT_SCORE_SOFTMAX] = "softmax",
                                        [MOEKIT_SCORE_SIGMOID] = "sigmoid",
                                        [MOEKIT_SCORE_SQRT_SOFTPLUS] = "sqrtsoftplus",
                                        [MOEKIT_SCORE_WINNERS_SOFTMAX] = "softmax",
                                        [MOEKIT_SCORE_SPARSEMIXER] = "softmax"};
    const struct mk_family *family = family_of(keys);
    moekit_score score = family->score;
    if (family->hf.score_key == MK_EXPERT_SELECTION_FN)
        score = mk_key_choice(keys, "expert_selection_fn", MK_CHOICES("softmax", "sigmoid"))
                    ? MOEKIT_SCORE_SIGMOID
                    : MOEKIT_SCORE_WINNERS_SOFTMAX;
    if (family->hf.score_key == MK_SCORING_FUNC && mk_key(keys, "scoring_func"))
        score = (moekit_score)mk_key_choice(keys, "scoring_func",
                                            MK_CHOICES(names[0], names[1], names[2]));
    const char *spellings = "scoring_func score_func score_function moe_router_activation "
                            "moe_router_activation_func gate_activation";
    for (struct mk_name key; mk_next_word(&spellings, &key);)
        mk_key_choice(keys, key.text, MK_CHOICES(names[score]));
    require_flags(keys, "moe_router_use_sigmoid", score == MOEKIT_SCORE_SIGMOID);
    return score;
}

static bool read_renormalize(struct mk_keys keys, int64_t top_k) {
    const struct mk_hf_family *family = &family_of(keys)->hf;
    /* DBRX states the order of the norm that divides the weights, or null for none. */
    static const char ORDER[] = "moe_normalize_expert_weights";
    if (family->experts_config)
        return !mk_key_is_null(keys, ORDER) && mk_key_integer(keys, ORDER, 1, 1, 1);
    struct mk_name key = mk_key_sole_spelling(keys, NULL, "norm_topk_prob moe_renormalize");
    bool renormalize = mk_read_renormalize(keys, key.text, family->renormalize, top_k);
    require_flags(keys, "norm_expert_weight route_norm norm_after_topk", renormalize);
    if (mk_key_nonnegative(keys, "moe_norm_min", 0) > 1e-12F)
        mk_refuse(
            keys.scope, MOEKIT_ERR_UNSUPPORTED,
            "key 'moe_norm_min' is above 1e-12: a floor for the weights' sum is not supported");
    return renormalize;
}

static void read_groups(struct mk_keys keys, moekit_routing *routing) {
    const struct mk_hf_family *family = &family_of(keys)->hf;
    if (family->group_rule == MK_GROUPS_BY_METHOD) {
        if (mk_key_choice(keys, "topk_method", MK_CHOICES("greedy", "group_limited_greedy")) == 0)
            return;
        routing->group_score = MOEKIT_GROUP_BEST;
    } else {
        mk_key_choice(keys, "topk_method",
                      MK_CHOICES(family->names->correction_bias ? "noaux_tc" : "greedy"));
        if (family->group_rule == MK_NO_GROUPS) return;
    }
    struct mk_name key = mk_key_sole_spelling(keys, NULL, "n_group num_expert_group");
    mk_read_groups(keys, key.text, family->groups ? family->groups : MK_NO_FALLBACK, "topk_group",
                   family->groups ? family->groups_used : MK_NO_FALLBACK, routing);
}

/* Fixed and identity experts have rows in the router too. */
static void read_counts(struct mk_keys keys, struct mk_description *description) {
    const struct mk_hf_family *family = &family_of(keys)->hf;
    moekit_routing *routing = &description->routing;
    struct mk_keys by_layer = mk_keys_by_layer(keys);
    struct mk_name experts = mk_hf_experts_key(keys);
    struct mk_name top_k = mk_key_sole_spelling(
        by_layer, NULL,
        "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts");
    if (family->identity_experts && !mk_key_is_null(keys, "zero_expert_num"))
        description->identity_experts = mk_key_integer(
            keys, "zero_expert_num", family->identity_experts, 0, MOEKIT_MAX_EXPERTS);
    mk_read_counts(by_layer, experts.text, top_k.text, description->identity_experts, routing);
    if (family->shared_are_routed) {
        routing->fixed_experts = mk_hf_count_shared(keys, MOEKIT_MAX_TOP_K);
        routing->experts += routing->fixed_experts;
        routing->top_k += routing->fixed_experts;
        require_flags(keys, "shared_expert_sink", true);
    }
    if (family_of(keys)->score == MOEKIT_SCORE_SPARSEMIXER && routing->top_k != 2)
        mk_refuse(keys.scope, MOEKIT_ERR_UNSUPPORTED,
                  "key '%s' is %" PRId64 ", but the model's code always picks 2 experts",
                  top_k.text, routing->top_k);
}

void mk_hf_read_routing(struct mk_keys keys, struct mk_description *description) {
    const struct mk_hf_family *family = &family_of(keys)->hf;
    moekit_routing *routing = &description->routing;
    read_counts(keys, description);
    routing->score = read_score(keys);
    routing->renormalize = read_renormalize(keys, routing->top_k);
    routing->renormalize_epsilon = family->renormalize_epsilon;
    read_groups(keys, routing);
    if (family->scale != 0) {
        struct mk_name key = mk_key_sole_spelling(keys, family->scale_key, "routed_scaling_factor");
        routing->scale = mk_key_positive(keys, key.text, family->scale);
    }
    if (family->temperature > 0)
        routing->temperature = mk_key_positive(keys, "gate_temp", family->temperature);
    if (family->logit_factor > 0)
        routing->temperature = 1 / mk_key_positive(keys, "output_multiplier", family->logit_factor);
    if (family->jitter > 0)
        routing->jitter = mk_key_nonnegative(keys, "router_jitter_noise", family->jitter);
    if (family->has_logit_cap)
        routing->logit_cap = mk_key_nonnegative(keys, "moe_router_logit_softcapping", 0);
    require_flags(keys, "moe_apply_router_weight_on_input", description->weight_on_input);
    require_flags(keys, "router_bias", family_of(keys)->router_bias);
    mk_key_choice(keys, "zero_expert_type", MK_CHOICES("identity"));
}

static void check_activation_name(struct mk_keys keys) {
    const char *const *const names[] = {
        [MOEKIT_SWIGLU] = MK_CHOICES("silu", "swish"),
        [MOEKIT_GPT_OSS_GLU] = MK_CHOICES("silu", "swish", "swigluoai"),
        [MOEKIT_RELU_SQUARED] = MK_CHOICES("relu2"),
        [MOEKIT_GELU_TANH] = MK_CHOICES("gelu_pytorch_tanh", "gelu_new"),
        [MOEKIT_RELU] = MK_CHOICES("relu"),
        [MOEKIT_SITU] = MK_CHOICES("situ")};
    const struct mk_family *family = family_of(keys);
    const char *key = family->hf.activation_key ? family->hf.activation_key : "hidden_act";
    if (*key) mk_key_choice(keys, key, names[family->activation]);
    mk_key_choice(mk_key_object(keys, "ffn_act_fn"), "name", names[family->activation]);
}

static float read_limit(struct mk_keys keys, const char *names) {
    keys = mk_keys_by_layer(keys);
    struct mk_name key = mk_key_sole_spelling(keys, names, "swiglu_limit");
    return mk_key_nonnegative(keys, key.text, family_of(keys)->hf.limit);
}

void mk_hf_read_activation(struct mk_keys keys, struct mk_description *description) {
    const struct mk_family *family = family_of(keys);
    const struct mk_hf_family *hf = &family->hf;
    check_activation_name(keys);
    if (family->activation == MOEKIT_GPT_OSS_GLU)
        description->alpha = mk_key_positive(keys, "swiglu_alpha", MK_GPT_OSS_SLOPE);
    if (family->activation == MOEKIT_SITU) {
        description->gate_cap = mk_key_positive(keys, hf->gate_cap_key, hf->gate_cap);
        if (!mk_key_is_null(keys, hf->up_cap_key))
            description->up_cap = mk_key_nonnegative(keys, hf->up_cap_key, hf->up_cap);
    }
    if (family->limits != MK_NO_LIMIT) description->limit = read_limit(keys, hf->limit_key);
    if (family->limits == MK_LIMIT_FOR_ALL) description->shared_limit = description->limit;
    if (family->limits == MK_LIMIT_FOR_EACH)
        description->shared_limit = read_limit(keys, hf->shared_limit_key);
}
