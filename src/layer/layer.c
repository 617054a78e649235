/* Creates a layer from a description, and frees it. */
#include "layer/layer.h"

#include "base/sized.h"
#include "cache/cached_layer.h"
#include "layer/packed_experts.h"
#include "options/workspace.h"
#include "store/reader.h"
#include <stdlib.h>

static moekit_status read_tables(moekit_layer *layer, const struct mk_description *description,
                                 moekit_error *error) {
    moekit_routing *routing = &layer->routing;
    if (layer->trainable) {
        routing->correction_bias = description->correction_bias.matrix.weights.data;
    } else if (mk_source_exists(&description->correction_bias)) {
        float *bias = calloc(routing->experts, sizeof *bias);
        routing->correction_bias = bias;
        if (!bias) return mk_fail_memory(error, "the correction bias");
        MK_TRY(mk_read_floats(&description->correction_bias, bias, error));
    }
    if (!mk_source_exists(&description->token_experts)) return MOEKIT_OK;
    int32_t *table = malloc(routing->vocabulary * routing->top_k * sizeof *table);
    routing->token_experts = table;
    if (!table) return mk_fail_memory(error, "the table of experts by token id");
    moekit_status status = mk_read_indices(&description->token_experts, -1,
                                           (int32_t)routing->experts - 1, table, error);
    if (status != MOEKIT_OK) mk_add_context(error, "the table of experts by token id");
    return status;
}

static struct mk_gating gating_of(const moekit_layer_info *info, float limit) {
    const struct mk_gating gatings[] = {
        [MOEKIT_SWIGLU] = {MK_CURVE_SILU, .slope = 1},
        [MOEKIT_GPT_OSS_GLU] = {MK_CURVE_SILU, .slope = info->alpha, .shift = 1},
        [MOEKIT_RELU_SQUARED] = {.curve = MK_CURVE_RELU_SQUARED},
        [MOEKIT_GELU_TANH] = {MK_CURVE_GELU, .slope = MK_GELU_SLOPE},
        [MOEKIT_RELU] = {.curve = MK_CURVE_RELU},
        [MOEKIT_SITU] = {MK_CURVE_SILU, .slope = 1, .gate_cap = info->gate_cap,
                         .up_cap = info->up_cap},
    };
    struct mk_gating gating = gatings[info->activation];
    gating.limit = limit > 0 ? limit : INFINITY;
    gating.limit_after_curve = limit > 0 && info->limit_after_activation;
    gating.ungated = !info->gated;
    return gating;
}

static void add_traits(moekit_layer *layer, const struct mk_source *source,
                       moekit_projection projection, const struct mk_packed *plan) {
    struct mk_routed_traits *traits = &layer->routed;
    if (projection == MOEKIT_DOWN) {
        traits->weight_after_down |=
            mk_has_part(mk_source_parts(source), MK_BIAS) || layer->info.has_output_norm;
        return;
    }
    struct mk_input_needs alone = {0};
    mk_input_needs_add(&alone, plan, &layer->settings);
    mk_input_needs_add(&traits->input_needs, plan, &layer->settings);
    traits->reads_floats |= plan->reordered || !alone.forms;
}

static void adopt_experts(moekit_layer *layer, const struct mk_description *description) {
    const moekit_layer_info *info = &layer->info;
    layer->kinds[MK_ROUTED] = (struct mk_expert_kind){
        .intermediate_size = info->intermediate_size,
        .width = info->latent_size ? info->latent_size : info->hidden,
        .gating = gating_of(info, info->limit),
        .weight_on_input = info->weight_on_input,
        .output_norm = info->has_output_norm ? &layer->norms[MK_OUTPUT_NORM] : NULL,
    };
    layer->kinds[MK_SHARED] = (struct mk_expert_kind){
        .intermediate_size = info->shared_intermediate_size,
        .width = info->hidden,
        .gating = gating_of(info, info->shared_limit),
        .output_norm = info->has_shared_output_norm ? &layer->norms[MK_SHARED_OUTPUT_NORM] : NULL,
    };
    for (int64_t expert = 0; expert <= info->experts; expert++)
        for (int projection = 0; projection < MK_PROJECTIONS; projection++) {
            struct mk_weights *weights = mk_expert_weights(layer, expert, projection);
            const struct mk_source *source = &description->experts[expert].projections[projection];
            if (mk_layer_holds(layer, expert)) weights->source = *source;
            weights->quantize = layer->settings.quantize;
            struct mk_packed plan;
            if (!mk_source_plan(source, weights->quantize, &plan)) continue;
            if (expert < info->experts) add_traits(layer, source, projection, &plan);
            struct mk_expert_kind *kind = &layer->kinds[expert == info->experts];
            mk_input_needs_add(projection == MOEKIT_DOWN ? &kind->needs : &layer->input_needs,
                               &plan, &layer->settings);
        }
}

