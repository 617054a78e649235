#include "layer/description.h"

#include "base/sized.h"
#include "layer/routing_spec.h"

static moekit_status complete_optional(struct mk_source *source, int64_t rows, int64_t columns,
                                       bool indices, const char *name, moekit_error *error) {
    if (!mk_source_exists(source)) return MOEKIT_OK;
    moekit_status status = mk_source_complete(source, rows, columns, indices, error);
    if (status != MOEKIT_OK) mk_add_context(error, "%s", name);
    return status;
}

static const moekit_matrix *up_matrix(const struct mk_description *description, int64_t expert) {
    return &description->experts[expert].projections[MOEKIT_UP].matrix;
}

static moekit_status complete_expert(struct mk_description *description, int64_t expert,
                                     moekit_error *error) {
    static const char *const names[] = {"gate", "up", "down"};
    static const moekit_projection order[] = {MOEKIT_UP, MOEKIT_GATE, MOEKIT_DOWN};
    bool shared = expert == description->routing.experts;
    int64_t hidden = up_matrix(description, 0)->columns;
    int64_t intermediate_size = up_matrix(description, shared ? expert : 0)->rows;
    for (int i = 0; i < MK_PROJECTIONS; i++) {
        moekit_projection p = order[i];
        struct mk_source *source = &description->experts[expert].projections[p];
        moekit_status status = MOEKIT_OK;
        if (p != MOEKIT_GATE || description->activation != MOEKIT_RELU_SQUARED)
            status =
                mk_source_complete(source, p == MOEKIT_DOWN ? hidden : intermediate_size,
                                   p == MOEKIT_DOWN ? intermediate_size : hidden, false, error);
        else if (mk_source_exists(source))
            status = mk_fail(error, MOEKIT_ERR_ARGUMENT, "squared ReLU has no gate");
        if (status == MOEKIT_OK) continue;
        if (shared) mk_add_context(error, "the shared expert's %s matrix", names[p]);
        else mk_add_context(error, "the %s matrix of expert %" PRId64, names[p], expert);
        return status;
    }
    return MOEKIT_OK;
}

static bool has_shared_expert(const struct mk_description *description) {
    bool any = mk_source_exists(&description->shared_router);
    for (int p = 0; p < MK_PROJECTIONS; p++)
        any |= mk_source_exists(&description->experts[description->routing.experts].projections[p]);
    return any;
}

moekit_status mk_description_complete(struct mk_description *description, moekit_error *error) {
    moekit_routing *routing = &description->routing;
    routing->correction_bias = NULL;
    routing->token_experts = NULL;
    routing->vocabulary = description->token_experts.matrix.rows;
    MK_TRY(mk_routing_complete(routing, error));
    MK_TRY(mk_check_range("activation", description->activation, 0, MOEKIT_RELU_SQUARED, error));
    if (!(description->limit >= 0 && description->shared_limit >= 0))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "an activation's limit must be 0 or more");

    for (int64_t expert = 0; expert < routing->experts + has_shared_expert(description); expert++)
        MK_TRY(complete_expert(description, expert, error));
    int64_t hidden = up_matrix(description, 0)->columns;
    MK_TRY(complete_optional(&description->router, routing->experts, hidden, false, "the router",
                             error));
    MK_TRY(complete_optional(&description->shared_router, 1, hidden, false,
                             "the shared expert's router", error));
    MK_TRY(complete_optional(&description->correction_bias, 1, routing->experts, false,
                             "the correction bias", error));
    return complete_optional(&description->token_experts, routing->vocabulary, routing->top_k, true,
                             "the table of experts by token id", error);
}

struct sizes {
    int64_t stored, packed;
};

static void add_sizes(struct sizes *sizes, const struct mk_source *source,
                      moekit_quantize quantize) {
    sizes->stored += mk_source_bytes(source);
    sizes->packed += mk_source_plan(source, quantize, NULL);
}

static void count_bytes(const struct mk_description *description, moekit_quantize quantize,
                        moekit_layer_info *info) {
    struct sizes routed = {0};
    struct sizes always = {0};
    for (int64_t expert = 0; expert <= info->experts; expert++)
        for (int p = 0; p < MK_PROJECTIONS; p++)
            add_sizes(expert < info->experts ? &routed : &always,
                      &description->experts[expert].projections[p], quantize);
    add_sizes(&always, &description->router, MOEKIT_QUANTIZE_NONE);
    add_sizes(&always, &description->shared_router, MOEKIT_QUANTIZE_NONE);
    info->bytes = always.stored + routed.stored;
    info->packed_bytes = always.packed + routed.packed;
    double used_fraction = (double)info->top_k / (double)info->experts;
    info->bytes_per_token = always.stored + llround((double)routed.stored * used_fraction);
    info->packed_bytes_per_token = always.packed + llround((double)routed.packed * used_fraction);
}

int64_t mk_description_held_bytes(const struct mk_description *description,
                                  moekit_quantize quantize) {
    int64_t experts = description->routing.experts;
    int64_t bytes = mk_source_plan(&description->router, MOEKIT_QUANTIZE_NONE, NULL) +
                    mk_source_plan(&description->shared_router, MOEKIT_QUANTIZE_NONE, NULL);
    for (int64_t expert = 0; expert <= experts; expert++)
        for (int p = 0; mk_shard_holds(description->shard, experts, expert) && p < MK_PROJECTIONS;
             p++)
            bytes += mk_source_plan(&description->experts[expert].projections[p], quantize, NULL);
    return bytes;
}

void mk_description_summarize(const struct mk_description *description, moekit_quantize quantize,
                              moekit_layer_info *info) {
    const moekit_routing *routing = &description->routing;
    moekit_layer_info whole = {
        .size = sizeof whole,
        .hidden = up_matrix(description, 0)->columns,
        .intermediate_size = up_matrix(description, 0)->rows,
        .shared_intermediate_size = up_matrix(description, routing->experts)->rows,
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
    };
    for (int p = 0; p < MK_PROJECTIONS; p++) {
        whole.formats[p] = description->experts[0].projections[p].matrix.weights.format;
        whole.shared_formats[p] =
            description->experts[routing->experts].projections[p].matrix.weights.format;
    }
    count_bytes(description, quantize, &whole);
    MK_SIZED_FILL(moekit_layer_info, info, &whole);
}
