#include "train_support.h"

#include <stdio.h>

const struct preset tiny = {.hidden = 4,
                            .intermediate_size = 3,
                            .experts = 6,
                            .top_k = 3,
                            .shared_intermediate_size = 2,
                            .shared_router = true};

const struct preset awkward = {.hidden = 70,
                               .intermediate_size = 41,
                               .experts = 5,
                               .top_k = 2,
                               .shared_intermediate_size = 50,
                               .shared_router = true};

int64_t count_of(const struct model *m, int target) {
    if (!m->matrices[target]) return 0;
    if (target <= ROUTER || target >= SHARED_ROUTER) return 1;
    return m->routing.experts - m->spec.identity_experts;
}

struct model *model_from(moekit_layer_spec spec) {
    struct model *m = TAKE(struct model, 1);
    *m = (struct model){spec, *spec.routing,
                        .hidden = (spec.latent_in ? spec.latent_in : spec.up)->columns};
    m->spec.routing = &m->routing;
    const moekit_matrix **fields[] = {
        &m->spec.router,        &m->spec.gate,        &m->spec.up,        &m->spec.down,
        &m->spec.shared_router, &m->spec.shared_gate, &m->spec.shared_up, &m->spec.shared_down,
        &m->spec.latent_in,     &m->spec.latent_out};
    const moekit_norm *norms[NORMS] = {spec.router_norm,        spec.input_norm, spec.output_norm,
                                       spec.shared_output_norm, spec.sum_norm,   spec.final_norm};
    for (int i = 0; i < NORMS; i++) m->gains[i] = norms[i] ? norms[i]->gain : NULL;
    for (int i = 0; i < TARGETS; i++) {
        m->matrices[i] = (moekit_matrix *)*fields[i];
        int64_t bytes = count_of(m, i) * (int64_t)sizeof(moekit_matrix);
        if (bytes) *fields[i] = m->matrices[i] = memcpy(take(bytes), *fields[i], bytes);
    }
    return m;
}

struct model *float_model(struct preset preset) {
    moekit_layer_spec spec = weights_of(&preset, "F32")->spec;
    if (preset.activation == MOEKIT_RELU_SQUARED) spec.gate = spec.shared_gate = NULL;
    struct model *m = model_from(spec);
    for (int i = 0; i < TARGETS; i++)
        for (int64_t e = 0; e < count_of(m, i); e++) {
            moekit_matrix *matrix = &m->matrices[i][e];
            *matrix = *matrix_of("F32", matrix->rows, matrix->columns);
            matrix->bias.data = random_floats(matrix->rows, 0.3F);
        }
    return m;
}

static void release_tape(void *tape) { moekit_tape_free(tape); }

moekit_layer *trainable(const struct model *m, moekit_options options) {
    moekit_layer *layer = NULL;
    OK(moekit_layer_create_trainable(&m->spec, &options, &layer, &failure));
    return at_end(layer, release_layer);
}

moekit_tape *new_tape(bool recompute) {
    moekit_tape *tape = NULL;
    OK(moekit_tape_create(recompute, &tape, &failure));
    return at_end(tape, release_tape);
}

struct batch batch_for(const struct model *m, int64_t tokens) {
    struct batch b = {tokens,
                      m->routing.top_k,
                      random_floats(tokens * m->hidden, 1),
                      random_floats(tokens * m->hidden, 1),
                      random_floats(tokens * m->routing.experts, 0.1F),
                      .token_ids = TAKE(int32_t, tokens)};
    for (int32_t t = 0; t < tokens; t++) b.token_ids[t] = t % 3;
    return b;
}

struct batch routed_batch(const struct model *m, int64_t tokens) {
    struct batch b = batch_for(m, tokens);
    b.top_k = 5;
    b.dlogits = NULL;
    b.weights = random_floats(tokens * b.top_k, 1);
    b.ids = TAKE(int32_t, tokens * b.top_k);
    for (int64_t i = 0; i < tokens * b.top_k; i++)
        b.ids[i] = (int32_t)(mk_random_bits(&seed) % m->routing.experts) - 1;
    return b;
}

moekit_matrix_gradient *target_in(moekit_gradients *g, int target) {
    moekit_matrix_gradient *targets[] = {
        &g->router,      &g->gate,      &g->up,          &g->down,      &g->shared_router,
        &g->shared_gate, &g->shared_up, &g->shared_down, &g->latent_in, &g->latent_out};
    return targets[target];
}

