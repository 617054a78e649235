/* The experts' backward pass. For a request with weight s, whose expert gives W_down h + b:
 *
 *   dh = dy W_down          ds = dh . h + dy . b, so no expert's output has to be kept
 *   dg, du from s dh        dx = dg W_gate + du W_up
 *   dW_down += s dy h'      dW_gate += dg x'      dW_up += du x'
 */
#include "base/threads.h"
#include "base/vectors.h"
#include "train/reference.h"
#include "train/waves.h"

/* Which steps a class of experts takes. */
struct plan {
    bool dh;      /* for either of the next two */
    bool ds;      /* the gradient by the requests' weights */
    bool gate_up; /* the gradients by those projections' outputs */
    bool down;    /* its matrix's gradient */
    bool x;       /* the gathered input */
};

struct backward {
    const struct mk_record *record;
    moekit_workspace *workspace;
    const struct mk_expert_gradients *gradients;
    const float *token_dy;
    struct plan plans[MK_CLASSES];
    struct mk_waves waves;
    float *dy, *dh; /* the wave's */
};

static void carve(void *object, struct mk_arena *arena) {
    struct backward *b = object;
    const moekit_layer *layer = b->record->layer;
    mk_waves_take(&b->waves, b->record, b->workspace, arena);
    b->dy = MK_TAKE(arena, float, b->waves.capacity * layer->info.hidden);
    b->dh = MK_TAKE(arena, float, b->waves.capacity *mk_widest_expert(layer));
}

static struct plan plan_for(const struct backward *b, int class) {
    const moekit_matrix_gradient *matrices = b->gradients->matrices[class];
    struct plan plan = {.ds = b->gradients->dweights[class] != NULL};
    plan.gate_up = b->gradients->dx || mk_gradient_wanted(&matrices[MOEKIT_GATE]) ||
                   mk_gradient_wanted(&matrices[MOEKIT_UP]);
    plan.dh = plan.ds || plan.gate_up;
    plan.down = mk_gradient_wanted(&matrices[MOEKIT_DOWN]);
    plan.x = !b->record->keeps || matrices[MOEKIT_GATE].weights || matrices[MOEKIT_UP].weights;
    return plan;
}

static const struct mk_weights *weights_of(const struct backward *b, int64_t batch,
                                           int projection) {
    return mk_expert_weights(b->record->layer, b->waves.batches[batch].expert, projection);
}

/* Until dx needs it, `out` holds each batch's bias of the down projection. */
static float *down_bias(const struct backward *b, int64_t batch) {
    if (!mk_has_bias(weights_of(b, batch, MOEKIT_DOWN))) return NULL;
    return b->waves.out + batch * b->record->layer->info.hidden;
}

/* Leaves h, the gradients in place of the gate and up outputs, and dy times the weight. */
static void differentiate_row(const struct backward *b, int64_t index) {
    const struct mk_waves *waves = &b->waves;
    const moekit_layer *layer = b->record->layer;
    const struct mk_engine *engine = &layer->engine;
    const struct mk_gating *gating = &mk_wave_class(waves)->gating;
    struct plan plan = b->plans[waves->class];
    struct mk_wave_row row = waves->rows[index];
    int64_t hidden = layer->info.hidden;
    int64_t width = mk_wave_class(waves)->width;
    int64_t at = index * width;
    for (int p = mk_first_projection(layer); b->record->keeps && p <= MOEKIT_UP; p++)
        memcpy(waves->gate_up[p] + at, mk_wave_kept(waves, p) + at, width * sizeof(float));
    float *gate = waves->gate_up[mk_first_projection(layer)] + at;
    float *up = waves->gate_up[MOEKIT_UP] + at;
    float *dy = b->dy + index * hidden;
    float weight = b->record->weights[waves->class][row.request];

    if (plan.ds || plan.down) engine->kernels.activate(gating, gate, up, width, waves->h + at);
    if (plan.ds) {
        const float *bias = down_bias(b, row.batch);
        b->gradients->dweights[waves->class][row.request] =
            (float)(mk_dot_in_double(b->dh + at, waves->h + at, width) +
                    (bias ? mk_dot_in_double(dy, bias, hidden) : 0));
    }
    if (plan.gate_up)
        (engine->precision == MOEKIT_PRECISION_REFERENCE
             ? mk_differentiate_reference
             : engine->kernels.training.differentiate)(gating, b->dh + at, weight, width, gate, up);
    for (int64_t i = 0; plan.down && i < hidden; i++) dy[i] *= weight;
}

static void differentiate_rows(const void *context, struct mk_range range) {
    for (int64_t i = range.begin; i < range.end; i++) differentiate_row(context, i);
}

