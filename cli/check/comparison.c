#include "check/comparison.h"

#include "base/numbers.h"
#include "difference.h"
#include "experts/permute.h"
#include "progress.h"
#include "routing/top_k.h"
#include <stdlib.h>

enum { BATCH_TOKENS = 512 };

/* How far a logit may be off, as a fraction of the token's largest: two roundings to bf16. */
static const float logit_slack = 0x1p-8F;

static void carve(void *object, struct mk_arena *arena) {
    struct comparison *c = object;
    const moekit_layer_info *info = &c->job.info;
    int64_t tokens = c->job.tokens;
    c->logits = MK_TAKE(arena, float, info->experts *tokens);
    c->our_ids = MK_TAKE(arena, int32_t, info->top_k * tokens);
    c->ids = MK_TAKE(arena, int32_t, info->top_k * tokens);
    c->weights = MK_TAKE(arena, float, info->top_k *tokens);
    c->verdicts = MK_TAKE(arena, enum routing_verdict, tokens);
    c->errors = MK_TAKE(arena, double, tokens);
    c->weight_errors = MK_TAKE(arena, double, tokens);
    c->worst_first = MK_TAKE(arena, int64_t, tokens);
    c->y = MK_TAKE(arena, float, info->hidden *BATCH_TOKENS);
    c->scores = MK_TAKE(arena, float, info->experts);
    c->selection_scores = MK_TAKE(arena, float, info->experts);
    c->nudged_weights = MK_TAKE(arena, float, info->top_k);
    c->nudged_ids = MK_TAKE(arena, int32_t, info->top_k);
}

static moekit_status read_theirs(struct comparison *c, enum flag flag, enum mk_npy_kind kind,
                                 int64_t columns, const char *meaning, struct mk_npy *array,
                                 moekit_error *error) {
    const char *path = c->arguments->flags[flag];
    MK_TRY(read_rows(path, kind, columns, meaning, array, error));
    moekit_status status = mk_check_equal("its number of tokens", array->count / columns,
                                          "the input's", c->job.tokens, error);
    if (status == MOEKIT_OK && kind == MK_NPY_INT32)
        status = mk_check_ids(array->data, c->job.tokens, columns, c->job.info.experts, error);
    if (status != MOEKIT_OK) mk_add_context(error, "%s", path);
    return status;
}

/* Sets the weights and the errors of `count` tokens from `first` on, for their `ids`. */
static moekit_status measure_errors(struct comparison *c, int64_t first, int64_t count,
                                    moekit_error *error) {
    const moekit_routing *routing = moekit_layer_routing(c->job.layer);
    int64_t hidden = c->job.info.hidden;
    int64_t top_k = routing->top_k;
    for (int64_t t = first; t < first + count; t++) {
        mk_score_token(routing, logits_of(c, t), c->scores, c->selection_scores);
        mk_routing_weights(routing, c->scores, c->ids + t * top_k, c->weights + t * top_k);
    }
    MK_TRY(moekit_experts(c->job.layer, c->job.workspace, MOEKIT_ALL_EXPERTS,
                          (float *)c->job.x.data + first * hidden, count, c->ids + first * top_k,
                          c->weights + first * top_k, top_k, c->y, error));
    const float *theirs = (float *)c->theirs.data + first * hidden;
    for (int64_t i = 0; i < count; i++)
        c->errors[first + i] = relative_error(theirs + i * hidden, c->y + i * hidden, hidden);
    return MOEKIT_OK;
}

static void compare_weights(struct comparison *c) {
    int64_t top_k = c->job.info.top_k;
    float *theirs = c->their_weights.data;
    /* What an engine leaves in an empty slot does not count. */
    for (int64_t slot = 0; slot < c->their_weights.count; slot++)
        if (c->ids[slot] < 0) theirs[slot] = 0;
    struct factor_model model = {theirs, c->weights, NULL, c->job.tokens, top_k};
    float scale = c->job.info.scale;
    double factor = fit_factor(model).value;
    c->weights_lack_scale = fabs(factor * scale - 1) < fmin(fabs(factor - 1), c->tolerance);
    for (int64_t slot = 0; c->weights_lack_scale && slot < c->their_weights.count; slot++)
        theirs[slot] *= scale;
    c->weights_factor = fit_factor(model);
    for (int64_t t = 0; t < c->job.tokens; t++)
        c->weight_errors[t] = relative_error(theirs + t * top_k, c->weights + t * top_k, top_k);
}

bool has_expert(const int32_t *ids, int64_t top_k, int32_t id) {
    for (int64_t k = 0; k < top_k; k++)
        if (ids[k] == id) return true;
    return false;
}

static bool same_experts(const int32_t *a, const int32_t *b, int64_t top_k) {
    for (int64_t k = 0; k < top_k; k++)
        if (!has_expert(a, top_k, b[k]) || !has_expert(b, top_k, a[k])) return false;
    return true;
}

static moekit_status route_token(struct comparison *c, int64_t t, const float *logits, int32_t *ids,
                                 moekit_error *error) {
    const int32_t *token_ids = c->job.token_ids.data;
    return moekit_route_logits(moekit_layer_routing(c->job.layer), c->job.workspace, logits,
                               token_ids ? token_ids + t : NULL, 1, ids, c->nudged_weights, error);
}

/* Routes a token with the logits of `listed` moved by the slack in `direction`, and all others
 * moved the opposite way. */
