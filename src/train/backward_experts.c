/* The experts' backward pass. For a request with weight s, whose expert gives W_down h + b:
 *
 *   dh = dy W_down          ds = dh . h + dy . b, so no expert's output has to be kept
 *   dg, du from s dh        dx = dg W_gate + du W_up
 *   dW_down += s dy h'      dW_gate += dg x'      dW_up += du x'
 *
 * With an output norm, the output is computed again, since ds needs it. dy then goes back through
 * the norm before anything else reads it.
 */
#include "base/vectors.h"
#include "kernels/reference.h"
#include "threads/parallel.h"
#include "train/segment.h"

/* Which parts of the backward pass one kind of expert needs. */
struct plan {
    bool dh;      /* needed by either of the next two */
    bool ds;      /* the gradient of the routing weights, unless the output norm's step gives it */
    bool gate_up; /* the gradients of those projections' outputs */
    bool down;    /* the gradient of the down matrix */
    bool x;       /* the gathered input, for the gate and up matrices' gradients */
};

struct backward {
    const struct mk_saved_pass *saved;
    moekit_workspace *workspace;
    const struct mk_expert_gradients *gradients;
    const float *const *token_dy; /* by kind */
    struct plan plans[MK_EXPERT_KINDS];
    struct mk_segment segment;
    float *dy, *dh, *gain_terms; /* of the current segment */
};

static void carve(void *object, struct mk_arena *arena) {
    struct backward *b = object;
    const moekit_layer *layer = b->saved->layer;
    mk_segment_take(&b->segment, b->saved, b->workspace, arena);
    b->dy = MK_TAKE(arena, float, b->segment.capacity *mk_widest_sum(layer));
    if (layer->info.has_output_norm || layer->info.has_shared_output_norm)
        b->gain_terms = MK_TAKE(arena, float, b->segment.capacity *mk_widest_sum(layer));
    b->dh = MK_TAKE(arena, float, b->segment.capacity *mk_widest_expert(layer));
}

static struct plan plan_for(const struct backward *b, int kind) {
    const moekit_matrix_gradient *matrices = b->gradients->matrices[kind];
    bool normed = b->saved->layer->kinds[kind].output_norm != NULL;
    struct plan plan = {.ds = b->gradients->dweights[kind] && !normed};
    plan.gate_up = b->gradients->dx[kind] || mk_gradient_wanted(&matrices[MOEKIT_GATE]) ||
                   mk_gradient_wanted(&matrices[MOEKIT_UP]);
    plan.dh = plan.ds || plan.gate_up;
    plan.down = mk_gradient_wanted(&matrices[MOEKIT_DOWN]);
    plan.x = matrices[MOEKIT_GATE].weights || matrices[MOEKIT_UP].weights;
    return plan;
}

static const struct mk_weights *weights_of(const struct backward *b, int64_t batch,
                                           int projection) {
    return mk_expert_weights(b->saved->layer, b->segment.batches[batch].expert, projection);
}

/* Each batch's down-projection bias is kept in `out`, which is free until dx is computed. */
static float *down_bias(const struct backward *b, int64_t batch) {
    if (!mk_has_bias(weights_of(b, batch, MOEKIT_DOWN))) return NULL;
    return b->segment.out + batch * mk_segment_kind(&b->segment)->width;
}

/* Computes h, replaces the gate and up outputs with their gradients, and multiplies dy by the
 * routing weight. */
