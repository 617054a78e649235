/* What ranks send each other, and what that would cost on a network. */
#ifndef MK_CLI_BENCH_TRAFFIC_H
#define MK_CLI_BENCH_TRAFFIC_H

#include "process_group.h"

struct traffic {
    double bytes_per_token;
};

struct traffic traffic_between(const struct summed_counters *before,
                               const struct summed_counters *after);

/* More columns for a row of calls of this many tokens, and the same as JSON. */
extern const char traffic_heading[];
void print_traffic(struct traffic traffic, int64_t tokens);
struct json_object;
void put_traffic(struct json_object *object, struct traffic traffic, int64_t tokens);

#endif
