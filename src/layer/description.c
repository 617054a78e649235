/* Checks a description, and fills in its defaults. */
#include "layer/description.h"

#include "format/format.h"
#include "layer/routing_spec.h"

const char *const mk_norm_names[MK_NORM_PLACES] = {
    "router_norm", "input_norm", "output_norm", "shared_output_norm", "sum_norm", "final_norm"};

static moekit_status complete_named(struct mk_source *source, int64_t rows, int64_t columns,
                                    bool indices, const char *name, moekit_error *error) {
    moekit_status status = mk_source_complete(source, rows, columns, indices, error);
    if (status != MOEKIT_OK) mk_add_context(error, "%s", name);
    return status;
}

static moekit_status complete_optional(struct mk_source *source, int64_t rows, int64_t columns,
                                       bool indices, const char *name, moekit_error *error) {
    if (!mk_source_exists(source)) return MOEKIT_OK;
    return complete_named(source, rows, columns, indices, name, error);
}

static moekit_status complete_projection(struct mk_description *description, int64_t expert,
                                         moekit_projection p, moekit_error *error) {
    struct mk_source *source = &description->experts[expert].projections[p];
    bool shared = expert == description->routing.experts;
    int64_t width =
        shared ? mk_description_hidden(description) : mk_up_matrix(description, 0)->columns;
    int64_t intermediate_size = mk_up_matrix(description, shared ? expert : 0)->rows;
    if (p == MOEKIT_DOWN) return mk_source_complete(source, width, intermediate_size, false, error);
    if (p == MOEKIT_GATE && !description->gated)
        return mk_source_exists(source)
                   ? mk_fail(error, MOEKIT_ERR_ARGUMENT, "the first expert has no gate")
                   : MOEKIT_OK;
    if (description->weight_on_input && !shared && mk_has_part(mk_source_parts(source), MK_BIAS))
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "weight_on_input takes no bias there");
    return mk_source_complete(source, intermediate_size, width, false, error);
}

static moekit_status complete_expert(struct mk_description *description, int64_t expert,
                                     moekit_error *error) {
    static const char *const names[] = {"gate", "up", "down"};
    static const moekit_projection order[] = {MOEKIT_UP, MOEKIT_GATE, MOEKIT_DOWN};
    for (int i = 0; i < MK_PROJECTIONS; i++) {
        moekit_projection p = order[i];
        moekit_status status = complete_projection(description, expert, p, error);
        if (status == MOEKIT_OK) continue;
        if (expert == description->routing.experts)
            mk_add_context(error, "the shared expert's %s matrix", names[p]);
        else mk_add_context(error, "the %s matrix of expert %" PRId64, names[p], expert);
        return status;
    }
    return MOEKIT_OK;
}

static bool has_shared_expert(const struct mk_description *description) {
    bool any = mk_source_exists(&description->shared_router) ||
               description->norms[MK_SHARED_OUTPUT_NORM].present;
    for (int p = 0; p < MK_PROJECTIONS; p++)
        any |= mk_source_exists(&description->experts[description->routing.experts].projections[p]);
    return any;
}

static moekit_status complete_activation(struct mk_description *description, moekit_error *error) {
    moekit_activation activation = description->activation;
    MK_TRY(mk_check_range("activation", activation, 0, MOEKIT_SITU, error));
    if (!(description->limit >= 0 && description->shared_limit >= 0))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "an activation's limit must be 0 or more");
    MK_TRY(mk_check_not_negative("alpha", description->alpha, error));
    MK_TRY(mk_check_not_negative("gate_cap", description->gate_cap, error));
    MK_TRY(mk_check_not_negative("up_cap", description->up_cap, error));
    if (description->alpha != 0 && activation != MOEKIT_GPT_OSS_GLU)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "only MOEKIT_GPT_OSS_GLU takes alpha");
    if ((description->gate_cap != 0 || description->up_cap != 0) && activation != MOEKIT_SITU)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "only MOEKIT_SITU takes gate_cap and up_cap");
    if (activation == MOEKIT_GPT_OSS_GLU && description->alpha == 0)
        description->alpha = MK_GPT_OSS_SLOPE;
    bool gate_is_optional = activation == MOEKIT_RELU_SQUARED || activation == MOEKIT_GELU_TANH ||
                            activation == MOEKIT_RELU;
    description->gated =
        !gate_is_optional || mk_source_exists(&description->experts[0].projections[MOEKIT_GATE]);
    return MOEKIT_OK;
}

