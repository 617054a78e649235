/* Checks each matmul kernel against the scalar reference, and times it on one thread beside the
 * ceilings of its own instruction set. Prints a Markdown table.
 *
 *     kernels FORMAT,... TOKENS,... [PRECISION [LEVEL...]]
 *
 * The default is `fast` on every level. In cache, one small matrix is multiplied again and again.
 * Out of cache, each call takes the next of many copies. */
#include "base/numbers.h"
#include "bench/ceilings.h"
#include "bench/synthetic.h"
#include "choices.h"
#include "difference.h"
#include "duel.h"
#include "matmul/activations.h"
#include "matmul/reference.h"
#include "os/clock.h"
#include "threads/parallel.h"
#include <stdio.h>
#include <stdlib.h>

/* In f32 a matrix takes 512 KiB, so it fits most second caches. */
enum { ROWS = 64, COLUMNS = 2048, COPIES_PER_TRY = 16, TRIES = 25 };

static const double allowed_error = 0.02; /* int8 activations cost under 0.01 */

static float x[MK_MAX_TOKENS][COLUMNS], want[MK_MAX_TOKENS][ROWS], got[MK_MAX_TOKENS][ROWS];

struct harness {
    struct mk_pages memory, scratch;
    double bandwidth;

    struct mk_weights weights; /* placed at the start of `memory`, which is full of its copies */
    int64_t copy_bytes, copies, next_copy;

    struct mk_settings settings;
    struct mk_input_needs needs;
    struct mk_activations rows;
    void *reorder_buffer;
    struct mk_operand operand;
};

static void carve(void *object, struct mk_arena *arena) {
    struct harness *h = object;
    h->rows = mk_activations_take(arena, h->needs, MK_MAX_TOKENS, COLUMNS);
    h->reorder_buffer = mk_arena_take(arena, mk_reorder_bytes(h->needs, MK_MAX_TOKENS));
}

static void multiply_for_checking(const void *context, struct mk_range panels) {
    const struct mk_operand *operand = context;
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[MK_MAX_TOKENS];
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
        mk_multiply_panel(operand, panel, sums);
        for (int64_t t = 0; t < operand->tokens; t++)
            memcpy(&got[t][panel * MK_PANEL], sums[t], sizeof *sums);
    }
}

struct trial {
    const struct harness *harness;
    bool cached;
};

static void multiply_copies(const void *context, struct mk_range copies) {
    const struct trial *trial = context;
    const struct harness *h = trial->harness;
    _Alignas(MK_CACHE_LINE) mk_panel_sums sums[MK_MAX_TOKENS];
    struct mk_operand operand = h->operand;
    for (int64_t i = copies.begin; i < copies.end; i++) {
        int64_t offset = trial->cached ? 0 : (h->next_copy + i) % h->copies * h->copy_bytes;
        struct mk_packed copy = h->weights.packed;
        copy.codes += offset;
        copy.scales += offset;
        operand.w = &copy;
        for (int64_t panel = 0; panel < copy.panels; panel++)
            mk_multiply_panel(&operand, panel, sums);
    }
}

/* The seconds for one matrix, in the fastest try, as the ceilings are measured. */
static double time_kernel(struct harness *h, bool cached) {
    double best = INFINITY;
    for (int i = 0; i < TRIES; i++, h->next_copy += COPIES_PER_TRY) {
        double start = mk_seconds_now();
        mk_parallel(1, COPIES_PER_TRY, multiply_copies, &(struct trial){h, cached});
        best = fmin(best, mk_seconds_now() - start);
    }
    return best / COPIES_PER_TRY;
}

static moekit_status check(const struct harness *h, const char *format, moekit_error *error) {
    mk_parallel(1, h->weights.packed.panels, multiply_for_checking, &h->operand);
    for (int64_t t = 0; t < h->operand.tokens; t++) {
        double found = relative_error(got[t], want[t], ROWS);
        if (found > allowed_error)
            return mk_fail(error, MOEKIT_ERR_FORMAT, "%s on %s: token %" PRId64 " is off by %.2g",
                           format, h->settings.isa, t, found);
    }
    return MOEKIT_OK;
}

static void print_cell(struct harness *h, double ceiling) {
    double operations = 2.0 * ROWS * COLUMNS * (double)h->operand.tokens;
    double cached = time_kernel(h, true);
    double uncached = time_kernel(h, false);
    printf(" %.0f", operations / cached / 1e9);
    if (!isnan(ceiling)) printf(" (%.0f%%)", 100 * operations / cached / ceiling);
    double bound = fmax((double)h->copy_bytes / h->bandwidth, operations / ceiling);
    printf(", %.0f (%.0f%%) |", operations / uncached / 1e9, 100 * bound / uncached);
}

