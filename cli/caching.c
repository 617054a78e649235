#include "caching.h"

#include "base/numbers.h"
#include "checkpoint/npy.h"
#include "progress.h"
#include "signals.h"
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static moekit_status parse_rule(const struct arguments *arguments, moekit_resident_rule *rule,
                                moekit_error *error) {
    const char *const *flags = arguments->flags;
    double bonus = 0;
    double skip_below = 0;
    MK_TRY(parse_real(arguments, FLAG_RESIDENT_BONUS, 0, 1e30, &bonus, error));
    MK_TRY(parse_real(arguments, FLAG_SKIP_BELOW, 0, 1, &skip_below, error));
    *rule = moekit_default_resident_rule();
    rule->bonus = (float)bonus;
    rule->skip_below = (float)skip_below;
    if (flags[FLAG_PROTECT])
        MK_TRY(
            parse_integer(FLAG_PROTECT, flags[FLAG_PROTECT], 0, INT32_MAX, &rule->protect, error));
    if (!flags[FLAG_EXACT_TAIL]) return MOEKIT_OK;
    return parse_integer(FLAG_EXACT_TAIL, flags[FLAG_EXACT_TAIL], 0, INT32_MAX, &rule->exact_tail,
                         error);
}

moekit_status check_caching_flags(const struct arguments *arguments, moekit_error *error) {
    const char *const *flags = arguments->flags;
    if (arguments->processes->ranks > 1 && (flags[FLAG_TRACE] || flags[FLAG_PROFILE]))
        return fail_usage(
            error, "--%s is about one cache, and each rank has its own: use it with one process",
            flags[FLAG_TRACE] ? "trace" : "profile");
    MK_TRY(parse_size(arguments, FLAG_MEMORY, true, &(int64_t){0}, error));
    return parse_rule(arguments, &(moekit_resident_rule){0}, error);
}

moekit_status read_cache_options(const struct arguments *arguments, moekit_cache_options *options,
                                 moekit_error *error) {
    *options = moekit_default_cache_options();
    options->profile = arguments->flags[FLAG_PROFILE];
    options->trace = arguments->flags[FLAG_TRACE];
    return parse_size(arguments, FLAG_MEMORY, true, &options->memory, error);
}

moekit_status caching_open(struct caching *caching, const struct arguments *arguments,
                           moekit_error *error) {
    *caching = (struct caching){arguments->options, arguments->processes,
                                .routing_stats = moekit_default_routing_stats()};
    MK_TRY(parse_rule(arguments, &caching->rule, error));
    const char *const *flags = arguments->flags;
    caching->records = flags[FLAG_PROFILE] || flags[FLAG_TRACE];
    if (!caching->records && !flags[FLAG_MEMORY] && !flags[FLAG_COUNTERS] && !flags[FLAG_REPLAY])
        return MOEKIT_OK;
    moekit_cache_options options;
    MK_TRY(read_cache_options(arguments, &options, error));
    return caching->processes->cache_create(&options, &caching->options.cache, error);
}

static moekit_status mark_resident(const struct mk_npy *ids, int64_t experts, bool *resident,
                                   moekit_error *error) {
    for (int64_t i = 0; i < ids->count; i++) {
        int32_t id = ((const int32_t *)ids->data)[i];
        MK_TRY(mk_check_range("a resident expert's id", id, -1, experts - 1, error));
        if (id >= 0) resident[id] = true;
    }
    return MOEKIT_OK;
}

moekit_status caching_read_resident(struct caching *caching, const struct arguments *arguments,
                                    int64_t experts, moekit_error *error) {
    const char *path = arguments->flags[FLAG_RESIDENT];
    if (!path) return MOEKIT_OK;
    bool *resident = calloc(experts, sizeof *resident);
    caching->rule.resident = resident;
    if (!resident) return mk_fail_memory(error, "the resident experts");
    struct mk_npy ids = {0};
    moekit_status status = mk_npy_read(path, MK_NPY_INT32, &ids, error);
    if (status == MOEKIT_OK) {
        status = mark_resident(&ids, experts, resident, error);
        if (status != MOEKIT_OK) mk_add_context(error, "%s", path);
    }
    free(ids.data);
    return status;
}

void caching_close(struct caching *caching) {
    moekit_cache_free(caching->options.cache);
    free((void *)caching->rule.resident);
}

moekit_status caching_save(const struct caching *caching, moekit_error *error) {
    return caching->options.cache ? moekit_cache_save(caching->options.cache, error) : MOEKIT_OK;
}

moekit_status caching_call_finished(struct caching *caching, moekit_error *error) {
    /* Until the first call has finished there is nothing to save, and Ctrl-C acts at once. */
    if (caching->records && !caching->defers_signals) defer_stop_signals();
    caching->defers_signals = caching->records;
    if (!deferred_signal()) return MOEKIT_OK;
    progress_clear();
    MK_TRY(caching_save(caching, error));
    fflush(stdout);
    raise(deferred_signal());
    return mk_fail(error, MOEKIT_ERR_IO, "interrupted");
}

moekit_status caching_route(struct caching *caching, const moekit_layer *layer,
                            moekit_workspace *workspace, const float *x, const int32_t *token_ids,
                            int64_t tokens, int64_t later, int32_t *ids, float *weights,
                            moekit_error *error) {
    if (!caching_has_rule(caching))
        return moekit_route(layer, workspace, x, token_ids, tokens, ids, weights, error);
    moekit_resident_rule rule = caching->rule;
    rule.exact_tail = mk_max(0, rule.exact_tail - later);
    static bool resident[MOEKIT_MAX_EXPERTS];
    if (!rule.resident) {
        MK_TRY(caching->processes->layer_resident(layer, resident, error));
        rule.resident = resident;
    }
    return moekit_route_resident(layer, workspace, &rule, x, token_ids, tokens, ids, weights,
                                 &caching->routing_stats, error);
}

moekit_status caching_forward(struct caching *caching, const moekit_layer *layer,
                              moekit_workspace *workspace, moekit_device_call call, int64_t later,
                              moekit_error *error) {
    moekit_resident_rule rule = caching->rule;
    rule.exact_tail = mk_max(0, rule.exact_tail - later);
    if (caching_has_rule(caching)) {
        call.rule = &rule;
        call.routing_stats = &caching->routing_stats;
    }
    return moekit_device_forward(layer, workspace, &call, error);
}
