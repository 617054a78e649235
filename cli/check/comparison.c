#include "check/comparison.h"

#include "base/numbers.h"
#include "difference.h"
#include "experts/permute.h"
#include "progress.h"
#include "routing/top_k.h"
#include <stdlib.h>

enum { BATCH_TOKENS = 512 };

/* How far a logit may be off, as a share of the token's largest: two roundings to bf16. */
static const float logit_slack = 0x1p-8F;

static void carve(void *object, struct mk_arena *arena) {
    struct comparison *c = object;
    const moekit_layer_info *info = &c->job.info;
    int64_t tokens = c->job.tokens;
    c->logits = MK_TAKE(arena, float, info->experts *tokens);
    c->our_ids = MK_TAKE(arena, int32_t, info->top_k * tokens);
    c->ids = MK_TAKE(arena, int32_t, info->top_k * tokens);
    c->verdicts = MK_TAKE(arena, enum routing_verdict, tokens);
    c->errors = MK_TAKE(arena, double, tokens);
    c->worst_first = MK_TAKE(arena, int64_t, tokens);
    c->x = MK_TAKE(arena, float, info->hidden *BATCH_TOKENS);
    c->y = MK_TAKE(arena, float, info->hidden *BATCH_TOKENS);
    c->weights = MK_TAKE(arena, float, info->top_k *BATCH_TOKENS);
    c->batch_ids = MK_TAKE(arena, int32_t, info->top_k * BATCH_TOKENS);
    c->scores = MK_TAKE(arena, float, info->experts);
    c->ranks = MK_TAKE(arena, float, info->experts);
}

static moekit_status read_theirs(struct comparison *c, enum flag flag, enum mk_npy_kind kind,
                                 int64_t width, const char *meaning, struct mk_npy *array,
                                 moekit_error *error) {
    const char *path = c->arguments->flags[flag];
    MK_TRY(read_rows(path, kind, width, meaning, array, error));
    moekit_status status = mk_check_equal("its number of tokens", array->count / width,
                                          "the input's", c->job.tokens, error);
    if (status == MOEKIT_OK && kind == MK_NPY_INT32)
        status = mk_check_ids(array->data, c->job.tokens, width, c->job.info.experts, error);
    if (status != MOEKIT_OK) mk_add_context(error, "%s", path);
    return status;
}

moekit_status measure_errors(struct comparison *c, const moekit_layer *layer, bool weigh_by_rank,
                             const int64_t *tokens, int64_t count, double *errors,
                             moekit_error *error) {
    const moekit_routing *routing = moekit_layer_routing(layer);
    int64_t hidden = c->job.info.hidden;
    int64_t top_k = routing->top_k;
    for (int64_t done = 0; done < count; done += BATCH_TOKENS) {
        progress_show("tokens compared", done, count);
        int64_t batch = mk_min(BATCH_TOKENS, count - done);
        for (int64_t i = 0; i < batch; i++) {
            int64_t t = tokens[done + i];
            memcpy(c->x + i * hidden, (float *)c->job.x.data + t * hidden, hidden * sizeof(float));
            memcpy(c->batch_ids + i * top_k, c->ids + t * top_k, top_k * sizeof(int32_t));
            mk_score_token(routing, c->logits + t * routing->experts, c->scores, c->ranks);
            mk_routing_weights(routing, weigh_by_rank ? c->ranks : c->scores, c->ids + t * top_k,
                               c->weights + i * top_k);
        }
        MK_TRY(moekit_experts(layer, c->job.workspace, MOEKIT_ALL_EXPERTS, c->x, batch,
                              c->batch_ids, c->weights, top_k, c->y, error));
        for (int64_t i = 0; i < batch; i++)
            errors[done + i] = relative_error((float *)c->theirs.data + tokens[done + i] * hidden,
                                              c->y + i * hidden, hidden);
    }
    return MOEKIT_OK;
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
                               token_ids ? token_ids + t : NULL, 1, ids, c->weights, error);
}

