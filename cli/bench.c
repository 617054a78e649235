#include "base/memory.h"
#include "bench/ceilings.h"
#include "bench/subject.h"
#include "bench/timing.h"
#include "difference.h"
#include "json.h"
#include "layer/layer.h"
#include "progress.h"
#include "summary.h"

enum { MOST_COUNTS = 64, MOST_TOKENS = 1 << 16, VERIFIED_TOKENS = 4, SAMPLED_CALLS = 4 };

struct plan {
    int64_t counts[MOST_COUNTS];
    int count;
    double seconds, skew;
};

static moekit_status read_plan(const struct arguments *arguments, struct plan *plan,
                               moekit_error *error) {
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

static moekit_status check(const struct arguments *arguments, moekit_error *error) {
    const char *const *flags = arguments->flags;
    if (flags[FLAG_PRESET] && (arguments->model || flags[FLAG_LAYER]))
        return fail_usage(error, "--preset stands in place of MODEL and --layer");
    if (flags[FLAG_FORMAT] && !flags[FLAG_PRESET])
        return fail_usage(error, "--format needs --preset");
    const struct preset *preset = NULL;
    if (flags[FLAG_PRESET])
        MK_TRY(find_preset_and_recipe(arguments, &preset, &(struct recipe){0}, error));
    return read_plan(arguments, &(struct plan){0}, error);
}

struct bench {
    struct plan plan;
    struct subject subject;
    struct ceilings ceilings;
    moekit_workspace *workspace;
    struct mk_pages pages;
    uint64_t random;
    int64_t tokens, turn;
    float *x, *y, *weights;
    int32_t *token_ids, *ids;
    int64_t *offsets, *requests;
};

static void carve(void *object, struct mk_arena *arena) {
    struct bench *bench = object;
    const moekit_layer_info *info = &bench->subject.info;
    bench->x = MK_TAKE(arena, float, bench->tokens * info->hidden);
    bench->y = MK_TAKE(arena, float, bench->tokens * info->hidden);
    bench->token_ids = MK_TAKE(arena, int32_t, bench->tokens);
    bench->ids = MK_TAKE(arena, int32_t, bench->tokens * info->slots);
    bench->weights = MK_TAKE(arena, float, bench->tokens * info->slots);
    bench->offsets = MK_TAKE(arena, int64_t, info->experts + 1);
    bench->requests = MK_TAKE(arena, int64_t, bench->tokens * info->slots);
}

static moekit_status set_tokens(struct bench *bench, int64_t tokens, moekit_error *error) {
    bench->tokens = tokens;
    return mk_pages_carve(&bench->pages, carve, bench, error);
}

static const moekit_layer *current_layer(const struct bench *bench) {
    return bench->subject.layers[bench->turn % bench->subject.count];
}

static void fill_input(struct bench *bench) {
    int64_t vocabulary = mk_max(1, moekit_layer_routing(current_layer(bench))->vocabulary);
    fill_tokens(&bench->random, bench->plan.skew, bench->x, bench->tokens,
                bench->subject.info.hidden);
    for (int64_t t = 0; t < bench->tokens; t++)
        bench->token_ids[t] = (int32_t)(random_bits(&bench->random) % vocabulary);
}

static void next_call(void *context) {
    ((struct bench *)context)->turn++;
    fill_input(context);
}

static moekit_status forward(void *context, moekit_error *error) {
    struct bench *bench = context;
    return moekit_forward(current_layer(bench), bench->workspace, bench->x, bench->token_ids,
                          bench->tokens, bench->y, error);
}

static moekit_status route(struct bench *bench, moekit_error *error) {
    return moekit_route(current_layer(bench), bench->workspace, bench->x, bench->token_ids,
                        bench->tokens, bench->ids, bench->weights, error);
}

/* The worst token's error. The reference routes for itself. */
static moekit_status verify(struct bench *bench, moekit_options options, double *worst,
                            moekit_error *error) {
    static const double allowed[] = {[MOEKIT_PRECISION_FAST] = 0.05,
                                     [MOEKIT_PRECISION_F32] = 1e-4,
                                     [MOEKIT_PRECISION_BF16] = 0.05,
                                     [MOEKIT_PRECISION_REFERENCE] = 0};
    double limit = allowed[options.precision];
    MK_TRY(set_tokens(bench, VERIFIED_TOKENS, error));
    fill_input(bench);
    MK_TRY(forward(bench, error));
    options.precision = MOEKIT_PRECISION_REFERENCE;
    moekit_layer *reference = NULL;
    MK_TRY(subject_first_layer(&bench->subject, &options, &reference, error));
    moekit_status status = moekit_forward(reference, bench->workspace, bench->x, bench->token_ids,
                                          bench->tokens, bench->x, error);
    moekit_layer_free(reference);
    MK_TRY(status);
    int64_t hidden = bench->subject.info.hidden;
    *worst = 0;
    for (int64_t at = 0; at < bench->tokens * hidden; at += hidden)
        *worst = fmax(*worst, relative_error(bench->y + at, bench->x + at, hidden));
    if (*worst <= limit) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT,
                   "a token is off from the reference by %.2g, more than %.2g", *worst, limit);
}