static moekit_status pass_back(const struct backward *b, int projection, const float *dy, float *dx,
                               bool add, moekit_error *error) {
    for (int64_t i = 0; i < b->waves.batch_count; i++) {
        struct mk_batch batch = b->waves.batches[i];
        const struct mk_weights *weights = weights_of(b, i, projection);
        const moekit_matrix *matrix = &weights->source.matrix;
        MK_TRY(mk_queue_input_gradient(b->waves.products, weights, dy + batch.first * matrix->rows,
                                       batch.count, dx + batch.first * matrix->columns, add,
                                       error));
    }
    return mk_products_finish(b->waves.products, error);
}

static moekit_status queue_matrix_gradients(const struct backward *b, struct mk_batch batch,
                                            bool add, moekit_error *error) {
    const moekit_layer *layer = b->record->layer;
    const struct mk_waves *waves = &b->waves;
    int class = batch.expert == layer->info.experts ? MK_SHARED : MK_ROUTED;
    for (int p = mk_first_projection(layer); p < MK_PROJECTIONS; p++) {
        const moekit_matrix *matrix = &mk_expert_weights(layer, batch.expert, p)->source.matrix;
        const float *dy = p == MOEKIT_DOWN ? b->dy : waves->gate_up[p];
        const float *x = p == MOEKIT_DOWN ? waves->h : waves->x;
        MK_TRY(mk_queue_matrix_gradient(
            waves->products, &b->gradients->matrices[class][p],
            class == MK_SHARED ? 0 : batch.expert,
            (struct mk_linear_shape){batch.count, matrix->rows, matrix->columns},
            dy + batch.first * matrix->rows, x + batch.first * matrix->columns, add, error));
    }
    return MOEKIT_OK;
}

/* Whether an earlier wave had some of the same expert's requests. */
static bool continues(const struct mk_waves *waves, struct mk_batch batch) {
    int64_t start = waves->class == MK_SHARED ? 0 : waves->record->offsets[batch.expert];
    return waves->first + batch.first > start;
}

static moekit_status run_wave(void *context, moekit_error *error) {
    const struct backward *b = context;
    const struct mk_waves *waves = &b->waves;
    const struct mk_record *r = b->record;
    struct plan plan = b->plans[waves->class];
    int first = mk_first_projection(r->layer);
    if (plan.x) mk_wave_gather(waves, r->x, waves->x);
    if (!r->keeps)
        MK_TRY(mk_wave_project(waves, first, MOEKIT_UP, waves->x, waves->gate_up + first, error));
    mk_wave_gather(waves, b->token_dy, b->dy);
    if (plan.dh) MK_TRY(pass_back(b, MOEKIT_DOWN, b->dy, b->dh, false, error));
    for (int64_t i = 0; plan.ds && i < waves->batch_count; i++)
        if (down_bias(b, i))
            MK_TRY(mk_read_bias(&r->layer->engine, weights_of(b, i, MOEKIT_DOWN), down_bias(b, i),
                                error));
    mk_parallel(waves->threads, waves->row_count, differentiate_rows, b);

    for (int64_t i = 0; i < waves->batch_count; i++)
        MK_TRY(queue_matrix_gradients(
            b, waves->batches[i], b->gradients->accumulate || continues(waves, waves->batches[i]),
            error));
    if (!b->gradients->dx) return mk_products_finish(waves->products, error);
    for (int p = first; p <= MOEKIT_UP; p++)
        MK_TRY(pass_back(b, p, waves->gate_up[p], waves->out, p > first, error));
    mk_wave_combine(waves, NULL, b->gradients->dx);
    return MOEKIT_OK;
}

moekit_status mk_backward_in_waves(const struct mk_record *record, moekit_workspace *workspace,
                                   const float *dy, const struct mk_expert_gradients *gradients,
                                   moekit_error *error) {
    struct backward b = {record, workspace, gradients, .token_dy = dy};
    bool wanted[MK_CLASSES];
    for (int c = 0; c < MK_CLASSES; c++) {
        b.plans[c] = plan_for(&b, c);
        wanted[c] = b.plans[c].dh || b.plans[c].down;
    }
    MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_EXPERTS], carve, &b, error));
    /* The forward pass has taught the cache these tokens already. */
    MK_TRY(mk_waves_run(&b.waves, wanted, 0, run_wave, &b, error));
    for (int64_t e = 0; !gradients->accumulate && e <= record->layer->info.experts; e++)
        if (record->offsets[e] == record->offsets[e + 1])
            MK_TRY(queue_matrix_gradients(&b, (struct mk_batch){.expert = e}, false, error));
    return mk_products_finish(b.waves.products, error);
}