/* Routes a token with the logits of `listed` moved by the slack in `direction`, and all others
 * moved the opposite way. */
static moekit_status route_nudged(struct comparison *c, int64_t t, const int32_t *listed,
                                  int64_t count, float direction, int32_t *ids,
                                  moekit_error *error) {
    int64_t experts = c->job.info.experts;
    const float *logits = c->logits + t * experts;
    float nudge = 1e-4F; /* enough to break an exact tie among zeros */
    for (int64_t e = 0; e < experts; e++) nudge = fmaxf(nudge, fabsf(logits[e]) * logit_slack);
    for (int32_t e = 0; e < experts; e++)
        c->scores[e] = logits[e] + (has_expert(listed, count, e) ? direction : -direction) * nudge;
    return route_token(c, t, c->scores, ids, error);
}

static moekit_status judge_routing(struct comparison *c, int64_t t, moekit_error *error) {
    int64_t top_k = c->job.info.top_k;
    int32_t *ours = c->our_ids + t * top_k;
    MK_TRY(route_token(c, t, c->logits + t * c->job.info.experts, ours, error));
    const int32_t *theirs = c->their_ids.data ? (int32_t *)c->their_ids.data + t * top_k : ours;
    memcpy(c->ids + t * top_k, theirs, top_k * sizeof *theirs);
    c->verdicts[t] = ROUTING_SAME;
    /* A token that is not finite has no right choice. */
    bool finite = isfinite(c->logits[t * c->job.info.experts]);
    if (!finite || same_experts(ours, theirs, top_k)) return MOEKIT_OK;
    MK_TRY(route_nudged(c, t, theirs, top_k, 1, c->batch_ids, error));
    c->verdicts[t] =
        same_experts(c->batch_ids, theirs, top_k) ? ROUTING_NEAR_TIE : ROUTING_DIFFERENT;
    return MOEKIT_OK;
}

/* Without their ids: would they be closer if our last pick had just lost? */
static moekit_status try_near_tie(struct comparison *c, int64_t t, moekit_error *error) {
    int64_t top_k = c->job.info.top_k;
    const int32_t *ours = c->our_ids + t * top_k;
    int32_t *ids = c->ids + t * top_k;
    MK_TRY(route_nudged(c, t, ours + top_k - 1, 1, -1, ids, error));
    double other = INFINITY;
    if (!same_experts(ids, ours, top_k))
        MK_TRY(measure_errors(c, c->job.layer, false, &t, 1, &other, error));
    if (other < c->errors[t] / 2) {
        c->errors[t] = other;
        c->verdicts[t] = ROUTING_NEAR_TIE;
    } else {
        memcpy(ids, ours, top_k * sizeof *ids);
    }
    return MOEKIT_OK;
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
    MK_TRY(job_open_layer(job, &alone, arguments, &c->options, error));
    MK_TRY(job_read_input(job, arguments, job->info.hidden, error));
    if (job->tokens == 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s has no tokens to compare",
                       arguments->flags[FLAG_INPUT]);
    MK_TRY(read_theirs(c, FLAG_AGAINST, MK_NPY_FLOAT32, job->width, "the layer's hidden size",
                       &c->theirs, error));
    if (arguments->flags[FLAG_EXPERTS])
        MK_TRY(read_theirs(c, FLAG_EXPERTS, MK_NPY_INT32, job->info.top_k,
                           "the number of experts per token", &c->their_ids, error));
    MK_TRY(mk_pages_carve(&c->pages, carve, c, error));

    MK_TRY(moekit_logits(job->layer, job->workspace, job->x.data, job->tokens, c->logits, error));
    for (int64_t t = 0; t < job->tokens; t++) {
        MK_TRY(judge_routing(c, t, error));
        c->worst_first[t] = t;
    }
    MK_TRY(measure_errors(c, job->layer, false, c->worst_first, job->tokens, c->errors, error));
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
    job_close(&c->job);
}
