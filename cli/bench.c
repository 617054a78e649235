#include "bench/ceilings.h"
#include "bench/streaming.h"
#include "bench/timing.h"
#include "bench/traffic.h"
#include "device.h"
#include "json.h"
#include "layer/layer.h"
#include "progress.h"

enum { SAMPLED_CALLS = 4 };

static moekit_status check(const struct arguments *arguments, moekit_error *error) {
    const char *const *flags = arguments->flags;
    if (flags[FLAG_PRESET] && (arguments->model || flags[FLAG_LAYER]))
        return fail_usage(error, "--preset stands in place of MODEL and --layer");
    if (flags[FLAG_FORMAT] && !flags[FLAG_PRESET])
        return fail_usage(error, "--format needs --preset");
    if (flags[FLAG_REPLAY] &&
        (flags[FLAG_TOKENS] || flags[FLAG_RESIDENT_BONUS] || flags[FLAG_SKIP_BELOW]))
        return fail_usage(error, "--replay takes its tokens and their routing from the trace");
    MK_TRY(check_caching_flags(arguments, error));
    const struct preset *preset = NULL;
    if (flags[FLAG_PRESET])
        MK_TRY(find_preset_and_recipe(arguments, &preset, &(struct recipe){0}, error));
    return read_plan(arguments, &(struct plan){0}, error);
}

/* The bytes of weights that a call reads, on average over a few. */
static moekit_status sample_bytes(struct calls *calls, double *bytes, moekit_error *error) {
    *bytes = 0;
    for (int i = 0; i < SAMPLED_CALLS; i++) {
        calls_advance(calls);
        const moekit_layer_info *info = &calls_layer(calls)->info;
        MK_TRY(calls_route(calls, error));
        MK_TRY(moekit_sort(calls->ids, calls->tokens, info->top_k, info->experts, calls->offsets,
                           calls->requests, NULL, error));
        int64_t unused = 0;
        for (int64_t e = 0; e < info->experts; e++)
            unused += calls->offsets[e] == calls->offsets[e + 1];
        int64_t expert_bytes = (info->packed_bytes - info->packed_bytes_per_token) /
                               mk_max(1, info->experts - info->top_k);
        *bytes += (double)(info->packed_bytes - unused * expert_bytes) / SAMPLED_CALLS;
    }
    return MOEKIT_OK;
}

static double weights_per_token(const moekit_layer_info *info) {
    double projections = info->gated ? 3 : 2;
    int64_t width = info->latent_size ? info->latent_size : info->hidden;
    int64_t routed = info->top_k * info->intermediate_size * width;
    int64_t shared = info->shared_intermediate_size * info->hidden;
    int64_t router_and_latent = (info->experts + 2 * info->latent_size) * info->hidden;
    return projections * (double)(routed + shared) + (double)router_and_latent;
}

struct result {
    double seconds, bytes_per_second, operations_per_second;
    double memory_share, arithmetic_share;
    struct traffic traffic;
    double device_hit_rate, uploaded_bytes; /* with a device cache; the second is of a mean call */
};

static bool is_distributed(const struct calls *calls) { return calls->set.processes->ranks > 1; }

/* The ceilings are one process's, on the CPU. They say nothing of several ranks or of a device. */
static bool has_ceilings(const struct calls *calls) {
    return !is_distributed(calls) && !calls->caching.options.device;
}

static int64_t device_tokens(const struct calls *calls) {
    moekit_device_info info = device_info(calls->caching.options.device);
    return info.gemv_tokens + info.gemm_tokens;
}

/* The form of the activations tells which instruction multiplies them. */
static double ceiling_of(const moekit_layer *layer, const struct ceilings *ceilings) {
    unsigned forms = layer->input_needs.forms;
    if (forms == 1U << MK_FORM_BF16) return ceilings->bf16_operations;
    if (forms == 1U << MK_FORM_SPLIT_BF16) return ceilings->bf16_operations / 2;
    return forms ? ceilings->integer_operations : ceilings->float_operations;
}

