#include "gpu/wrapper.h"

#include "gpu/cache/waves.h"
#include "gpu/norm.h"

/* A call for a shared expert that the layer lacks still runs a pass, whose sums are zeros. */
static bool runs(const struct mk_device_wrapper *w, int kind) {
    return kind == MK_ROUTED ? w->routed : w->shared || !w->routed;
}

void mk_cut_wrapper(struct mk_device_wrapper *w, const struct mk_device_pass *outer, int64_t tokens,
                    struct mk_cutter *cutter) {
    const moekit_layer *layer = outer->layer;
    const moekit_layer_info *info = &layer->info;
    for (int kind = 0; kind < MK_EXPERT_KINDS; kind++) {
        w->sums[kind] = MK_NO_ARRAY;
        if (!runs(w, kind)) continue;
        int32_t top_k = kind == MK_ROUTED ? outer->requests.top_k : 0;
        w->passes[kind] = (struct mk_device_pass){
            layer,
            outer->workspace,
            outer->on,
            .computes = true,
            .uncounted = kind == MK_SHARED && w->routed,
            .width = layer->kinds[kind].width,
            .requests = {0, top_k, kind == MK_ROUTED ? top_k : w->shared, outer->requests.experts},
        };
        mk_cut_pass(&w->passes[kind], false, tokens, cutter);
        w->sums[kind] = mk_cut(cutter, tokens * layer->kinds[kind].width * 4);
    }
    if (!w->routed) return;
    int64_t width = layer->kinds[MK_ROUTED].width;
    w->z = mk_cut(cutter, info->latent_size || info->has_input_norm ? tokens * width * 4 : 0);
    if (!info->latent_size) return;
    w->latent_inputs[MK_LATENT_IN] =
        mk_cut_rows(cutter, tokens, info->hidden, MK_GPU_NO_NARROW, true);
    w->latent_inputs[MK_LATENT_OUT] = mk_cut_rows(cutter, tokens, width, MK_GPU_NO_NARROW, true);
    w->widened = mk_cut(cutter, tokens * info->hidden * 4);
}

static moekit_status project(const struct mk_device_wrapper *w, const struct mk_device_pass *outer,
                             int projection, struct mk_norm_input *rows, moekit_device_array out,
                             moekit_error *error) {
    const struct mk_weights *matrix = mk_latent_weights(outer->layer, projection);
    const struct mk_device_rows *input = &w->latent_inputs[projection];
    MK_TRY(mk_prepare_rows(outer->on, rows->v, rows->type, rows->rows, input, MK_NO_ARRAY, error));
    struct mk_target target = {matrix - outer->layer->store.weights, matrix->source.matrix.rows,
                               MK_GPU_AS_IT_IS, 1, out};
    *rows = (struct mk_norm_input){rows->rows, .v = out};
    return mk_plain_matmul(outer->on, mk_pass_weights(outer), input, rows->rows, target,
                           (struct mk_target){0}, NULL, error);
}

/* Applies a norm if the layer has it, and then leaves `rows` describing the result. */
static moekit_status norm(const struct mk_device_pass *outer, enum mk_norm_place place,
                          struct mk_norm_input *rows, moekit_device_array out,
                          moekit_error *error) {
    int64_t width = outer->layer->norms[place].width;
    if (!width) return MOEKIT_OK;
    MK_TRY(mk_device_norm(outer, place, *rows, width, out, error));
    *rows = (struct mk_norm_input){rows->rows, .v = out};
    return MOEKIT_OK;
}

static moekit_status run_kind(struct mk_device_wrapper *w, const struct mk_device_pass *outer,
                              int kind, struct mk_norm_input input, moekit_error *error) {
    struct mk_device_pass *pass = &w->passes[kind];
    pass->requests.tokens = outer->requests.tokens;
    pass->x = input.v;
    pass->x_type = input.type;
    pass->ids = outer->ids;
    pass->routing_weights = outer->routing_weights;
    if (mk_pass_is_cached(pass)) return mk_run_waves(pass, w->sums[kind], error);
    MK_TRY(pass->layer->offloaded->backend->route(pass, error));
    return mk_run_pass(pass, &(struct mk_destination){.y = w->sums[kind]}, error);
}

/* On entry `rows` is x, and on return the routed experts' part of y. */
static moekit_status run_routed(struct mk_device_wrapper *w, const struct mk_device_pass *outer,
                                struct mk_norm_input *rows, moekit_error *error) {
    const moekit_layer *layer = outer->layer;
    moekit_device_array sums = w->sums[MK_ROUTED];
    if (layer->info.latent_size) MK_TRY(project(w, outer, MK_LATENT_IN, rows, w->z, error));
    MK_TRY(norm(outer, MK_INPUT_NORM, rows, w->z, error));
    MK_TRY(run_kind(w, outer, MK_ROUTED, *rows, error));
    if (layer->info.identity_experts) {
        struct mk_gpu_identity a = {outer->requests.top_k, (int32_t)mk_stored_experts(layer),
                                    (int32_t)layer->kinds[MK_ROUTED].width, rows->type};
        MK_TRY(MK_LAUNCH(outer->on, mk_kernel_add_identity, rows->rows, a, error, outer->ids,
                         outer->routing_weights, rows->v, sums));
    }
    *rows = (struct mk_norm_input){rows->rows, .v = sums};
    MK_TRY(norm(outer, MK_SUM_NORM, rows, sums, error));
    if (!layer->info.latent_size) return MOEKIT_OK;
    return project(w, outer, MK_LATENT_OUT, rows, w->widened, error);
}

moekit_status mk_run_wrapper(struct mk_device_wrapper *w, const struct mk_device_pass *outer,
                             const struct mk_destination *to, moekit_error *error) {
    struct mk_norm_input rows = {outer->requests.tokens, outer->x, .type = outer->x_type};
    /* The shared expert goes first, so that the device has work while the CPU computes its share.
     */
    if (runs(w, MK_SHARED)) MK_TRY(run_kind(w, outer, MK_SHARED, rows, error));
    if (w->routed) {
        MK_TRY(run_routed(w, outer, &rows, error));
        rows.addend = w->sums[MK_SHARED];
    } else {
        rows = (struct mk_norm_input){rows.rows, .v = w->sums[MK_SHARED]};
    }
    MK_TRY(norm(outer, MK_FINAL_NORM, &rows, rows.v, error));
    return mk_combine(outer, rows.v, rows.addend, to, error);
}