static bool can_stay_in_place(const struct mk_source *source) {
    const moekit_strided_view *view = &source->matrix.weights;
    return view->data && view->format <= MOEKIT_BF16 &&
           !(mk_source_parts(source) & ~(1U << MK_WEIGHTS | 1U << MK_BIAS)) &&
           !source->places[MK_BIAS].file;
}

static moekit_status adopt_norms(moekit_layer *layer, const struct mk_description *description,
                                 moekit_error *error) {
    layer->wrapped = layer->info.latent_size || layer->info.identity_experts;
    for (int place = 0; place < MK_NORM_PLACES; place++) {
        const struct mk_norm_source *norm = &description->norms[place];
        layer->wrapped |= norm->present && place != MK_ROUTER_NORM;
        MK_TRY(mk_norm_create(&layer->norms[place], norm, mk_norm_width(description, place),
                              layer->trainable && can_stay_in_place(&norm->gain), error));
    }
    return MOEKIT_OK;
}

/* Marks the matrices of a trainable layer that are read in place. Reference precision needs no
 * marks, because it reads every matrix at each call anyway. */
static moekit_status leave_in_place(moekit_layer *layer, moekit_error *error) {
    const struct mk_settings *settings = &layer->settings;
    if (settings->device || settings->precision == MOEKIT_PRECISION_BF16)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "a trainable layer takes no %s",
                       settings->device ? "device" : "bf16 precision: its sums are f32");
    if (settings->precision == MOEKIT_PRECISION_REFERENCE) return MOEKIT_OK;
    for (int64_t i = settings->cache ? mk_expert_matrices(layer) : 0; i < layer->store.count; i++) {
        struct mk_weights *weights = &layer->store.weights[i];
        weights->loaded = weights->in_place =
            !weights->quantize && can_stay_in_place(&weights->source);
    }
    return MOEKIT_OK;
}

