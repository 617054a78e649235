#include "bench/ceilings.h"

#include "base/numbers.h"
#include "os/clock.h"
#include "os/system.h"
#include "threads/parallel.h"

enum { UNIT_BYTES = 1 << 20, STREAMS = 4, SKEW_BYTES = 576, AHEAD_BYTES = 2048 };
enum { ROUNDS = 1 << 14, TRIES = 9 };

int64_t uncached_bytes(void) { return mk_max(512 << 20, 4 * mk_last_cache_bytes()); }

static void touch(const void *context, struct mk_range units) {
    memset((uint8_t *)context + units.begin * UNIT_BYTES, 1,
           (units.end - units.begin) * UNIT_BYTES);
}

/* One byte of a cache line brings in all of it. The streams are offset so that they do not
 * compete for the same cache sets, and prefetched as the kernels' are. */
static void read_lines(const void *context, struct mk_range units) {
    const uint8_t *bytes = (const uint8_t *)context + units.begin * UNIT_BYTES;
    int64_t length = (units.end - units.begin) * UNIT_BYTES / STREAMS;
    for (int64_t at = 0; at < length; at += MK_CACHE_LINE)
        for (int64_t stream = 0; stream < STREAMS; stream++) {
            int64_t skewed = at + stream * SKEW_BYTES;
            const uint8_t *line =
                bytes + stream * length + (skewed < length ? skewed : skewed - length);
            __builtin_prefetch(line + AHEAD_BYTES);
            (void)*(const volatile uint8_t *)line;
        }
}

moekit_status make_probe_memory(int threads, struct mk_pages *pages, moekit_error *error) {
    MK_TRY(mk_pages_create(pages, uncached_bytes(), "measuring memory", error));
    mk_parallel(threads, pages->bytes / UNIT_BYTES, touch, pages->data);
    return MOEKIT_OK;
}

void read_probe_memory(int threads, const struct mk_pages *pages) {
    mk_parallel(threads, pages->bytes / UNIT_BYTES, read_lines, pages->data);
}

static double units_per_second(int threads, int64_t units, mk_task *task, const void *context) {
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        double start = mk_seconds_now();
        mk_parallel(threads, units, task, context);
        best = fmax(best, (double)units / (mk_seconds_now() - start));
    }
    return best;
}

static void run_probe(const void *context, struct mk_range units) {
    const struct mk_cpu_kernel *kernel = context;
    if (kernel->begin) mk_set_up_task(kernel->begin, kernel->end);
    kernel->probe((units.end - units.begin) * ROUNDS);
}

double arithmetic_ceiling(const struct mk_cpu_kernel *kernel, int threads) {
    if (!kernel->probe) return NAN;
    if (kernel->begin) kernel->begin();
    int64_t products = kernel->probe(1);
    if (kernel->end) kernel->end();
    /* Each product is a multiplication and an addition. */
    return 2.0 * ROUNDS * (double)products *
           units_per_second(threads, (int64_t)64 * threads, run_probe, kernel);
}

double memory_ceiling(int threads, const struct mk_pages *pages) {
    return UNIT_BYTES *
           units_per_second(threads, pages->bytes / UNIT_BYTES, read_lines, pages->data);
}

moekit_status measure_ceilings(const struct mk_settings *settings, struct ceilings *ceilings,
                               moekit_error *error) {
    const struct mk_kernels *kernels = &settings->kernels;
    struct mk_pages pages;
    MK_TRY(make_probe_memory(settings->threads, &pages, error));
    ceilings->bytes = memory_ceiling(settings->threads, &pages);
    mk_pages_free(&pages);
    ceilings->integer_operations =
        arithmetic_ceiling(&kernels->integer[mk_variant_s8_32], settings->threads);
    ceilings->float_operations = arithmetic_ceiling(&kernels->floating, settings->threads);
    ceilings->bf16_operations = arithmetic_ceiling(&kernels->bf16, settings->threads);
    return MOEKIT_OK;
}