static moekit_status measure(struct calls *calls, const struct ceilings *ceilings, int64_t tokens,
                             struct result *result, moekit_error *error) {
    MK_TRY(calls_set_tokens(calls, tokens, error));
    struct summed_counters before = calls_totals(calls);
    struct timed_call call = {calls, calls_advance, calls_forward};
    MK_TRY(time_calls(&call, calls->plan.seconds / 10, &result->seconds, error)); /* warms up */
    moekit_device_cache_counters warm = device_cache_counters(calls->caching.options.device_cache);
    int64_t warm_tokens = device_tokens(calls);
    MK_TRY(time_calls(&call, calls->plan.seconds, &result->seconds, error));
    moekit_device_cache_counters now = device_cache_counters(calls->caching.options.device_cache);
    result->device_hit_rate = (double)(now.hits - warm.hits) /
                              (double)mk_max(1, now.hits + now.misses - warm.hits - warm.misses);
    result->uploaded_bytes = (double)(now.bytes_uploaded - warm.bytes_uploaded) * (double)tokens /
                             (double)mk_max(1, device_tokens(calls) - warm_tokens);
    struct summed_counters after = calls_totals(calls);
    result->traffic = traffic_between(&before, &after);
    double bytes = 0;
    MK_TRY(sample_bytes(calls, &bytes, error));
    result->bytes_per_second = bytes / result->seconds;
    result->operations_per_second =
        2.0 * (double)tokens * weights_per_token(&calls->set.info) / result->seconds;
    result->memory_share = result->bytes_per_second / ceilings->bytes;
    result->arithmetic_share =
        result->operations_per_second / ceiling_of(calls->set.layers[0], ceilings);
    return MOEKIT_OK;
}

static bool fits_in_cache(const struct calls *calls) {
    return layer_set_bytes_per_machine(&calls->set) < uncached_bytes() / 2;
}

static void print_heading(const struct calls *calls, const struct ceilings *ceilings) {
    if (!isnan(ceilings->bytes)) printf("  ceilings %.1f GB/s from memory", ceilings->bytes / 1e9);
    if (!isnan(ceilings->float_operations))
        printf(", %.0f GOP/s in int8, %.0f in f32", ceilings->integer_operations / 1e9,
               ceilings->float_operations / 1e9);
    if (!isnan(ceilings->bf16_operations))
        printf(", %.0f in bf16", ceilings->bf16_operations / 1e9);
    if (!isnan(ceilings->bytes)) putchar('\n');
    if (fits_in_cache(calls))
        printf("  note     so few weights may come from a cache, not from memory\n");
    printf("\n tokens   ms a layer     GB/s    GOP/s%s\n", is_distributed(calls) ? traffic_heading
                                                           : has_ceilings(calls)
                                                               ? "   share of the ceiling"
                                                               : "");
}

static void print_row(const struct calls *calls, const struct result *result) {
    bool arithmetic = result->arithmetic_share > result->memory_share;
    printf("%7" PRId64 " %12.3f %8.1f %8.1f", calls->tokens, result->seconds * 1e3,
           result->bytes_per_second / 1e9, result->operations_per_second / 1e9);
    if (is_distributed(calls)) print_traffic(result->traffic, calls->tokens);
    else if (has_ceilings(calls))
        printf("   %3.0f%% of %s",
               100 * (arithmetic ? result->arithmetic_share : result->memory_share),
               arithmetic ? "arithmetic" : "memory");
    else if (calls->caching.options.device_cache)
        printf("   %3.0f%% hits, %.1f GB/s uploaded", 100 * result->device_hit_rate,
               result->uploaded_bytes / result->seconds / 1e9);
    putchar('\n');
}

static void print_json_row(const struct calls *calls, const struct result *result,
                           double verified_error) {
    json_object *object =
        layer_set_json_row(&calls->set, calls->tokens, result->seconds * 1e3, verified_error);
    put_real(object, "gb_per_s", result->bytes_per_second / 1e9);
    put_real(object, "gop_per_s", result->operations_per_second / 1e9);
    put_real(object, "memory_share", result->memory_share);
    put_real(object, "arithmetic_share", result->arithmetic_share);
    put_bool(object, "may_be_cached", fits_in_cache(calls));
    if (calls->caching.options.device_cache) {
        put_real(object, "device_hit_rate", result->device_hit_rate);
        put_real(object, "uploaded_bytes_per_call", result->uploaded_bytes);
    }
    if (is_distributed(calls)) put_traffic(object, result->traffic, calls->tokens);
    print_json(object);
}