static moekit_status build(moekit_layer *layer, struct mk_description *description,
                           const moekit_options *options, moekit_error *error) {
    static _Atomic uint64_t layers_made;
    layer->identity = ++layers_made;
    layer->trainable = description->trainable;
    moekit_options given = moekit_default_options();
    if (options) MK_TRY(mk_sized_read(&given, sizeof given, options, "options", error));
    MK_TRY(mk_open_packed_experts(&given, description->index, &layer->packed_file, error));
    MK_TRY(mk_settings_init_with_device(&layer->settings, &given, error));
    MK_TRY(mk_description_complete(description, error));
    mk_description_set_indexed(description, layer->settings.indexed);
    if (layer->packed_file) MK_TRY(mk_bind_packed_experts(description, layer->packed_file, error));
    layer->info = moekit_default_layer_info();
    mk_description_summarize(description, layer->settings.quantize, &layer->info);
    layer->routing = description->routing;
    layer->index = description->index;
    layer->shard = description->shard;
    if (layer->settings.cluster) MK_TRY(mk_layer_remote(layer)->divide(layer, error));
    description->shard = layer->shard;
    MK_TRY(read_tables(layer, description, error));
    MK_TRY(adopt_norms(layer, description, error));

    enum { OUTER_MATRICES = MK_EXPERT_KINDS + MK_LATENT_PROJECTIONS };
    MK_TRY(mk_store_create(&layer->store, mk_expert_matrices(layer) + OUTER_MATRICES, error));
    adopt_experts(layer, description);
    mk_router_weights(layer, MK_ROUTED)->source = description->router;
    mk_router_weights(layer, MK_SHARED)->source = description->shared_router;
    mk_latent_weights(layer, MK_LATENT_IN)->source = description->latent_in;
    mk_latent_weights(layer, MK_LATENT_OUT)->source = description->latent_out;
    if (layer->trainable) MK_TRY(leave_in_place(layer, error));
    moekit_cache *cache = layer->settings.cache;
    if (layer->settings.precision != MOEKIT_PRECISION_REFERENCE) {
        bool maps = layer->packed_file && !cache;
        int64_t first_own = cache || maps ? mk_expert_matrices(layer) : 0;
        if (maps) MK_TRY(mk_store_map(&layer->store, first_own, layer->packed_file, error));
        MK_TRY(mk_store_reserve(&layer->store, first_own, error));
        for (int64_t i = mk_expert_matrices(layer); i < layer->store.count; i++)
            MK_TRY(mk_weights_load(&layer->store.weights[i], error));
    }
    if (cache)
        MK_TRY(mk_cached_layer_create(cache, layer->store.weights, layer->info.experts,
                                      description->index, &layer->cached_layer, error));
    if (layer->remote) return mk_layer_remote(layer)->adopt(layer, description, error);
    return layer->settings.device ? mk_layer_offload(layer)->adopt_layer(layer, error) : MOEKIT_OK;
}

moekit_status mk_layer_create(struct mk_description *description, struct mk_owner owner,
                              const moekit_options *options, moekit_layer **layer,
                              moekit_error *error) {
    moekit_layer *made = calloc(1, sizeof *made);
    moekit_status status =
        made ? build(made, description, options, error) : mk_fail_memory(error, "a layer");
    free(description->experts);
    description->experts = NULL;
    if (status == MOEKIT_OK) {
        made->owner = owner;
    } else {
        moekit_layer_free(made);
        made = NULL;
        mk_release(owner);
    }
    *layer = made;
    return status;
}

moekit_status mk_check_held(const moekit_layer *layer, int64_t expert, moekit_error *error) {
    if (mk_layer_holds(layer, expert)) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "expert %" PRId64 " is on another rank: use the calls of moekit/mpi.h", expert);
}

/* Each chunk reads its experts from the disk again, so a layer that streams spends more scratch
 * memory to have fewer, larger chunks. */
int64_t mk_layer_chunk(const moekit_layer *layer, int64_t tokens, int64_t bytes_per_token) {
    enum { STREAMING_TOKENS = 1 << 16, STREAMING_BYTES = 1 << 30 };
    int64_t usual = mk_chunk_tokens(tokens, bytes_per_token);
    if (!layer->cached_layer || !layer->cached_layer->cache->streaming) return usual;
    int64_t bytes = mk_min(STREAMING_BYTES, layer->cached_layer->most_scratch);
    return mk_max(usual, mk_min(mk_min(tokens, STREAMING_TOKENS), bytes / bytes_per_token));
}

void moekit_layer_describe(const moekit_layer *layer, moekit_layer_info *info) {
    if (layer && info) MK_SIZED_FILL(moekit_layer_info, info, &layer->info);
}

const moekit_routing *moekit_layer_routing(const moekit_layer *layer) {
    return layer ? &layer->routing : NULL;
}

void moekit_layer_free(moekit_layer *layer) {
    if (!layer) return;
    if (layer->offloaded) mk_layer_offload(layer)->release_layer(layer);
    if (layer->remote) mk_layer_remote(layer)->release(layer);
    mk_cached_layer_free(layer->cached_layer);
    mk_store_free(&layer->store);
    mk_packed_layer_free(layer->packed_file);
    for (int place = 0; place < MK_NORM_PLACES; place++) mk_norm_free(&layer->norms[place]);
    if (!layer->trainable) free((void *)layer->routing.correction_bias);
    free((void *)layer->routing.token_experts);
    mk_release(layer->owner);
    free(layer);
}
