/* What follows from a completed description without reading a file: its info and its sizes. */
#include "base/sized.h"
#include "layer/description.h"

struct sizes {
    int64_t stored, packed;
};

static void add_sizes(struct sizes *sizes, const struct mk_source *source,
                      moekit_quantize quantize) {
    sizes->stored += mk_source_bytes(source);
    sizes->packed += mk_source_plan(source, quantize, NULL);
}

/* The matrices outside the experts, which are never quantised at load. */
static struct sizes outer_sizes(const struct mk_description *description) {
    const struct mk_source *sources[] = {&description->router, &description->shared_router,
                                         &description->latent_in, &description->latent_out};
    struct sizes sizes = {0};
    for (int i = 0; i < MK_COUNT(sources); i++) add_sizes(&sizes, sources[i], MOEKIT_QUANTIZE_NONE);
    return sizes;
}

static void count_bytes(const struct mk_description *description, moekit_quantize quantize,
                        moekit_layer_info *info) {
    struct sizes routed = {0};
    struct sizes always = outer_sizes(description);
    for (int64_t expert = 0; expert <= info->experts; expert++) {
        bool every_token = expert >= info->experts - info->fixed_experts;
        for (int p = 0; p < MK_PROJECTIONS; p++)
            add_sizes(every_token ? &always : &routed, &description->experts[expert].projections[p],
                      quantize);
    }
    info->bytes = always.stored + routed.stored;
    info->packed_bytes = always.packed + routed.packed;
    double used_fraction =
        (double)(info->top_k - info->fixed_experts) / (double)(info->experts - info->fixed_experts);
    info->bytes_per_token = always.stored + llround((double)routed.stored * used_fraction);
    info->packed_bytes_per_token = always.packed + llround((double)routed.packed * used_fraction);
}

int64_t mk_description_held_bytes(const struct mk_description *description,
                                  moekit_quantize quantize) {
    int64_t experts = description->routing.experts;
    int64_t bytes = outer_sizes(description).packed;
    for (int64_t expert = 0; expert <= experts; expert++) {
        if (!mk_shard_holds(description->shard, experts - description->identity_experts, expert))
            continue;
        for (int p = 0; p < MK_PROJECTIONS; p++)
            bytes += mk_source_plan(&description->experts[expert].projections[p], quantize, NULL);
    }
    return bytes;
}

void mk_description_summarize(const struct mk_description *description, moekit_quantize quantize,
                              moekit_layer_info *info) {
    const moekit_routing *routing = &description->routing;
    const struct mk_norm_source *norms = description->norms;
    moekit_layer_info whole = {
        .size = sizeof whole,
        .hidden = mk_description_hidden(description),
        .intermediate_size = mk_up_matrix(description, 0)->rows,
        .shared_intermediate_size = mk_up_matrix(description, routing->experts)->rows,
        .experts = routing->experts,
        .top_k = routing->top_k,
        .groups = routing->groups,
        .groups_used = routing->groups_used,
        .vocabulary = routing->vocabulary,
        .score = routing->score,
        .group_score = routing->group_score,
        .activation = description->activation,
        .temperature = routing->temperature,
        .scale = routing->scale,
        .limit = description->limit,
        .shared_limit = description->shared_limit,
        .renormalize = routing->renormalize,
        .has_correction_bias = mk_source_exists(&description->correction_bias),
        .has_shared_router = mk_source_exists(&description->shared_router),
        .router_format = description->router.matrix.weights.format,
        .latent_size = description->latent_in.matrix.rows,
        .identity_experts = description->identity_experts,
        .fixed_experts = routing->fixed_experts,
        .alpha = description->alpha,
        .gate_cap = description->gate_cap,
        .up_cap = description->up_cap,
        .logit_cap = routing->logit_cap,
        .jitter = routing->jitter,
        .renormalize_epsilon = routing->renormalize_epsilon,
        .gated = description->gated,
        .limit_after_activation = description->limit_after_activation,
        .weight_on_input = description->weight_on_input,
        .bias_on_logits = routing->bias_on_logits,
        .has_router_norm = norms[MK_ROUTER_NORM].present,
        .has_input_norm = norms[MK_INPUT_NORM].present,
        .has_output_norm = norms[MK_OUTPUT_NORM].present,
        .has_shared_output_norm = norms[MK_SHARED_OUTPUT_NORM].present,
        .has_sum_norm = norms[MK_SUM_NORM].present,
        .has_final_norm = norms[MK_FINAL_NORM].present,
    };
    for (int p = 0; p < MK_PROJECTIONS; p++) {
        whole.formats[p] = description->experts[0].projections[p].matrix.weights.format;
        whole.shared_formats[p] =
            description->experts[routing->experts].projections[p].matrix.weights.format;
    }
    count_bytes(description, quantize, &whole);
    MK_SIZED_FILL(moekit_layer_info, info, &whole);
}
