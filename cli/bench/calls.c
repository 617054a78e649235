#include "bench/calls.h"

#include "base/numbers.h"
#include "bench/timing.h"
#include "device.h"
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
    MK_TRY(layer_set_open(&calls->set, arguments, &calls->caching.options, error));
    MK_TRY(caching_read_resident(&calls->caching, arguments, calls->set.info.experts, error));
    return moekit_workspace_create(&calls->workspace, error);
}

static void free_on_device(struct calls *calls) {
    moekit_device_free(calls->caching.options.device, calls->on_device, calls->device_bytes);
    calls->on_device.memory = NULL;
}

void calls_close(struct calls *calls) {
    free_on_device(calls);
    mk_pages_free(&calls->pages);
    moekit_workspace_free(calls->workspace);
    layer_set_close(&calls->set);
    caching_close(&calls->caching);
}

static void carve(void *object, struct mk_arena *arena) {
    struct calls *calls = object;
    const moekit_layer_info *info = &calls->set.info;
    calls->x = MK_TAKE(arena, float, calls->tokens * info->hidden);
    calls->y = MK_TAKE(arena, float, calls->tokens * info->hidden);
    calls->token_ids = MK_TAKE(arena, int32_t, calls->tokens);
    calls->ids = MK_TAKE(arena, int32_t, calls->tokens * info->top_k);
    calls->weights = MK_TAKE(arena, float, calls->tokens * info->top_k);
    calls->offsets = MK_TAKE(arena, int64_t, info->experts + 1);
    calls->requests = MK_TAKE(arena, int64_t, calls->tokens * info->top_k);
}

static int64_t input_bytes(const struct calls *calls) {
    return calls->tokens * calls->set.info.hidden * 4;
}

moekit_status calls_set_tokens(struct calls *calls, int64_t tokens, moekit_error *error) {
    calls->tokens = tokens;
    MK_TRY(mk_pages_carve(&calls->pages, carve, calls, error));
    if (!calls->caching.options.device) return MOEKIT_OK;
    free_on_device(calls);
    calls->device_bytes = 2 * input_bytes(calls) + tokens * 4;
    return moekit_device_allocate(calls->caching.options.device, calls->device_bytes,
                                  &calls->on_device, error);
}

static moekit_device_call device_call(const struct calls *calls) {
    moekit_device_call call = moekit_default_device_call();
    call.tokens = calls->tokens;
    call.x = call.y = call.token_ids = calls->on_device;
    call.y.offset = input_bytes(calls);
    call.token_ids.offset = 2 * input_bytes(calls);
    return call;
}

static moekit_status upload_input(const struct calls *calls, moekit_error *error) {
    moekit_device *device = calls->caching.options.device;
    moekit_device_call call = device_call(calls);
    MK_TRY(moekit_device_upload(device, NULL, call.x, calls->x, input_bytes(calls), error));
    return moekit_device_upload(device, NULL, call.token_ids, calls->token_ids, calls->tokens * 4,
                                error);
}

static moekit_status forward_on_device(struct calls *calls, moekit_error *error) {
    if (calls->upload.status != MOEKIT_OK)
        return mk_fail(error, calls->upload.status, "%s", calls->upload.message);
    MK_TRY(caching_forward(&calls->caching, calls_layer(calls), calls->workspace,
                           device_call(calls), 0, error));
    return moekit_device_wait(calls->caching.options.device, NULL, error);
}

void calls_fill_input(struct calls *calls) {
    int64_t vocabulary = mk_max(1, moekit_layer_routing(calls_layer(calls))->vocabulary);
    fill_tokens(&calls->random, calls->plan.skew, calls->x, calls->tokens, calls->set.info.hidden);
    for (int64_t t = 0; t < calls->tokens; t++)
        calls->token_ids[t] = (int32_t)(mk_random_bits(&calls->random) % vocabulary);
    if (calls->on_device.memory) upload_input(calls, &calls->upload);
}

void calls_advance(void *context) {
    ((struct calls *)context)->turn++;
    calls_fill_input(context);
}

moekit_status calls_route(struct calls *calls, moekit_error *error) {
    return caching_route(&calls->caching, calls_layer(calls), calls->workspace, calls->x,
                         calls->token_ids, calls->tokens, 0, calls->ids, calls->weights, error);
}

static moekit_status run_experts(const struct calls *calls, const struct process_group *processes,
                                 const moekit_layer *layer, float *y, moekit_error *error) {
    return processes->experts(layer, calls->workspace, MOEKIT_ALL_EXPERTS, calls->x, calls->tokens,
                              calls->ids, calls->weights, calls->set.info.top_k, y, error);
}

moekit_status calls_forward(void *context, moekit_error *error) {
    struct calls *calls = context;
    if (calls->on_device.memory) return forward_on_device(calls, error);
    if (calls->set.processes == &single_process && !caching_has_rule(&calls->caching))
        return moekit_forward(calls_layer(calls), calls->workspace, calls->x, calls->token_ids,
                              calls->tokens, calls->y, error);
    MK_TRY(calls_route(calls, error));
    return run_experts(calls, calls->set.processes, calls_layer(calls), calls->y, error);
}

moekit_status calls_verify(struct calls *calls, double *worst, moekit_error *error) {
    moekit_options options = calls->caching.options;
    static const double allowed[] = {[MOEKIT_PRECISION_FAST] = 0.05,
                                     [MOEKIT_PRECISION_F32] = 1e-4,
                                     [MOEKIT_PRECISION_BF16] = 0.05,
                                     [MOEKIT_PRECISION_REFERENCE] = 0,
                                     [MOEKIT_PRECISION_FINE] = 0.05};
    double limit = allowed[options.precision];
    MK_TRY(calls_set_tokens(calls, VERIFIED_TOKENS, error));
    calls_fill_input(calls);
    MK_TRY(calls_forward(calls, error));
    if (options.device) {
        MK_TRY(moekit_device_download(options.device, NULL, calls->y, device_call(calls).y,
                                      input_bytes(calls), error));
        MK_TRY(calls_route(calls, error));
    }
    options = without_device(options);
    options.precision = MOEKIT_PRECISION_REFERENCE;
    options.cache = NULL;
    moekit_layer *reference = NULL;
    MK_TRY(layer_set_first_layer(&calls->set, &options, &reference, error));
    moekit_status status = caching_has_rule(&calls->caching)
                               ? run_experts(calls, &single_process, reference, calls->x, error)
                               : moekit_forward(reference, calls->workspace, calls->x,
                                                calls->token_ids, calls->tokens, calls->x, error);
    moekit_layer_free(reference);
    MK_TRY(status);
    int64_t hidden = calls->set.info.hidden;
    *worst = 0;
    for (int64_t at = 0; at < calls->tokens * hidden; at += hidden)
        *worst = fmax(*worst, relative_error(calls->y + at, calls->x + at, hidden));
    if (*worst <= limit) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "a token is off from the reference by %.2g, more than %.2g", *worst, limit);
}
