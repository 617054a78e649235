#include "bench/calls.h"

#include "base/numbers.h"
#include "bench/timing.h"
#include "difference.h"
#include <stdio.h>

enum { MOST_TOKENS = 1 << 16, VERIFIED_TOKENS = 4 };

moekit_status read_plan(const struct arguments *arguments, struct plan *plan, moekit_error *error) {
    *plan = (struct plan){.seconds = 1};
    const char *list = arguments->flags[FLAG_TOKENS] ? arguments->flags[FLAG_TOKENS] : "1,32,512";
    do {
        if (plan->count == MOST_COUNTS)
            return fail_usage(error, "--tokens takes at most %d counts", MOST_COUNTS);
        char item[32];
        int length = (int)strcspn(list, ",");
        snprintf(item, sizeof item, "%.*s", length, list);
        MK_TRY(
            parse_integer(FLAG_TOKENS, item, 1, MOST_TOKENS, &plan->counts[plan->count++], error));
        list += length;
    } while (*list++);
    MK_TRY(parse_real(arguments, FLAG_SECONDS, 0, 3600, &plan->seconds, error));
    return parse_real(arguments, FLAG_SKEW, 0, 1, &plan->skew, error);
}

moekit_status calls_open(struct calls *calls, const struct arguments *arguments,
                         moekit_error *error) {
    *calls = (struct calls){.random = 2};
    MK_TRY(read_plan(arguments, &calls->plan, error));
    MK_TRY(caching_open(&calls->caching, arguments, error));
    MK_TRY(subject_open(&calls->subject, arguments, &calls->caching.options, error));
    MK_TRY(caching_read_resident(&calls->caching, arguments, calls->subject.info.experts, error));
    return moekit_workspace_create(&calls->workspace, error);
}

void calls_close(struct calls *calls) {
    mk_pages_free(&calls->pages);
    moekit_workspace_free(calls->workspace);
    subject_close(&calls->subject);
    caching_close(&calls->caching);
}

static void carve(void *object, struct mk_arena *arena) {
    struct calls *calls = object;
    const moekit_layer_info *info = &calls->subject.info;
    calls->x = MK_TAKE(arena, float, calls->tokens * info->hidden);
    calls->y = MK_TAKE(arena, float, calls->tokens * info->hidden);
    calls->token_ids = MK_TAKE(arena, int32_t, calls->tokens);
    calls->ids = MK_TAKE(arena, int32_t, calls->tokens * info->slots);
    calls->weights = MK_TAKE(arena, float, calls->tokens * info->slots);
    calls->offsets = MK_TAKE(arena, int64_t, info->experts + 1);
    calls->requests = MK_TAKE(arena, int64_t, calls->tokens * info->slots);
}

moekit_status calls_set_tokens(struct calls *calls, int64_t tokens, moekit_error *error) {
    calls->tokens = tokens;
    return mk_pages_carve(&calls->pages, carve, calls, error);
}

void calls_fill_input(struct calls *calls) {
    int64_t vocabulary = mk_max(1, moekit_layer_routing(calls_layer(calls))->vocabulary);
    fill_tokens(&calls->random, calls->plan.skew, calls->x, calls->tokens,
                calls->subject.info.hidden);
    for (int64_t t = 0; t < calls->tokens; t++)
        calls->token_ids[t] = (int32_t)(random_bits(&calls->random) % vocabulary);
}

void calls_advance(void *context) {
    ((struct calls *)context)->turn++;
    calls_fill_input(context);
}

moekit_status calls_route(struct calls *calls, moekit_error *error) {
    return caching_route(&calls->caching, calls_layer(calls), calls->workspace, calls->x,
                         calls->token_ids, calls->tokens, 0, calls->ids, calls->weights, error);
}

static moekit_status run_experts(const struct calls *calls, const struct team *team,
                                 const moekit_layer *layer, float *y, moekit_error *error) {
    return team->experts(layer, calls->workspace, MOEKIT_ALL_EXPERTS, calls->x, calls->tokens,
                         calls->ids, calls->weights, calls->subject.info.slots, y, error);
}

moekit_status calls_forward(void *context, moekit_error *error) {
    struct calls *calls = context;
    MK_TRY(calls_route(calls, error));
    return run_experts(calls, calls->subject.team, calls_layer(calls), calls->y, error);
}

moekit_status calls_verify(struct calls *calls, double *worst, moekit_error *error) {
    moekit_options options = calls->caching.options;
    static const double allowed[] = {[MOEKIT_PRECISION_FAST] = 0.05,
                                     [MOEKIT_PRECISION_F32] = 1e-4,
                                     [MOEKIT_PRECISION_BF16] = 0.05,
                                     [MOEKIT_PRECISION_REFERENCE] = 0};
    double limit = allowed[options.precision];
    MK_TRY(calls_set_tokens(calls, VERIFIED_TOKENS, error));
    calls_fill_input(calls);
    MK_TRY(calls_forward(calls, error));
    options.precision = MOEKIT_PRECISION_REFERENCE;
    options.cache = NULL;
    moekit_layer *reference = NULL;
    MK_TRY(subject_first_layer(&calls->subject, &options, &reference, error));
    moekit_status status = caching_has_rule(&calls->caching)
                               ? run_experts(calls, &alone, reference, calls->x, error)
                               : moekit_forward(reference, calls->workspace, calls->x,
                                                calls->token_ids, calls->tokens, calls->x, error);
    moekit_layer_free(reference);
    MK_TRY(status);
    int64_t hidden = calls->subject.info.hidden;
    *worst = 0;
    for (int64_t at = 0; at < calls->tokens * hidden; at += hidden)
        *worst = fmax(*worst, relative_error(calls->y + at, calls->x + at, hidden));
    if (*worst <= limit) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "a token is off from the reference by %.2g, more than %.2g", *worst, limit);
}
