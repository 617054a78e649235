#include "train/wrapper_backward.h"

#include "base/vectors.h"
#include "threads/parallel.h"

void mk_wrapper_backward_take(struct mk_wrapper_backward *b, struct mk_arena *arena) {
    const moekit_layer *layer = b->forward->layer;
    if (!layer->wrapped && !layer->info.has_router_norm) return;
    int64_t values = b->forward->capacity * mk_widest_sum(layer);
    b->dtotal = MK_TAKE(arena, float, layer->info.has_final_norm ? values : 0);
    b->dsum = MK_TAKE(arena, float, values);
    b->dz = MK_TAKE(arena, float, values);
    b->gain_terms = MK_TAKE(arena, float, values);
}

moekit_status mk_matrix_backward(const struct mk_wrapper_backward *b,
                                 const struct mk_weights *weights,
                                 const moekit_matrix_gradient *target, const float *x,
                                 const float *dy, float *dx, bool add, moekit_error *error) {
    const moekit_matrix *matrix = &weights->source.matrix;
    struct mk_linear_shape shape = {b->forward->capacity, matrix->rows, matrix->columns};
    MK_TRY(mk_queue_matrix_gradient(b->matmuls, target, 0, shape, dy, x, b->accumulate, error));
    if (dx)
        MK_TRY(
            mk_queue_input_gradient(b->matmuls, weights, dy, b->forward->capacity, dx, add, error));
    return mk_matmul_queue_flush(b->matmuls, error);
}

struct norm_step {
    const struct mk_norm *norm;
    const float *v;
    float *d, *gain_terms;
};

static void differentiate_tokens(const void *context, struct mk_range range) {
    const struct norm_step *step = context;
    int64_t width = step->norm->width;
    for (int64_t at = range.begin * width; at < range.end * width; at += width)
        mk_norm_backward(step->norm, 0, step->v + at, step->d + at, step->gain_terms + at);
}

/* Takes `d` back through the norm of v. The gain's terms are added in the order of the tokens, so
 * that their sum does not depend on the threads. */
static void pass_norm(const struct mk_wrapper_backward *b, enum mk_norm_place place, const float *v,
                      float *d) {
    const struct mk_norm *norm = &b->forward->layer->norms[place];
    int64_t tokens = b->forward->capacity;
    if (!norm->width) return;
    mk_parallel(b->threads, tokens, differentiate_tokens,
                &(struct norm_step){norm, v, d, b->gain_terms});
    for (int64_t t = 0; b->gains[place] && t < tokens; t++)
        mk_add_scaled(b->gains[place], 1, b->gain_terms + t * norm->width, norm->width);
}

static bool needs_dz(const struct mk_wrapper_backward *b) {
    return b->forward->routed &&
           (b->dx || b->gains[MK_INPUT_NORM] || mk_gradient_wanted(&b->latent[MK_LATENT_IN]));
}

moekit_status mk_wrapper_end_backward(const struct mk_wrapper_backward *b, const float *dy,
                                      const float *dsums[MK_EXPERT_KINDS], float **dz,
                                      moekit_error *error) {
    const struct mk_wrapper *w = b->forward;
    const moekit_layer *layer = w->layer;
    size_t hidden_bytes = w->capacity * layer->info.hidden * sizeof(float);
    if (layer->info.has_final_norm && w->capacity) {
        dy = memcpy(b->dtotal, dy, hidden_bytes);
        pass_norm(b, MK_FINAL_NORM, w->total, b->dtotal);
    }
    dsums[MK_ROUTED] = b->dsum;
    dsums[MK_SHARED] = dy;
    *dz = needs_dz(b) ? b->dz : NULL;
    if (*dz) memset(*dz, 0, w->capacity * layer->kinds[MK_ROUTED].width * sizeof(float));
    if (!w->routed) return MOEKIT_OK;
    if (w->projected)
        MK_TRY(mk_matrix_backward(
            b, mk_latent_weights(layer, MK_LATENT_OUT), &b->latent[MK_LATENT_OUT],
            w->normed_sum ? w->normed_sum : w->sums[MK_ROUTED], dy, b->dsum, false, error));
    else if (w->capacity) memcpy(b->dsum, dy, hidden_bytes);
    pass_norm(b, MK_SUM_NORM, w->sums[MK_ROUTED], b->dsum);
    return MOEKIT_OK;
}

static void add_to_dx(const struct mk_wrapper_backward *b, const float *d) {
    if (b->dx) mk_add_scaled(b->dx, 1, d, b->forward->capacity * b->forward->layer->info.hidden);
}

moekit_status mk_wrapper_begin_backward(const struct mk_wrapper_backward *b, moekit_error *error) {
    const struct mk_wrapper *w = b->forward;
    if (!needs_dz(b)) return MOEKIT_OK;
    pass_norm(b, MK_INPUT_NORM, w->projected ? w->projected : b->x, b->dz);
    if (w->projected)
        return mk_matrix_backward(b, mk_latent_weights(w->layer, MK_LATENT_IN),
                                  &b->latent[MK_LATENT_IN], b->x, b->dz, b->dx, true, error);
    add_to_dx(b, b->dz);
    return MOEKIT_OK;
}

moekit_status mk_normed_router_backward(const struct mk_wrapper_backward *b,
                                        const moekit_matrix_gradient *target, const float *dlogits,
                                        moekit_error *error) {
    const moekit_layer *layer = b->forward->layer;
    float *normed = b->dsum;
    float *d = b->dz;
    mk_norm_rows(&layer->norms[MK_ROUTER_NORM], b->threads, b->x, b->forward->capacity, normed);
    MK_TRY(mk_matrix_backward(b, mk_router_weights(layer, MK_ROUTED), target, normed, dlogits, d,
                              false, error));
    pass_norm(b, MK_ROUTER_NORM, b->x, d);
    add_to_dx(b, d);
    return MOEKIT_OK;
}
