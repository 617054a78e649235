#include "summary.h"

#include <inttypes.h>
#include <stdio.h>

struct short_text bytes_text(int64_t bytes) {
    static const char *const units[] = {"bytes", "kB", "MB", "GB", "TB", "PB", "EB"};
    if (bytes == MOEKIT_UNLIMITED) return (struct short_text){"no limit"};
    double value = (double)bytes;
    int unit = 0;
    for (; value >= 999.5; unit++) value /= 1000;
    struct short_text result;
    snprintf(result.text, sizeof result.text, "%.3g %s", value, units[unit]);
    return result;
}

const char *score_name(moekit_score score) {
    static const char *const names[] = {"softmax", "sigmoid", "sqrt-softplus", "winners-softmax"};
    return names[score];
}

const char *activation_name(moekit_activation activation) {
    static const char *const names[] = {"swiglu", "gpt-oss-glu", "relu-squared"};
    return names[activation];
}

static void print_matrices(const moekit_layer_info *info, int64_t intermediate_size,
                           const moekit_format formats[3], float limit) {
    printf("%" PRId64 " x %" PRId64 ", %s", info->hidden, intermediate_size,
           activation_name(info->activation));
    if (limit > 0) printf(" limited to %g", limit);
    if (info->activation != MOEKIT_RELU_SQUARED)
        printf(", gate %s", moekit_format_name(formats[0]));
    printf(", up %s, down %s\n", moekit_format_name(formats[1]), moekit_format_name(formats[2]));
}

static void print_routing(const moekit_layer_info *info) {
    printf("  routing  %" PRId64 " of %" PRId64 " by %s", info->top_k, info->experts,
           info->vocabulary ? "token id, weighted by " : "");
    printf("%s", score_name(info->score));
    if (info->temperature != 1) printf(" at temperature %g", info->temperature);
    if (info->has_correction_bias) printf(" + correction bias");
    if (info->groups)
        printf(", within %" PRId64 " of %" PRId64 " groups (by their best%s)", info->groups_used,
               info->groups, info->group_score == MOEKIT_GROUP_BEST ? "" : " two");
    if (info->renormalize) printf(", renormalised");
    if (info->scale != 1) printf(", times %g", info->scale);
    printf("; router %s\n", moekit_format_name(info->router_format));
}

void print_layer_summary(const moekit_layer_info *info) {
    print_routing(info);
    printf("  experts  ");
    print_matrices(info, info->intermediate_size, info->formats, info->limit);
    if (info->shared_intermediate_size) {
        printf("  shared   %s", info->has_shared_router ? "gated, " : "");
        print_matrices(info, info->shared_intermediate_size, info->shared_formats,
                       info->shared_limit);
    }
    printf("  weights  %s a layer (%s in memory), %s a token\n", bytes_text(info->bytes).text,
           bytes_text(info->packed_bytes).text, bytes_text(info->bytes_per_token).text);
}

void print_counters(FILE *stream, const moekit_cache_counters *counters) {
    fprintf(stream,
            "cache: %" PRId64 " hits, %" PRId64 " misses, %" PRId64 " prefetched, %" PRId64
            " evicted; %s read, %.3f s waited; %s resident, budget %s\n",
            counters->hits, counters->misses, counters->prefetches, counters->evictions,
            bytes_text(counters->bytes_read).text, counters->seconds_waited,
            bytes_text(counters->resident_bytes).text, bytes_text(counters->budget).text);
}

void print_routing_stats(FILE *stream, const moekit_routing_stats *routing_stats) {
    fprintf(stream,
            "routing: %" PRId64 " of %" PRId64 " tokens changed; of %" PRId64 " picks, %" PRId64
            " replaced and %" PRId64 " skipped, with %.2f%% of the weight\n",
            routing_stats->changed_tokens, routing_stats->tokens, routing_stats->picks,
            routing_stats->replaced, routing_stats->skipped,
            routing_stats->tokens ? 100 * routing_stats->lost_weight / (double)routing_stats->tokens
                                  : 0);
}
