#include "bench/traffic.h"

#include "base/numbers.h"
#include "json.h"

struct traffic traffic_between(const struct summed_counters *before,
                               const struct summed_counters *after) {
    return (struct traffic){(double)(after->bytes_sent - before->bytes_sent) /
                            (double)mk_max(1, after->tokens - before->tokens)};
}

/* Rank 0 brings all tokens, so all bytes cross its link: first out and then back. */
static double milliseconds_on_link(struct traffic traffic, int64_t tokens, double gigabits) {
    return traffic.bytes_per_token * (double)tokens * 8 / gigabits / 1e6;
}

const char traffic_heading[] = "   bytes a token   ms at 10G   at 100G";

void print_traffic(struct traffic traffic, int64_t tokens) {
    printf(" %15.0f %11.3f %9.3f", traffic.bytes_per_token,
           milliseconds_on_link(traffic, tokens, 10), milliseconds_on_link(traffic, tokens, 100));
}

void put_traffic(json_object *object, struct traffic traffic, int64_t tokens) {
    put_real(object, "bytes_sent_per_token", traffic.bytes_per_token);
    put_real(object, "link_ms_at_10_gbit", milliseconds_on_link(traffic, tokens, 10));
    put_real(object, "link_ms_at_100_gbit", milliseconds_on_link(traffic, tokens, 100));
}