static moekit_status route_nudged(struct comparison *c, int64_t t, const int32_t *listed,
                                  int64_t count, float direction, int32_t *ids,
                                  moekit_error *error) {
    int64_t experts = c->job.info.experts;
    const float *logits = logits_of(c, t);
    float nudge = 1e-4F; /* enough to break an exact tie among zeros */
    for (int64_t e = 0; e < experts; e++) nudge = fmaxf(nudge, fabsf(logits[e]) * logit_slack);
    for (int32_t e = 0; e < experts; e++)
        c->scores[e] = logits[e] + (has_expert(listed, count, e) ? direction : -direction) * nudge;
    return route_token(c, t, c->scores, ids, error);
}

static moekit_status judge_routing(struct comparison *c, int64_t t, moekit_error *error) {
    int64_t top_k = c->job.info.top_k;
    int32_t *ours = c->our_ids + t * top_k;
    MK_TRY(route_token(c, t, logits_of(c, t), ours, error));
    const int32_t *theirs = c->their_ids.data ? (int32_t *)c->their_ids.data + t * top_k : ours;
    memcpy(c->ids + t * top_k, theirs, top_k * sizeof *theirs);
    c->verdicts[t] = ROUTING_SAME;
    /* A token that is not finite has no right choice. */
    bool finite = isfinite(*logits_of(c, t));
    if (!finite || same_experts(ours, theirs, top_k)) return MOEKIT_OK;
    MK_TRY(route_nudged(c, t, theirs, top_k, 1, c->nudged_ids, error));
    c->verdicts[t] =
        same_experts(c->nudged_ids, theirs, top_k) ? ROUTING_NEAR_TIE : ROUTING_DIFFERENT;
    return MOEKIT_OK;
}

/* Without their ids: would they be closer if our last pick had just lost? */
static moekit_status try_near_tie(struct comparison *c, int64_t t, moekit_error *error) {
    int64_t top_k = c->job.info.top_k;
    const int32_t *ours = c->our_ids + t * top_k;
    int32_t *ids = c->ids + t * top_k;
    const int32_t *last_pick = ours + top_k - c->job.info.fixed_experts - 1;
    MK_TRY(route_nudged(c, t, last_pick, 1, -1, ids, error));
    if (same_experts(ids, ours, top_k)) {
        memcpy(ids, ours, top_k * sizeof *ids); /* in our order, which the weights have */
        return MOEKIT_OK;
    }
    double with_ours = c->errors[t];
    MK_TRY(measure_errors(c, t, 1, error));
    if (c->errors[t] < with_ours / 2) {
        c->verdicts[t] = ROUTING_NEAR_TIE;
        return MOEKIT_OK;
    }
    memcpy(ids, ours, top_k * sizeof *ids);
    return measure_errors(c, t, 1, error);
}

/* qsort_r() takes its arguments in another order on macOS. */
static const double *sorted_errors;

static int by_falling_error(const void *a, const void *b) {
    int64_t i = *(const int64_t *)a;
    int64_t j = *(const int64_t *)b;
    double gap = sorted_errors[j] - sorted_errors[i];
    return gap > 0 || gap < 0 ? (gap > 0) - (gap < 0) : (i > j) - (i < j);
}

moekit_status comparison_make(struct comparison *c, const struct arguments *arguments,
                              moekit_error *error) {
    *c = (struct comparison){
        .arguments = arguments, .options = arguments->options, .tolerance = 0.05};
    if (!arguments->flags[FLAG_PRECISION]) c->options.precision = MOEKIT_PRECISION_F32;
    MK_TRY(parse_real(arguments, FLAG_TOLERANCE, 0, 1, &c->tolerance, error));
    struct job *job = &c->job;
    MK_TRY(job_open_layer(job, &single_process, arguments, &c->options, error));
    MK_TRY(job_read_input(job, arguments, job->info.hidden, error));
    if (job->tokens == 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s has no tokens to compare",
                       arguments->flags[FLAG_INPUT]);
    MK_TRY(read_theirs(c, FLAG_AGAINST, MK_NPY_FLOAT32, job->input_size, "the layer's hidden size",
                       &c->theirs, error));
    if (arguments->flags[FLAG_EXPERTS])
        MK_TRY(read_theirs(c, FLAG_EXPERTS, MK_NPY_INT32, job->info.top_k,
                           "the number of experts per token", &c->their_ids, error));
    if (arguments->flags[FLAG_WEIGHTS])
        MK_TRY(read_theirs(c, FLAG_WEIGHTS, MK_NPY_FLOAT32, job->info.top_k,
                           "the number of experts per token", &c->their_weights, error));
    MK_TRY(mk_pages_carve(&c->pages, carve, c, error));

    MK_TRY(moekit_logits(job->layer, job->workspace, job->x.data, job->tokens, c->logits, error));
    for (int64_t t = 0; t < job->tokens; t++) {
        MK_TRY(judge_routing(c, t, error));
        c->worst_first[t] = t;
    }
    for (int64_t done = 0; done < job->tokens; done += BATCH_TOKENS) {
        progress_show("tokens compared", done, job->tokens);
        MK_TRY(measure_errors(c, done, mk_min(BATCH_TOKENS, job->tokens - done), error));
    }
    if (c->their_weights.data) compare_weights(c);
    for (int64_t t = 0; !c->their_ids.data && t < job->tokens; t++)
        if (c->errors[t] > fmin(c->tolerance, 0.01)) MK_TRY(try_near_tie(c, t, error));
    sorted_errors = c->errors;
    qsort(c->worst_first, job->tokens, sizeof *c->worst_first, by_falling_error);
    return MOEKIT_OK;
}

void comparison_close(struct comparison *c) {
    mk_pages_free(&c->pages);
    free(c->theirs.data);
    free(c->their_ids.data);
    free(c->their_weights.data);
    job_close(&c->job);
}
