/* The gated residual, for H streams R:
 *
 *     n = each stream's RMS norm       low = silu(down n / H)       gates = 2 sigmoid(inject n / H)
 *     x = the mean over the streams of n * sigmoid(up low)          R += gates * layer(x) */
#include "matmul/activations.h"
#include "residual/residual.h"
#include "threads/parallel.h"

static const struct mk_gating silu = {MK_CURVE_SILU, .slope = 1, .limit = INFINITY};
static const struct mk_gating sigmoid = {MK_CURVE_SIGMOID, .slope = 1, .limit = INFINITY};

static struct mk_weights *weights_of(const struct mk_residual_read *read, int part) {
    return &read->residual->store.weights[part];
}

static int64_t rank_of(const struct mk_residual_read *read) {
    return weights_of(read, MK_RESIDUAL_DOWN)->source.matrix.rows;
}

/* Turns the outputs of `down` into `low`, or those of `inject` into the gates. */
static void activate_outputs(const moekit_residual *residual, int part, float *values,
                             int64_t count) {
    enum { RUN = 256 };
    float factors[RUN];
    float streams = (float)residual->info.streams;
    for (int i = 0; i < RUN; i++) factors[i] = part == MK_RESIDUAL_DOWN ? 1 : 2;
    for (int64_t i = 0; i < count; i++) values[i] /= streams;
    for (int64_t i = 0; i < count; i += RUN)
        residual->settings.kernels.activate(part == MK_RESIDUAL_DOWN ? &silu : &sigmoid, values + i,
                                            factors, mk_min(RUN, count - i), values + i);
}

static void norm_token(const struct mk_residual_read *read, int64_t token, float *normed) {
    const moekit_residual *residual = read->residual;
    int64_t width = mk_streams_size(residual);
    if (read->carried) memcpy(normed, read->carried + token * width, width * sizeof(float));
    else
        mk_norm_streams(residual, read->streams + token * width,
                        residual->vectors[MK_RESIDUAL_NORM], normed);
}

/* Adds one stream's term to x, and divides by the number of streams after the last. */
static void add_stream(const moekit_residual_info *info, int64_t stream,
                       const float *restrict weighted, int64_t count, float *restrict x) {
    float streams = (float)info->streams;
    for (int64_t i = 0; i < count; i++) x[i] = stream ? x[i] + weighted[i] : weighted[i];
    for (int64_t i = 0; stream == info->streams - 1 && i < count; i++) x[i] /= streams;
}

struct fused {
    const struct mk_residual_read *read;
    struct mk_activations normed, low;
    uint8_t *reorder_buffer;
    int64_t reorder_bytes;
};

static void carve_fused(void *object, struct mk_arena *arena) {
    struct fused *f = object;
    const moekit_residual *residual = f->read->residual;
    struct mk_input_needs needs = {0};
    for (int part = MK_RESIDUAL_DOWN; part <= MK_RESIDUAL_UP; part++)
        mk_input_needs_add(&needs, &weights_of(f->read, part)->packed, &residual->settings);
    f->normed = mk_activations_take(arena, needs, f->read->tokens, mk_streams_size(residual));
    f->low = mk_activations_take(arena, needs, f->read->tokens, rank_of(f->read));
    f->reorder_bytes = mk_reorder_bytes(needs, MK_MAX_TOKENS);
    f->reorder_buffer = mk_arena_take(arena, f->reorder_bytes * f->read->threads);
}

static void norm_fused(const void *context, struct mk_range tokens) {
    const struct fused *f = context;
    for (int64_t t = tokens.begin; t < tokens.end; t++) {
        mk_activations_pad(&f->normed, t);
        mk_activations_pad(&f->low, t);
        norm_token(f->read, t, mk_activation_floats(&f->normed, t));
    }
}

/* Binds a batch of `rows` to a matrix, and returns the batch's first token. */
static int64_t bind_batch(const struct fused *f, struct mk_operand *operand, int part,
                          const struct mk_activations *rows, int64_t batch, int thread) {
    struct mk_token_range tokens =
        mk_batch_at(&f->read->residual->settings, f->read->tokens, batch);
    mk_operand_bind(operand, &f->read->residual->settings, &weights_of(f->read, part)->packed, rows,
                    NULL, tokens.first, tokens.count,
                    f->reorder_buffer + thread * f->reorder_bytes);
    return tokens.first;
}