/* The bytes of weights that a call reads, on average over a few. */
static moekit_status sample_bytes(struct bench *bench, double *bytes, moekit_error *error) {
    *bytes = 0;
    for (int i = 0; i < SAMPLED_CALLS; i++) {
        next_call(bench);
        const moekit_layer_info *info = &current_layer(bench)->info;
        MK_TRY(route(bench, error));
        MK_TRY(moekit_sort(bench->ids, bench->tokens, info->slots, info->experts, bench->offsets,
                           bench->requests, NULL, error));
        int64_t unused = 0;
        for (int64_t e = 0; e < info->experts; e++)
            unused += bench->offsets[e] == bench->offsets[e + 1];
        int64_t expert_bytes = (info->packed_bytes - info->packed_bytes_per_token) /
                               mk_max(1, info->experts - info->slots);
        *bytes += (double)(info->packed_bytes - unused * expert_bytes) / SAMPLED_CALLS;
    }
    return MOEKIT_OK;
}

struct result {
    double seconds, bytes_per_second, operations_per_second;
    double memory_share, arithmetic_share;
};

static moekit_status measure(struct bench *bench, int64_t tokens, struct result *result,
                             moekit_error *error) {
    MK_TRY(set_tokens(bench, tokens, error));
    struct timed_call call = {bench, next_call, forward};
    MK_TRY(time_calls(&call, bench->plan.seconds / 10, &result->seconds, error)); /* warms up */
    MK_TRY(time_calls(&call, bench->plan.seconds, &result->seconds, error));
    double bytes = 0;
    MK_TRY(sample_bytes(bench, &bytes, error));
    const moekit_layer_info *info = &bench->subject.info;
    int64_t projections = info->activation == MOEKIT_RELU_SQUARED ? 2 : 3;
    int64_t rows = projections * (info->slots * info->width + info->shared_width) + info->experts;
    result->bytes_per_second = bytes / result->seconds;
    result->operations_per_second =
        2.0 * (double)(tokens * info->hidden) * (double)rows / result->seconds;
    result->memory_share = result->bytes_per_second / bench->ceilings.bytes;
    struct mk_needs needs = bench->subject.layers[0]->input_needs;
    bool integers = needs.integers || needs.supers;
    result->arithmetic_share =
        result->operations_per_second /
        (integers ? bench->ceilings.integer_operations : bench->ceilings.float_operations);
    return MOEKIT_OK;
}

static bool fits_in_cache(const struct bench *bench) {
    return bench->subject.packed_bytes < uncached_bytes() / 2;
}

static void print_heading(const struct bench *bench, const struct arguments *arguments,
                          double verified_error) {
    const struct subject *subject = &bench->subject;
    const struct mk_engine *engine = &subject->layers[0]->engine;
    printf("%s%s: %" PRId64 " layer%s in turn, precision %s, %s, %d thread%s\n",
           subject->model ? moekit_model_family(subject->model) : arguments->flags[FLAG_PRESET],
           subject->model ? "" : " with random weights", subject->count,
           subject->count == 1 ? "" : "s", precision_name(engine->precision), engine->isa,
           engine->threads, engine->threads == 1 ? "" : "s");
    print_layer_summary(&subject->info);
    printf("  ceilings %.1f GB/s from memory", bench->ceilings.bytes / 1e9);
    if (!isnan(bench->ceilings.float_operations))
        printf(", %.0f GOP/s in int8, %.0f in f32", bench->ceilings.integer_operations / 1e9,
               bench->ceilings.float_operations / 1e9);
    if (!isnan(verified_error))
        printf("\n  verified the worst token differs from the scalar reference by %.2g%%",
               100 * verified_error);
    if (fits_in_cache(bench))
        printf("\n  note     so few weights may come from a cache, not from memory");
    printf("\n\n tokens   ms a layer     GB/s    GOP/s   share of the ceiling\n");
}