struct result room_for(const struct model *m, struct batch b, unsigned wanted) {
    struct result r = {TAKE(float, b.tokens * m->hidden),
                       .counts = {b.tokens * m->hidden, b.tokens * b.top_k},
                       moekit_default_gradients()};
    for (int i = b.ids ? 1 : 0; i < TARGETS; i++) {
        const moekit_matrix *matrix = m->matrices[i];
        if (!matrix) continue;
        r.counts[2 + 2 * i] = count_of(m, i) * matrix->rows * matrix->columns;
        r.counts[3 + 2 * i] = matrix->bias.data ? count_of(m, i) * matrix->rows : 0;
    }
    for (int i = b.ids ? 1 : 0; i < NORMS; i++)
        if (m->gains[i]) r.counts[FIRST_GAIN + i] = m->gains[i]->rows * m->gains[i]->columns;
    for (int i = 0; i < ARRAYS; i++) {
        if (!(wanted >> i & 1)) r.counts[i] = 0;
        if (r.counts[i]) r.arrays[i] = random_floats(r.counts[i], 1);
    }
    r.gradients.x = r.arrays[0];
    r.gradients.routing_weights = r.arrays[1];
    for (int i = 0; i < TARGETS; i++)
        *target_in(&r.gradients, i) =
            (moekit_matrix_gradient){r.arrays[2 + 2 * i], .bias = r.arrays[3 + 2 * i]};
    moekit_gradients *g = &r.gradients;
    float **gains[NORMS] = {&g->router_norm,        &g->input_norm, &g->output_norm,
                            &g->shared_output_norm, &g->sum_norm,   &g->final_norm};
    for (int i = 0; i < NORMS; i++) *gains[i] = r.arrays[FIRST_GAIN + i];
    return r;
}

moekit_status forward(const moekit_layer *layer, moekit_tape *tape, struct batch b, float *y) {
    if (b.ids)
        return moekit_tape_experts(layer, workspace, tape, MOEKIT_ALL_EXPERTS, b.x, b.tokens, b.ids,
                                   b.weights, b.top_k, y, &failure);
    return moekit_tape_forward(layer, workspace, tape, b.x, b.token_ids, b.tokens, y, &failure);
}

moekit_status backward(const moekit_layer *layer, const moekit_tape *tape, struct batch b,
                       moekit_gradients gradients) {
    return moekit_backward(layer, workspace, tape, b.dy, b.dlogits, b.tokens, &gradients, &failure);
}

float *plain_forward(const moekit_layer *layer, struct batch b, int64_t hidden) {
    float *y = TAKE(float, b.tokens *hidden);
    OK(b.ids ? moekit_experts(layer, workspace, MOEKIT_ALL_EXPERTS, b.x, b.tokens, b.ids, b.weights,
                              b.top_k, y, &failure)
             : moekit_forward(layer, workspace, b.x, b.token_ids, b.tokens, y, &failure));
    return y;
}

struct result step(const struct model *m, const moekit_layer *layer, struct batch b, bool recompute,
                   unsigned wanted) {
    struct result r = room_for(m, b, wanted);
    moekit_tape *tape = new_tape(recompute);
    OK(forward(layer, tape, b, r.y));
    assert_memory_equal(r.y, plain_forward(layer, b, m->hidden),
                        b.tokens * m->hidden * sizeof *r.y);
    OK(backward(layer, tape, b, r.gradients));
    return r;
}

struct result reference_step(const struct model *m, struct batch b, unsigned wanted) {
    return step(m, trainable(m, options_with(MOEKIT_PRECISION_REFERENCE, 2, NULL)), b, false,
                wanted);
}

void check_result(struct result got, struct result want, double tolerance) {
    for (int i = 0; i < ARRAYS; i++) {
        if (!got.counts[i]) continue;
        char name[32];
        snprintf(name, sizeof name, "gradient %d", i);
        if (tolerance > 0)
            check_rows(name, got.arrays[i], want.arrays[i], 1, got.counts[i],
                       got.counts[i] > 1 ? tolerance : 10 * tolerance);
        else if (memcmp(got.arrays[i], want.arrays[i], got.counts[i] * sizeof(float)) != 0)
            STOP("%s has other bits", name);
    }
}