static moekit_status time_resident(struct calls *calls, const struct arguments *arguments,
                                   double verified_error, moekit_error *error) {
    const struct mk_settings *settings = &calls->set.layers[0]->settings;
    struct ceilings ceilings = {NAN, NAN, NAN, NAN};
    if (has_ceilings(calls)) MK_TRY(measure_ceilings(settings, &ceilings, error));
    progress_clear();
    if (!arguments->flags[FLAG_JSON]) {
        print_layer_set(&calls->set, arguments, verified_error);
        print_heading(calls, &ceilings);
    }
    for (int i = 0; i < calls->plan.count; i++) {
        fflush(stdout);
        progress_show("token counts timed", i, calls->plan.count);
        struct result result;
        MK_TRY(measure(calls, &ceilings, calls->plan.counts[i], &result, error));
        progress_clear();
        if (arguments->flags[FLAG_JSON]) print_json_row(calls, &result, verified_error);
        else print_row(calls, &result);
    }
    return MOEKIT_OK;
}

static moekit_status run_bench(struct calls *calls, const struct arguments *arguments,
                               moekit_error *error) {
    MK_TRY(calls_open(calls, arguments, error));
    double verified_error = NAN;
    if (arguments->flags[FLAG_VERIFY]) MK_TRY(calls_verify(calls, &verified_error, error));
    bool cached = moekit_layer_cache(calls->set.layers[0]);
    MK_TRY((cached ? time_streaming : time_resident)(calls, arguments, verified_error, error));
    return caching_save(&calls->caching, error);
}

static moekit_status run(const struct arguments *arguments, moekit_error *error) {
    struct calls calls;
    moekit_status status = run_bench(&calls, arguments, error);
    calls_close(&calls);
    return status;
}

static void print_choices(void) {
    printf("\nPresets:\n");
    const struct preset *preset = NULL;
    for (int i = 0; (preset = preset_at(i)) != NULL; i++)
        printf("  %-19s%" PRId64 " x %" PRId64 ", %" PRId64 " of %" PRId64 " experts%s, %s\n",
               preset->name, expert_hidden(preset), preset->intermediate_size, preset->top_k,
               preset->experts, preset->shared_intermediate_size ? " and a shared one" : "",
               preset->format);
    printf("\nFormats:");
    struct recipe recipe;
    for (int i = 0, column = 80; recipe_at(i, &recipe); i++) {
        if (column > 64) column = printf("\n ");
        column += printf(" %s", recipe.name);
    }
    putchar('\n');
}

const struct command bench_command = {
    .name = "bench",
    .usage = "MODEL [options]\n       moekit bench --preset NAME [--format NAME] [options]",
    .summary = "time whole layers, beside this machine's ceilings",
    .details =
        "Times whole MoE layers and gives the median call. Each call takes fresh input and the\n"
        "next of enough layers to outgrow the caches. The ceilings of memory and arithmetic\n"
        "are measured in the same run.\n\n"
        "With --memory, or a model that does not fit, all its layers take turns in one cache, and\n"
        "each row gives the mean call, the hit rate and the reads.\n\n"
        "Under mpirun the experts are spread over the ranks. Each row then gives the bytes sent\n"
        "for a token, and the time that a call's bytes would take on a 10 or 100 Gbit/s link.",
    .print_more_help = print_choices,
    .optional = BIT(LAYER) | BIT(PRESET) | BIT(FORMAT) | BIT(TOKENS) | BIT(SECONDS) | BIT(SKEW) |
                BIT(VERIFY) | BIT(JSON) | BIT(REPLAY) | CACHE_FLAGS | RULE_FLAGS | COMPUTE_FLAGS,
    .check = check,
    .run = run,
};
