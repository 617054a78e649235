#include "check/diagnosis.h"

#include "base/numbers.h"
#include "check/factor.h"
#include "check/mistakes.h"

/* Below this, an error is f32 rounding. */
static const double negligible = 1e-4;

/* A mistake is named if making it leaves at most this much of the error. */
static const double most_left = 1.0 / 3;

/* A later mistake is narrower or has more freedom, so it must do clearly better. */
static bool improves_on(const struct diagnosis *diagnosis, const struct sample *s, double after) {
    if (!diagnosis->key) return after < s->comparison->tolerance;
    return diagnosis->after > negligible && after < diagnosis->after / 2;
}

static moekit_status try_mistakes(const struct mistake *mistakes, const struct sample *s,
                                  struct diagnosis *diagnosis, moekit_error *error) {
    for (const struct mistake *mistake = mistakes; mistake->key; mistake++) {
        if (mistake->last_resort && diagnosis->key) continue;
        if (mistake->part != MOEKIT_ALL_EXPERTS && !s->has_shared_part) continue;
        sample_reset(s);
        double before = sample_error(s);
        struct trial trial = {0};
        snprintf(trial.text, sizeof trial.text, "%s", mistake->text);
        MK_TRY(mistake->make(mistake, s, &trial, error));
        double after = trial.made ? sample_error(s) : INFINITY;
        if (!(after < most_left * before) || !improves_on(diagnosis, s, after)) continue;
        *diagnosis = (struct diagnosis){mistake->key, "", NAN, before, after};
        snprintf(diagnosis->text, sizeof diagnosis->text, "%s", trial.text);
    }
    return MOEKIT_OK;
}

/* `scaled` may be the sample's `y`. */
static void try_factor(const struct sample *s, const char *what, const float *scaled,
                       const float *rest, struct diagnosis *diagnosis) {
    sample_reset(s);
    double before = sample_error(s);
    struct factor factor =
        fit_factor((struct factor_model){s->theirs, scaled, rest, s->count, s->hidden});
    if (isnan(factor.value)) return;
    for (int64_t j = 0; j < s->count * s->hidden; j++)
        s->y[j] = (float)factor.value * scaled[j] + (rest ? rest[j] : 0);
    double after = sample_error(s);
    bool explains = factor.stands_out || (before > negligible && after < most_left * before);
    if (!explains || !improves_on(diagnosis, s, after)) return;
    *diagnosis = (struct diagnosis){"constant-factor", "", factor.value, before, after};
    snprintf(diagnosis->text, sizeof diagnosis->text, "%s is %.4g times the right one", what,
             factor.value);
}

/* A factor is fitted to each part in turn, and the part that fits best is named. */
static void try_factors(const struct sample *s, struct diagnosis *diagnosis) {
    struct diagnosis whole = *diagnosis;
    struct diagnosis routed = *diagnosis;
    struct diagnosis shared = *diagnosis;
    try_factor(s, "the output", s->y, NULL, &whole);
    if (s->has_shared_part) {
        try_factor(s, "the routed experts' sum", s->routed, s->shared, &routed);
        try_factor(s, "the shared expert's output", s->shared, s->routed, &shared);
    }
    const struct diagnosis *found[] = {&whole, &routed, &shared};
    for (int i = 0; i < MK_COUNT(found); i++)
        if (found[i]->key && (!diagnosis->key || found[i]->after < diagnosis->after))
            *diagnosis = *found[i];
}

/* The tokens that are off; or, if none is, those near the worst. */
static int64_t count_suspects(const struct comparison *c) {
    double worst = c->errors[c->worst_first[0]];
    double least = worst > c->tolerance ? c->tolerance : worst / 2;
    int64_t count = 0;
    while (count < c->job.tokens && c->errors[c->worst_first[count]] > least) count++;
    return count;
}

static moekit_status search(const struct comparison *c, const moekit_layer *layer,
                            struct sample *suspects, struct sample *all,
                            struct diagnosis *diagnosis, moekit_error *error) {
    MK_TRY(sample_take(suspects, c, layer, count_suspects(c), error));
    MK_TRY(try_mistakes(routing_mistakes, suspects, diagnosis, error));
    MK_TRY(try_mistakes(expert_mistakes, suspects, diagnosis, error));
    MK_TRY(try_mistakes(activation_mistakes, suspects, diagnosis, error));
    /* A factor is constant only if the tokens that look right have it too. */
    MK_TRY(sample_take(all, c, layer, c->job.tokens, error));
    try_factors(all, diagnosis);
    return try_mistakes(sum_mistakes, suspects, diagnosis, error);
}

moekit_status diagnose(const struct comparison *c, struct diagnosis *diagnosis,
                       moekit_error *error) {
    *diagnosis = (struct diagnosis){.factor = NAN};
    if (c->errors[c->worst_first[0]] < negligible) return MOEKIT_OK;
    moekit_layer *on_cpu = NULL;
    moekit_options options = cpu_options(c);
    if (c->options.device)
        MK_TRY(moekit_model_layer(c->job.model, c->arguments->layer, &options, &on_cpu, error));
    struct sample suspects = {0};
    struct sample all = {0};
    moekit_status status =
        search(c, on_cpu ? on_cpu : c->job.layer, &suspects, &all, diagnosis, error);
    mk_pages_free(&suspects.pages);
    mk_pages_free(&all.pages);
    moekit_layer_free(on_cpu);
    return status;
}

void print_mistakes(void) {
    const struct mistake *const lists[] = {routing_mistakes, expert_mistakes, activation_mistakes,
                                           sum_mistakes};
    printf("\nThe mistakes that it looks for, one at a time, with an example of each:\n");
    for (int i = 0; i < MK_COUNT(lists); i++)
        for (const struct mistake *mistake = lists[i]; mistake->key; mistake++)
            if (mistake == lists[i] || strcmp(mistake->key, mistake[-1].key) != 0)
                printf("  %-23s %s\n", mistake->key, mistake->text);
    printf("  %-23s %s\n", "constant-factor", "the output, or a part of it, is off by a factor");
}
