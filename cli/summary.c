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
    static const char *const names[] = {"softmax", "sigmoid", "sqrt-softplus", "winners-softmax",
                                        "sparsemixer"};
    return names[score];
}

const char *activation_name(moekit_activation activation) {
    static const char *const names[] = {"swiglu",    "gpt-oss-glu", "relu-squared",
                                        "gelu-tanh", "relu",        "situ"};
    return names[activation];
}

int list_norms(const moekit_layer_info *info, const char *names[MAX_NORMS]) {
    int count = 0;
    if (info->has_router_norm) names[count++] = "router";
    if (info->has_input_norm) names[count++] = "input";
    if (info->has_output_norm) names[count++] = "output";
    if (info->has_shared_output_norm) names[count++] = "shared-output";
    if (info->has_sum_norm) names[count++] = "sum";
    if (info->has_final_norm) names[count++] = "final";
    return count;
}

static void print_matrices(const moekit_layer_info *info, int64_t width, int64_t intermediate_size,
                           const moekit_format formats[3], float limit) {
    printf("%" PRId64 " x %" PRId64 ", %s", width, intermediate_size,
           activation_name(info->activation));
    if (info->activation == MOEKIT_GPT_OSS_GLU) printf(" (alpha %g)", info->alpha);
    if (info->gate_cap > 0) printf(", gate capped at %g", info->gate_cap);
    if (info->up_cap > 0) printf(", up capped at %g", info->up_cap);
    if (limit > 0)
        printf(" limited to %g%s", limit,
               info->limit_after_activation ? " after the activation" : "");
    if (info->gated) printf(", gate %s", moekit_format_name(formats[0]));
    printf(", up %s, down %s\n", moekit_format_name(formats[1]), moekit_format_name(formats[2]));
}

static void print_routing(const moekit_layer_info *info) {
    printf("  routing  %" PRId64 " of %" PRId64 " by %s", info->top_k, info->experts,
           info->vocabulary ? "token id, weighted by " : "");
    printf("%s", score_name(info->score));
    if (info->score == MOEKIT_SCORE_SPARSEMIXER) printf(" (jitter %g)", info->jitter);
    if (info->logit_cap > 0) printf(" of logits capped at %g", info->logit_cap);
    if (info->temperature != 1) printf(" at temperature %g", info->temperature);
    if (info->has_correction_bias)
        printf(" + correction bias%s", info->bias_on_logits ? " on the logits" : "");
    if (info->groups)
        printf(", within %" PRId64 " of %" PRId64 " groups (by their best%s)", info->groups_used,
               info->groups, info->group_score == MOEKIT_GROUP_BEST ? "" : " two");
    if (info->renormalize) printf(", renormalised");
    if (info->scale != 1) printf(", times %g", info->scale);
    if (info->weight_on_input) printf(", weighing the experts' input");
    if (info->fixed_experts)
        printf("; the last %" PRId64 " are always chosen", info->fixed_experts);
    if (info->identity_experts)
        printf("; the last %" PRId64 " return their input", info->identity_experts);
    printf("; router %s\n", moekit_format_name(info->router_format));
}

void print_layer_summary(const moekit_layer_info *info) {
    print_routing(info);
    if (info->latent_size)
        printf("  latent   %" PRId64 " to %" PRId64 " and back, around the routed experts\n",
               info->hidden, info->latent_size);
    const char *norms[MAX_NORMS];
    int count = list_norms(info, norms);
    for (int i = 0; i < count; i++)
        printf("%s%s%s", i ? ", " : "  norms    ", norms[i], i == count - 1 ? "\n" : "");
    printf("  experts  ");
    print_matrices(info, info->latent_size ? info->latent_size : info->hidden,
                   info->intermediate_size, info->formats, info->limit);
    if (info->shared_intermediate_size) {
        printf("  shared   %s", info->has_shared_router ? "gated, " : "");
        print_matrices(info, info->hidden, info->shared_intermediate_size, info->shared_formats,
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