static void print_row(int64_t tokens, const struct result *result) {
    bool arithmetic = result->arithmetic_share > result->memory_share;
    printf("%7" PRId64 " %12.3f %8.1f %8.1f   %3.0f%% of %s\n", tokens, result->seconds * 1e3,
           result->bytes_per_second / 1e9, result->operations_per_second / 1e9,
           100 * (arithmetic ? result->arithmetic_share : result->memory_share),
           arithmetic ? "arithmetic" : "memory");
}

static void print_json_row(const struct bench *bench, const struct result *result,
                           double verified_error) {
    const struct mk_engine *engine = &bench->subject.layers[0]->engine;
    json_object *object = json_object_new_object();
    put_integer(object, "tokens", bench->tokens);
    put_real(object, "ms_per_layer", result->seconds * 1e3);
    put_real(object, "gb_per_s", result->bytes_per_second / 1e9);
    put_real(object, "gop_per_s", result->operations_per_second / 1e9);
    put_real(object, "memory_share", result->memory_share);
    put_real(object, "arithmetic_share", result->arithmetic_share);
    put_real(object, "error", verified_error);
    put_text(object, "precision", precision_name(engine->precision));
    put_text(object, "isa", engine->isa);
    put_integer(object, "threads", engine->threads);
    put_integer(object, "layers", bench->subject.count);
    put_bool(object, "may_be_cached", fits_in_cache(bench));
    print_json(object);
}

static moekit_status run_bench(struct bench *bench, const struct arguments *arguments,
                               moekit_error *error) {
    MK_TRY(read_plan(arguments, &bench->plan, error));
    MK_TRY(subject_open(&bench->subject, arguments, error));
    MK_TRY(moekit_workspace_create(&bench->workspace, error));
    double verified_error = NAN;
    if (arguments->flags[FLAG_VERIFY])
        MK_TRY(verify(bench, arguments->options, &verified_error, error));
    const struct mk_engine *engine = &bench->subject.layers[0]->engine;
    MK_TRY(measure_ceilings(engine->isa, engine->threads, &bench->ceilings, error));
    progress_clear();
    if (!arguments->flags[FLAG_JSON]) print_heading(bench, arguments, verified_error);
    for (int i = 0; i < bench->plan.count; i++) {
        fflush(stdout);
        progress_show("token counts timed", i, bench->plan.count);
        struct result result;
        MK_TRY(measure(bench, bench->plan.counts[i], &result, error));
        progress_clear();
        if (arguments->flags[FLAG_JSON]) print_json_row(bench, &result, verified_error);
        else print_row(bench->tokens, &result);
    }
    return MOEKIT_OK;
}

static moekit_status run(const struct arguments *arguments, moekit_error *error) {
    struct bench bench = {.random = 2};
    moekit_status status = run_bench(&bench, arguments, error);
    mk_pages_free(&bench.pages);
    moekit_workspace_free(bench.workspace);
    subject_close(&bench.subject);
    return status;
}

static void print_choices(void) {
    printf("\nPresets:\n");
    const struct preset *preset = NULL;
    for (int i = 0; (preset = preset_at(i)) != NULL; i++)
        printf("  %-19s%" PRId64 " x %" PRId64 ", %" PRId64 " of %" PRId64 " experts%s, %s\n",
               preset->name, preset->hidden, preset->width, preset->slots, preset->experts,
               preset->shared_width ? " and a shared one" : "", preset->format);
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
        "are measured in the same run.",
    .print_more_help = print_choices,
    .optional = BIT(LAYER) | BIT(PRESET) | BIT(FORMAT) | BIT(TOKENS) | BIT(SECONDS) | BIT(SKEW) |
                BIT(VERIFY) | BIT(JSON) | ENGINE_FLAGS,
    .check = check,
    .run = run,
};
