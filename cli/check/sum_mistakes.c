/* Mistakes in summing the experts' outputs: a term too many, or a term too few. */
#include "base/numbers.h"
#include "check/mistakes.h"
#include "routing/top_k.h"

static moekit_status add_input(const struct mistake *mistake, const struct sample *s,
                               struct trial *trial, moekit_error *error) {
    (void)mistake, (void)error;
    for (int64_t j = 0; j < s->count * s->hidden; j++) s->y[j] += s->x[j];
    trial->made = true;
    return MOEKIT_OK;
}

/* What the engine has beyond the right output, at channel j of token i. */
static double excess(const struct sample *s, int64_t i, int64_t j) {
    return (double)s->theirs[i * s->hidden + j] - s->y[i * s->hidden + j];
}

/* Alternating least squares for excess[i, j] = by_token[i] * by_channel[j] * x[i, j]. */
static void fit_norm(const struct sample *s, double *by_token, float *by_channel) {
    enum { ROUNDS = 8 };
    for (int64_t i = 0; i < s->count; i++) by_token[i] = 1;
    for (int round = 0; round < ROUNDS; round++) {
        for (int64_t j = 0; j < s->hidden; j++) {
            double along = 0;
            double size = 1e-60;
            for (int64_t i = 0; i < s->count; i++) {
                double term = by_token[i] * s->x[i * s->hidden + j];
                along += term * excess(s, i, j);
                size += term * term;
            }
            by_channel[j] = (float)(along / size);
        }
        for (int64_t i = 0; i < s->count; i++) {
            double along = 0;
            double size = 1e-60;
            for (int64_t j = 0; j < s->hidden; j++) {
                double term = (double)by_channel[j] * s->x[i * s->hidden + j];
                along += term * excess(s, i, j);
                size += term * term;
            }
            by_token[i] = along / size;
        }
    }
}

/* A block adds its input from before the RMSNorm. That is x times a factor for each token, over the
 * norm's gain for each channel. Any error of a single token fits that too, but only true gains come
 * out nearly all positive. */
static moekit_status add_input_before_norm(const struct mistake *mistake, const struct sample *s,
                                           struct trial *trial, moekit_error *error) {
    (void)mistake, (void)error;
    double by_token[SAMPLED_TOKENS];
    float *by_channel = s->row;
    fit_norm(s, by_token, by_channel);
    int64_t positive = 0;
    for (int64_t j = 0; j < s->hidden; j++) {
        positive += by_channel[j] > 0;
        for (int64_t i = 0; i < s->count; i++)
            s->y[i * s->hidden + j] += (float)by_token[i] * by_channel[j] * s->x[i * s->hidden + j];
    }
    trial->made = 10 * positive >= 9 * s->hidden;
    return MOEKIT_OK;
}

/* Combines token i from its experts in `other_ids`, and gives the squared distance from their
 * output. */
static moekit_status measure(const struct sample *s, int64_t i, bool renormalize, double *distance,
                             moekit_error *error) {
    const int32_t *ids = s->other_ids + i * s->top_k;
    float *weights = s->other_weights;
    if (renormalize) mk_routing_weights(moekit_layer_routing(s->layer), s->scores, ids, weights);
    for (int64_t k = 0; !renormalize && k < s->top_k; k++)
        weights[k] = ids[k] < 0 ? 0 : s->weights[i * s->top_k + k];
    MK_TRY(sample_combine(s, i, weights, error));
    *distance = 0;
    for (int64_t j = 0; j < s->hidden; j++) *distance += excess(s, i, j) * excess(s, i, j);
    return MOEKIT_OK;
}

/* Empties token i's slots in `other_ids`, one at a time, for as long as that brings it closer. If
 * the layer is not linear, every try runs all the token's experts, so only one slot is emptied. */