static void differentiate_row(const struct backward *b, int64_t index) {
    const struct mk_segment *segment = &b->segment;
    const moekit_layer *layer = b->saved->layer;
    const struct mk_settings *settings = &layer->settings;
    const struct mk_gating *gating = &mk_segment_kind(segment)->gating;
    struct plan plan = b->plans[segment->kind];
    struct mk_segment_row row = segment->rows[index];
    int64_t width = mk_segment_kind(segment)->width;
    int64_t intermediate_size = mk_segment_kind(segment)->intermediate_size;
    int64_t at = index * intermediate_size;
    for (int p = mk_first_projection(layer); b->saved->keeps && p <= MOEKIT_UP; p++)
        memcpy(segment->gate_up[p] + at, mk_segment_kept(segment, p) + at,
               intermediate_size * sizeof(float));
    float *gate = segment->gate_up[mk_first_projection(layer)] + at;
    float *up = segment->gate_up[MOEKIT_UP] + at;
    float *dy = b->dy + index * width;
    float weight = b->saved->weights[segment->kind][row.request];

    if (plan.ds || plan.down)
        settings->kernels.activate(gating, gate, up, intermediate_size, segment->h + at);
    if (plan.ds) {
        const float *bias = down_bias(b, row.batch);
        b->gradients->dweights[segment->kind][row.request] =
            (float)(mk_dot_in_double(b->dh + at, segment->h + at, intermediate_size) +
                    (bias ? mk_dot_in_double(dy, bias, width) : 0));
    }
    if (plan.gate_up)
        (settings->precision == MOEKIT_PRECISION_REFERENCE
             ? mk_differentiate_reference
             : settings->kernels.training.differentiate)(gating, b->dh + at, weight,
                                                         intermediate_size, gate, up);
    for (int64_t i = 0; plan.down && i < width; i++) dy[i] *= weight;
}

static void differentiate_rows(const void *context, struct mk_range range) {
    for (int64_t i = range.begin; i < range.end; i++) differentiate_row(context, i);
}

static void activate_rows(const void *context, struct mk_range range) {
    const struct mk_segment *segment = context;
    const moekit_layer *layer = segment->saved->layer;
    const struct mk_expert_kind *kind = mk_segment_kind(segment);
    int first = mk_first_projection(layer);
    bool kept = segment->saved->keeps;
    const float *gate = kept ? mk_segment_kept(segment, first) : segment->gate_up[first];
    const float *up = kept ? mk_segment_kept(segment, MOEKIT_UP) : segment->gate_up[MOEKIT_UP];
    int64_t size = kind->intermediate_size;
    for (int64_t at = range.begin * size; at < range.end * size; at += size)
        layer->settings.kernels.activate(&kind->gating, gate + at, up + at, size, segment->h + at);
}

static void differentiate_output_norms(const void *context, struct mk_range range) {
    const struct backward *b = context;
    const struct mk_segment *segment = &b->segment;
    const struct mk_norm *norm = mk_segment_kind(segment)->output_norm;
    float *dweights = b->gradients->dweights[segment->kind];
    for (int64_t i = range.begin; i < range.end; i++) {
        int64_t expert = segment->batches[segment->rows[i].batch].expert;
        const float *out = segment->out + i * norm->width;
        float *dy = b->dy + i * norm->width;
        float *room = b->gain_terms + i * norm->width;
        if (dweights) {
            mk_norm_apply(norm, expert, out, room);
            dweights[segment->rows[i].request] = (float)mk_dot_in_double(dy, room, norm->width);
        }
        mk_norm_backward(norm, expert, out, dy, room);
    }
}

static moekit_status pass_output_norm(const struct backward *b, moekit_error *error) {
    const struct mk_segment *segment = &b->segment;
    const struct mk_norm *norm = mk_segment_kind(segment)->output_norm;
    mk_parallel(segment->threads, segment->row_count, activate_rows, segment);
    MK_TRY(mk_segment_down(segment, error));
    mk_parallel(segment->threads, segment->row_count, differentiate_output_norms, b);
    float *gains = b->gradients->output_gains[segment->kind];
    for (int64_t i = 0; gains && i < segment->row_count; i++) {
        struct mk_segment_row row = segment->rows[i];
        mk_add_scaled(gains + mk_gain_row(norm, segment->batches[row.batch].expert) * norm->width,
                      b->saved->weights[segment->kind][row.request],
                      b->gain_terms + i * norm->width, norm->width);
    }
    return MOEKIT_OK;
}

static moekit_status pass_back(const struct backward *b, int projection, const float *dy, float *dx,
                               bool add, moekit_error *error) {
    for (int64_t i = 0; i < b->segment.batch_count; i++) {
        struct mk_batch batch = b->segment.batches[i];
        const struct mk_weights *weights = weights_of(b, i, projection);
        const moekit_matrix *matrix = &weights->source.matrix;
        MK_TRY(mk_queue_input_gradient(b->segment.matmuls, weights, dy + batch.first * matrix->rows,
                                       batch.count, dx + batch.first * matrix->columns, add,
                                       error));
    }
    return mk_matmul_queue_flush(b->segment.matmuls, error);
}

