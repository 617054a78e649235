/* The flags about memory that `run` and `bench` share: the cache, and cache-aware routing. */
#ifndef MK_CLI_CACHING_H
#define MK_CLI_CACHING_H

#include "command.h"
#include <moekit/device.h>

#define CACHE_FLAGS (BIT(MEMORY) | BIT(PROFILE) | BIT(TRACE))
#define RULE_FLAGS                                                                                 \
    (BIT(RESIDENT) | BIT(RESIDENT_BONUS) | BIT(SKIP_BELOW) | BIT(PROTECT) | BIT(EXACT_TAIL))

struct caching {
    moekit_options options; /* the command's, with the cache if a flag asks for one */
    const struct process_group *processes;
    moekit_resident_rule rule;
    moekit_routing_stats routing_stats;
    bool records; /* a trace or a profile */
    bool defers_signals;
};

moekit_status check_caching_flags(const struct arguments *arguments, moekit_error *error);

moekit_status read_cache_options(const struct arguments *arguments, moekit_cache_options *options,
                                 moekit_error *error);

/* Close it whether these succeed or not. */
moekit_status caching_open(struct caching *caching, const struct arguments *arguments,
                           moekit_error *error);
moekit_status caching_read_resident(struct caching *caching, const struct arguments *arguments,
                                    int64_t experts, moekit_error *error);
void caching_close(struct caching *caching);

/* Writes the profile and the trace, if any. */
moekit_status caching_save(const struct caching *caching, moekit_error *error);

/* Call it after each call of a layer. If a recording has been interrupted, it saves the calls that
 * have finished and ends the program by that signal. */
moekit_status caching_call_finished(struct caching *caching, moekit_error *error);

static inline bool caching_has_rule(const struct caching *caching) {
    return caching->rule.bonus > 0 || caching->rule.skip_below > 0;
}

/* Routes a part of the input, after which `later` tokens follow. */
moekit_status caching_route(struct caching *caching, const moekit_layer *layer,
                            moekit_workspace *workspace, const float *x, const int32_t *token_ids,
                            int64_t tokens, int64_t later, int32_t *ids, float *weights,
                            moekit_error *error);

/* The same for a whole call on a device. */
moekit_status caching_forward(struct caching *caching, const moekit_layer *layer,
                              moekit_workspace *workspace, moekit_device_call call, int64_t later,
                              moekit_error *error);

#endif