static moekit_status drop_from_token(const struct sample *s, int64_t i, bool renormalize,
                                     moekit_error *error) {
    int32_t *ids = s->other_ids + i * s->top_k;
    memcpy(ids, s->ids + i * s->top_k, s->top_k * sizeof *ids);
    mk_score_token(moekit_layer_routing(s->layer), logits_of(s->comparison, s->tokens[i]),
                   s->scores, s->selection_scores);
    double closest;
    MK_TRY(measure(s, i, renormalize, &closest, error));
    do {
        int64_t best = -1;
        for (int64_t k = 0; k < s->top_k; k++) {
            int32_t id = ids[k];
            double distance;
            ids[k] = -1;
            MK_TRY(measure(s, i, renormalize, &distance, error));
            ids[k] = id;
            if (!(distance < closest)) continue;
            closest = distance;
            best = k;
        }
        if (best < 0) break;
        ids[best] = -1;
    } while (s->linear);
    return measure(s, i, renormalize, &closest, error);
}

static bool has_least_weight(const struct sample *s, int64_t slot) {
    const float *weights = s->weights + slot / s->top_k * s->top_k;
    for (int64_t k = 0; k < s->top_k; k++)
        if (weights[k] < s->weights[slot]) return false;
    return true;
}

/* Says which experts are dropped, if there is a pattern. */
static void describe_drops(const struct sample *s, struct trial *trial) {
    int64_t drops = 0;
    int64_t of_least_weight = 0;
    int64_t lowest = INT64_MAX;
    int64_t highest = -1;
    for (int64_t slot = 0; slot < s->count * s->top_k; slot++) {
        if (s->other_ids[slot] == s->ids[slot]) continue;
        drops++;
        of_least_weight += has_least_weight(s, slot);
        lowest = mk_min(lowest, s->ids[slot]);
        highest = mk_max(highest, s->ids[slot]);
    }
    trial->made = drops > 0;
    char *end = trial->text + strlen(trial->text);
    size_t room = trial->text + sizeof trial->text - end;
    if (lowest == highest) snprintf(end, room, ": expert %" PRId64, lowest);
    else if (drops == s->count * s->top_k) snprintf(end, room, ": all of a token's");
    else if (of_least_weight == drops) snprintf(end, room, ": the one with a token's least weight");
    else snprintf(end, room, ": several, with ids from %" PRId64 " to %" PRId64, lowest, highest);
}

static moekit_status drop_experts(const struct mistake *mistake, const struct sample *s,
                                  struct trial *trial, moekit_error *error) {
    (void)mistake;
    for (int64_t i = 0; i < s->count; i++) MK_TRY(drop_from_token(s, i, false, error));
    describe_drops(s, trial);
    return MOEKIT_OK;
}

static moekit_status drop_before_renormalizing(const struct mistake *mistake,
                                               const struct sample *s, struct trial *trial,
                                               moekit_error *error) {
    (void)mistake;
    for (int64_t i = 0; i < s->count; i++) MK_TRY(drop_from_token(s, i, true, error));
    describe_drops(s, trial);
    return MOEKIT_OK;
}

static moekit_status use_their_weights(const struct mistake *mistake, const struct sample *s,
                                       struct trial *trial, moekit_error *error) {
    (void)mistake;
    const float *weights = s->comparison->their_weights.data;
    trial->made = weights != NULL;
    for (int64_t i = 0; weights && i < s->count; i++)
        MK_TRY(sample_combine(s, i, weights + s->tokens[i] * s->top_k, error));
    return MOEKIT_OK;
}

const struct mistake sum_mistakes[] = {
    {"residual-added", "the layer's input is added to its output, as a residual",
     .make = add_input},
    {"residual-added", "the block's input, from before its norm, is added as a residual",
     .make = add_input_before_norm, .last_resort = true},
    {"expert-dropped", "a chosen expert is left out of the sum", .make = drop_experts},
    {"expert-dropped", "a chosen expert is left out, and the other weights are renormalised",
     .make = drop_before_renormalizing},
    {"routing-weights",
     "the experts are right, and the routing weights are wrong in some other way",
     .make = use_their_weights, .last_resort = true},
    {0},
};