static moekit_status queue_matrix_gradients(const struct backward *b, struct mk_batch batch,
                                            bool add, moekit_error *error) {
    const moekit_layer *layer = b->saved->layer;
    const struct mk_segment *segment = &b->segment;
    int kind = batch.expert == layer->info.experts ? MK_SHARED : MK_ROUTED;
    for (int p = mk_first_projection(layer); p < MK_PROJECTIONS; p++) {
        const moekit_matrix *matrix = &mk_expert_weights(layer, batch.expert, p)->source.matrix;
        const float *dy = p == MOEKIT_DOWN ? b->dy : segment->gate_up[p];
        const float *x = p == MOEKIT_DOWN ? segment->h : segment->x;
        MK_TRY(mk_queue_matrix_gradient(
            segment->matmuls, &b->gradients->matrices[kind][p],
            kind == MK_SHARED ? 0 : batch.expert,
            (struct mk_linear_shape){batch.count, matrix->rows, matrix->columns},
            dy + batch.first * matrix->rows, x + batch.first * matrix->columns, add, error));
    }
    return MOEKIT_OK;
}

/* Says whether an earlier segment had some of the same expert's requests. */
static bool continues(const struct mk_segment *segment, struct mk_batch batch) {
    int64_t start = segment->kind == MK_SHARED ? 0 : segment->saved->offsets[batch.expert];
    return segment->first + batch.first > start;
}

static moekit_status run_segment(void *context, moekit_error *error) {
    const struct backward *b = context;
    const struct mk_segment *segment = &b->segment;
    const struct mk_saved_pass *r = b->saved;
    struct plan plan = b->plans[segment->kind];
    int first = mk_first_projection(r->layer);
    if (!r->keeps) MK_TRY(mk_segment_gate_up(segment, segment->gate_up, error));
    else if (plan.x) mk_segment_gather(segment, r->x[segment->kind], segment->x);
    mk_segment_gather(segment, b->token_dy[segment->kind], b->dy);
    if (mk_segment_kind(segment)->output_norm) MK_TRY(pass_output_norm(b, error));
    if (plan.dh) MK_TRY(pass_back(b, MOEKIT_DOWN, b->dy, b->dh, false, error));
    for (int64_t i = 0; plan.ds && i < segment->batch_count; i++)
        if (down_bias(b, i))
            MK_TRY(mk_unpack_bias(&r->layer->settings, weights_of(b, i, MOEKIT_DOWN),
                                  down_bias(b, i), error));
    mk_parallel(segment->threads, segment->row_count, differentiate_rows, b);

    for (int64_t i = 0; i < segment->batch_count; i++)
        MK_TRY(queue_matrix_gradients(
            b, segment->batches[i],
            b->gradients->accumulate || continues(segment, segment->batches[i]), error));
    if (!b->gradients->dx[segment->kind]) return mk_matmul_queue_flush(segment->matmuls, error);
    for (int p = first; p <= MOEKIT_UP; p++)
        MK_TRY(pass_back(b, p, segment->gate_up[p], segment->out, p > first, error));
    mk_segment_combine(segment, NULL, b->gradients->dx[segment->kind]);
    return MOEKIT_OK;
}

moekit_status mk_backward_in_segments(const struct mk_saved_pass *saved,
                                      moekit_workspace *workspace,
                                      const float *const dy[MK_EXPERT_KINDS],
                                      const struct mk_expert_gradients *gradients,
                                      moekit_error *error) {
    struct backward b = {saved, workspace, gradients, .token_dy = dy};
    bool wanted[MK_EXPERT_KINDS];
    for (int c = 0; c < MK_EXPERT_KINDS; c++) {
        b.plans[c] = plan_for(&b, c);
        wanted[c] = b.plans[c].dh || b.plans[c].down || gradients->dweights[c] ||
                    gradients->output_gains[c];
    }
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_EXPERTS], carve, &b, error));
    /* The token count is 0 because the cache has counted these tokens in the forward pass. */
    MK_TRY(mk_segment_run(&b.segment, wanted, 0, run_segment, &b, error));
    for (int64_t e = 0; !gradients->accumulate && e <= saved->layer->info.experts; e++)
        if (saved->offsets[e] == saved->offsets[e + 1])
            MK_TRY(queue_matrix_gradients(&b, (struct mk_batch){.expert = e}, false, error));
    return mk_matmul_queue_flush(b.segment.matmuls, error);
}