static int64_t stacked_panels(const struct mk_residual_read *read) {
    return weights_of(read, MK_RESIDUAL_DOWN)->packed.panels +
           weights_of(read, MK_RESIDUAL_INJECT)->packed.panels;
}

/* A unit of work is one panel of `down` or `inject`, for one batch. */
static void down_fused(const void *context, struct mk_range units) {
    const struct fused *f = context;
    const struct mk_residual_read *read = f->read;
    int64_t down_panels = weights_of(read, MK_RESIDUAL_DOWN)->packed.panels;
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[MK_MAX_TOKENS];
    for (int64_t unit = units.begin; unit < units.end; unit++) {
        int64_t panel = unit % stacked_panels(read);
        int part = panel < down_panels ? MK_RESIDUAL_DOWN : MK_RESIDUAL_INJECT;
        if (part == MK_RESIDUAL_INJECT) panel -= down_panels;
        struct mk_operand operand;
        int64_t first =
            bind_batch(f, &operand, part, &f->normed, unit / stacked_panels(read), units.thread);
        mk_multiply_panel(&operand, panel, sums);
        activate_outputs(read->residual, part, (float *)sums, operand.tokens * MK_PANEL);
        int64_t count = mk_min(MK_PANEL, operand.w->rows - panel * MK_PANEL);
        for (int64_t t = first; t < first + operand.tokens; t++) {
            float *out = part == MK_RESIDUAL_DOWN ? mk_activation_floats(&f->low, t)
                                                  : read->gates + t * operand.w->rows;
            memcpy(out + panel * MK_PANEL, sums[t - first], count * sizeof(float));
        }
    }
}

enum { RUN_PANELS = 8 };

/* Computes up to RUN_PANELS * MK_PANEL columns of x for one batch. They stay in the CPU's cache
 * while all the streams are added. */
static void up_run(const struct fused *f, const struct mk_operand *operand, int64_t first,
                   int64_t column, int64_t count) {
    const moekit_residual *residual = f->read->residual;
    const moekit_residual_info *info = &residual->info;
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[MK_MAX_TOKENS];
    /* There is one extra panel, because a stream's rows start inside a panel unless the hidden size
     * is a multiple of 16. */
    mk_panel_sums mixing[MK_MAX_TOKENS][RUN_PANELS + 1];
    for (int64_t stream = 0; stream < info->streams; stream++) {
        int64_t row = stream * info->hidden + column;
        for (int64_t panel = row / MK_PANEL; panel * MK_PANEL < row + count; panel++) {
            for (int64_t t = first; t < first + operand->tokens; t++)
                __builtin_prefetch(mk_activation_floats(&f->normed, t) + panel * MK_PANEL);
            mk_multiply_panel(operand, panel, sums);
            for (int64_t t = 0; t < operand->tokens; t++)
                memcpy(mixing[t][panel - row / MK_PANEL], sums[t], sizeof *sums);
        }
        for (int64_t t = 0; t < operand->tokens; t++) {
            float *weighted = (float *)mixing[t] + row % MK_PANEL;
            residual->settings.kernels.activate(&sigmoid, weighted,
                                                mk_activation_floats(&f->normed, first + t) + row,
                                                count, weighted);
            add_stream(info, stream, weighted, count,
                       f->read->x + (first + t) * info->hidden + column);
        }
    }
}

/* A unit of work is 16 columns of x for one batch. */
static void up_fused(const void *context, struct mk_range units) {
    const struct fused *f = context;
    int64_t hidden = f->read->residual->info.hidden;
    int64_t panels = mk_ceil_div(hidden, MK_PANEL);
    for (int64_t unit = units.begin; unit < units.end;) {
        int64_t column = unit % panels * MK_PANEL;
        int64_t count = mk_min(hidden - column, mk_min(RUN_PANELS, units.end - unit) * MK_PANEL);
        struct mk_operand operand;
        int64_t first =
            bind_batch(f, &operand, MK_RESIDUAL_UP, &f->low, unit / panels, units.thread);
        up_run(f, &operand, first, column, count);
        unit += mk_ceil_div(count, MK_PANEL);
    }
}

