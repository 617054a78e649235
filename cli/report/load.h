/* What a trace asks of each expert, whatever the budget. A pick is one token's choice of an expert.
 * A request is one expert in one call, however many tokens picked it. */
#ifndef MK_CLI_REPORT_LOAD_H
#define MK_CLI_REPORT_LOAD_H

#include "cache/trace.h"

struct expert_load {
    int64_t picks, requests;
    int64_t bytes, file_bytes;
    int64_t last_call; /* counted from 1 */
};

struct layer_load {
    struct mk_layer_shape shape;
    struct expert_load *experts; /* the shared one last */
    int64_t tokens;

    /* Of the routed experts. */
    int64_t picks, used, busiest;
    int64_t *sorted_picks;    /* descending */
    double top_quarter_share; /* of the picks, taken by the busiest quarter */
};

struct load {
    struct layer_load *layers;
    struct expert_load *experts; /* layer after layer, each with a place for a shared one */
    int64_t layer_count, expert_places;
    int64_t most_experts; /* the most routed experts in a layer */

    int64_t calls, picks, requests;
    int64_t tokens; /* the most that one layer saw */
    double tokens_per_call;
    int64_t declared, declared_bytes, largest_bytes;
    int64_t used, used_bytes; /* experts with a request, of which the first must miss */
    double requested_file_bytes;
};

/* Free the load whether this succeeds or not. */
moekit_status load_count(struct load *load, const struct mk_recording *recording,
                         moekit_error *error);
void load_free(struct load *load);

static inline int64_t load_repeats(const struct load *load) { return load->requests - load->used; }

#endif