static moekit_status check_identity_experts(const struct mk_description *description,
                                            moekit_error *error) {
    MK_TRY(mk_check_range("identity_experts", description->identity_experts, 0,
                          description->routing.experts - 1, error));
    const char *other = description->routing.fixed_experts           ? "fixed_experts"
                        : description->norms[MK_OUTPUT_NORM].present ? "output_norm"
                                                                     : NULL;
    if (!description->identity_experts || !other) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "identity_experts cannot be combined with %s",
                   other);
}

static moekit_status complete_latent(struct mk_description *description, moekit_error *error) {
    if (!mk_source_exists(&description->latent_in) && !mk_source_exists(&description->latent_out))
        return MOEKIT_OK;
    int64_t hidden = mk_description_hidden(description);
    int64_t latent = mk_up_matrix(description, 0)->columns;
    MK_TRY(complete_named(&description->latent_in, latent, hidden, false, "latent_in", error));
    return complete_named(&description->latent_out, hidden, latent, false, "latent_out", error);
}

static moekit_status complete_norm(struct mk_description *description, enum mk_norm_place place,
                                   moekit_error *error) {
    struct mk_norm_source *norm = &description->norms[place];
    MK_TRY(mk_check_not_negative("epsilon", norm->epsilon, error));
    if (!isfinite(norm->gain_offset))
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "gain_offset is not finite");
    if (!mk_source_exists(&norm->gain))
        return norm->gain_offset == 0
                   ? MOEKIT_OK
                   : mk_fail(error, MOEKIT_ERR_ARGUMENT, "it has a gain_offset, but no gain");
    bool by_expert = place == MK_OUTPUT_NORM && norm->gain.matrix.rows > 1;
    return complete_named(&norm->gain, by_expert ? description->routing.experts : 1,
                          mk_norm_width(description, place), false, "its gain", error);
}

moekit_status mk_description_complete(struct mk_description *description, moekit_error *error) {
    moekit_routing *routing = &description->routing;
    routing->correction_bias = NULL;
    routing->token_experts = NULL;
    routing->vocabulary = description->token_experts.matrix.rows;
    MK_TRY(mk_routing_complete(routing, error));
    MK_TRY(complete_activation(description, error));
    MK_TRY(check_identity_experts(description, error));

    for (int64_t expert = 0; expert < routing->experts - description->identity_experts; expert++)
        MK_TRY(complete_expert(description, expert, error));
    MK_TRY(complete_latent(description, error));
    if (has_shared_expert(description))
        MK_TRY(complete_expert(description, routing->experts, error));
    for (int place = 0; place < MK_NORM_PLACES; place++) {
        moekit_status status = complete_norm(description, place, error);
        if (status == MOEKIT_OK) continue;
        mk_add_context(error, "%s", mk_norm_names[place]);
        return status;
    }
    int64_t hidden = mk_description_hidden(description);
    MK_TRY(complete_optional(&description->router, routing->experts, hidden, false, "the router",
                             error));
    MK_TRY(complete_optional(&description->shared_router, 1, hidden, false,
                             "the shared expert's router", error));
    MK_TRY(complete_optional(&description->correction_bias, 1, mk_candidates(routing), false,
                             "the correction bias", error));
    return complete_optional(&description->token_experts, routing->vocabulary, routing->top_k, true,
                             "the table of experts by token id", error);
}

bool mk_description_has_codebooks(const struct mk_description *description) {
    for (int64_t expert = 0; expert <= description->routing.experts; expert++)
        for (int p = 0; p < MK_PROJECTIONS; p++) {
            const struct mk_source *source = &description->experts[expert].projections[p];
            if (mk_source_exists(source) && mk_format(source->matrix.weights.format)->codebook)
                return true;
        }
    return false;
}

void mk_description_set_indexed(struct mk_description *description, bool indexed) {
    for (int64_t expert = 0; expert <= description->routing.experts; expert++)
        for (int p = 0; p < MK_PROJECTIONS; p++)
            description->experts[expert].projections[p].indexed = indexed;
}