static moekit_status read_fused(const struct mk_residual_read *read, moekit_error *error) {
    struct fused f = {.read = read};
    MK_TRY(mk_pages_carve(&read->workspace->scratch[MK_SCRATCH_RESIDUAL], carve_fused, &f, error));
    int threads = read->threads;
    int64_t batches = mk_batch_count(read->tokens);
    mk_parallel(threads, read->tokens, norm_fused, &f);
    mk_parallel(threads, batches * stacked_panels(read), down_fused, &f);
    mk_parallel(threads, batches * mk_ceil_div(read->residual->info.hidden, MK_PANEL), up_fused,
                &f);
    return MOEKIT_OK;
}

struct stepwise {
    const struct mk_residual_read *read;
    float *normed, *low, *mixing;
};

static void carve_stepwise(void *object, struct mk_arena *arena) {
    struct stepwise *s = object;
    int64_t values = s->read->tokens * mk_streams_size(s->read->residual);
    s->normed = MK_TAKE(arena, float, values);
    s->low = MK_TAKE(arena, float, s->read->tokens *rank_of(s->read));
    s->mixing = MK_TAKE(arena, float, values);
}

static void norm_stepwise(const void *context, struct mk_range tokens) {
    const struct stepwise *s = context;
    for (int64_t t = tokens.begin; t < tokens.end; t++)
        norm_token(s->read, t, s->normed + t * mk_streams_size(s->read->residual));
}

static void mean_stepwise(const void *context, struct mk_range tokens) {
    const struct stepwise *s = context;
    const moekit_residual *residual = s->read->residual;
    int64_t hidden = residual->info.hidden;
    for (int64_t t = tokens.begin; t < tokens.end; t++)
        for (int64_t stream = 0; stream < residual->info.streams; stream++) {
            int64_t at = t * mk_streams_size(residual) + stream * hidden;
            residual->settings.kernels.activate(&sigmoid, s->mixing + at, s->normed + at, hidden,
                                                s->mixing + at);
            add_stream(&residual->info, stream, s->mixing + at, hidden, s->read->x + t * hidden);
        }
}

static moekit_status multiply(const struct mk_residual_read *read, int part, const float *x,
                              float *y, moekit_error *error) {
    return mk_matmul(&read->residual->settings, read->workspace, weights_of(read, part), x,
                     read->tokens, y, error);
}

static moekit_status read_stepwise(const struct mk_residual_read *read, moekit_error *error) {
    const moekit_residual *residual = read->residual;
    struct stepwise s = {.read = read};
    MK_TRY(
        mk_pages_carve(&read->workspace->scratch[MK_SCRATCH_RESIDUAL], carve_stepwise, &s, error));
    mk_parallel(read->threads, read->tokens, norm_stepwise, &s);
    MK_TRY(multiply(read, MK_RESIDUAL_DOWN, s.normed, s.low, error));
    MK_TRY(multiply(read, MK_RESIDUAL_INJECT, s.normed, read->gates, error));
    activate_outputs(residual, MK_RESIDUAL_DOWN, s.low, read->tokens * rank_of(read));
    activate_outputs(residual, MK_RESIDUAL_INJECT, read->gates,
                     read->tokens * residual->info.streams);
    MK_TRY(multiply(read, MK_RESIDUAL_UP, s.low, s.mixing, error));
    mk_parallel(read->threads, read->tokens, mean_stepwise, &s);
    return MOEKIT_OK;
}

static void write_token(const moekit_residual_info *info, const float *restrict y,
                        const float *gates, float *restrict streams) {
    for (int64_t stream = 0; stream < info->streams; stream++, streams += info->hidden)
        for (int64_t i = 0; i < info->hidden; i++) streams[i] += gates[stream] * y[i];
}

const struct mk_residual_rule mk_gated_rule = {read_fused, write_token};
const struct mk_residual_rule mk_gated_stepwise_rule = {read_stepwise, write_token};