static moekit_status run_level(struct harness *h, const char *format, const char *counts,
                               const moekit_options *options, moekit_error *error) {
    const struct mk_packed *w = &h->weights.packed;
    MK_TRY(mk_settings_init(&h->settings, options, error));
    h->needs = (struct mk_input_needs){0};
    mk_input_needs_add(&h->needs, w, &h->settings);
    MK_TRY(mk_pages_carve(&h->scratch, carve, h, error));
    for (int t = 0; t < MK_MAX_TOKENS; t++) mk_activations_set(&h->settings, &h->rows, t, x[t]);
    double ceiling = arithmetic_ceiling(mk_kernel_for(&h->settings, w), 1);
    printf("| %s | `%s` |", format, h->settings.isa);
    printf(isnan(ceiling) ? " |" : " %.0f |", ceiling / 1e9);
    for (const char *count = counts; count; count = next_item(count)) {
        int64_t tokens = strtoll(count, NULL, 10);
        MK_TRY(mk_check_range("tokens", tokens, 1, MK_MAX_TOKENS, error));
        mk_operand_bind(&h->operand, &h->settings, w, &h->rows, NULL, 0, tokens, h->reorder_buffer);
        MK_TRY(check(h, format, error));
        print_cell(h, ceiling);
    }
    putchar('\n');
    fflush(stdout);
    return MOEKIT_OK;
}

static moekit_status make_weights(struct harness *h, const struct recipe *recipe,
                                  moekit_error *error) {
    uint64_t seed = 1;
    free_random_matrix(&h->weights.source.matrix);
    h->weights.loaded = false;
    h->weights.source.indexed = true; /* so that expanding the codebook types is timed too */
    MK_TRY(random_matrix(recipe, ROWS, COLUMNS, &seed, &h->weights.source.matrix, error));
    h->copy_bytes = mk_weights_place(&h->weights, 1, h->memory.data);
    MK_TRY(mk_weights_load(&h->weights, error));
    h->copies = h->memory.bytes / h->copy_bytes;
    for (int64_t i = 1; i < h->copies; i++)
        memcpy(h->memory.data + i * h->copy_bytes, h->memory.data, h->copy_bytes);
    h->next_copy = 0;
    return mk_matmul_reference(&h->weights, 1, x[0], MK_MAX_TOKENS, want[0], error);
}

static void print_heading(const struct harness *h, const char *counts) {
    printf("GOP/s in cache (share of the ceiling), and from memory (share of the nearer ceiling).\n"
           "One thread reads %.1f GB/s.\n\n| format | level | ceiling |",
           h->bandwidth / 1e9);
    for (const char *count = counts; count; count = next_item(count))
        printf(" %lld |", strtoll(count, NULL, 10));
    printf("\n|---|---|---|");
    for (const char *count = counts; count; count = next_item(count)) printf("---|");
    putchar('\n');
}

static moekit_status run(struct harness *h, int count, char **arguments, moekit_error *error) {
    if (count < 3)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "usage: kernels FORMAT,... TOKENS,... [PRECISION [LEVEL...]]");
    moekit_options options = moekit_default_options();
    if (count > 3) MK_TRY(find_precision(arguments[3], &options.precision, error));
    MK_TRY(make_probe_memory(1, &h->memory, error));
    h->bandwidth = memory_ceiling(1, &h->memory);
    fill_random(&(uint64_t){0}, 1, x[0], (int64_t)MK_MAX_TOKENS * COLUMNS);
    print_heading(h, arguments[2]);
    for (const char *item = arguments[1]; item; item = next_item(item)) {
        char format[64];
        struct recipe recipe;
        snprintf(format, sizeof format, "%.*s", (int)strcspn(item, ","), item);
        MK_TRY(find_recipe(format, &recipe, error));
        MK_TRY(make_weights(h, &recipe, error));
        for (int i = 0; (options.isa = count > 4 ? arguments[4 + i] : moekit_isa_name(i)); i++)
            MK_TRY(run_level(h, format, arguments[2], &options, error));
    }
    return MOEKIT_OK;
}

int main(int count, char **arguments) {
    moekit_error error;
    struct harness h = {.weights.loading = PTHREAD_MUTEX_INITIALIZER};
    moekit_status status = run(&h, count, arguments, &error);
    free_random_matrix(&h.weights.source.matrix);
    mk_pages_free(&h.memory);
    mk_pages_free(&h.scratch);
    return finish(status, &error);
}
