#include "bench/ceilings.h"

#include "base/numbers.h"
#include "os/clock.h"
#include "os/system.h"
#include "threads/parallel.h"

enum {
    UNIT_BYTES = 1 << 20,
    STREAMS = 4,
    SKEW_BYTES = 576,
    CHAINS = 12,
    ROUNDS = 1 << 16,
    TRIES = 9
};

int64_t uncached_bytes(void) { return mk_max(512 << 20, 4 * mk_last_cache_bytes()); }

static void touch(const void *context, struct mk_range units) {
    memset((uint8_t *)context + units.begin * UNIT_BYTES, 1,
           (units.end - units.begin) * UNIT_BYTES);
}

/* One byte of a cache line brings in all of it. The streams are offset so that they do not
 * compete for the same cache sets. */
static void read_lines(const void *context, struct mk_range units) {
    const volatile uint8_t *bytes = (const uint8_t *)context + units.begin * UNIT_BYTES;
    int64_t length = (units.end - units.begin) * UNIT_BYTES / STREAMS;
    for (int64_t at = 0; at < length; at += MK_CACHE_LINE)
        for (int64_t stream = 0; stream < STREAMS; stream++) {
            int64_t skewed = at + stream * SKEW_BYTES;
            (void)bytes[stream * length + (skewed < length ? skewed : skewed - length)];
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

#ifdef __x86_64__
#include <immintrin.h>

/* Repeats one step on independent chains. The empty asm keeps it from being folded away. */
#define DEFINE_PROBE(name, type, step)                                                             \
    __attribute__((target("avx2,fma"))) static void name(const void *unused,                       \
                                                         struct mk_range units) {                  \
        (void)unused;                                                                              \
        type sums[CHAINS] = {0};                                                                   \
        type x = {0};                                                                              \
        for (int64_t round = units.begin * ROUNDS; round < units.end * ROUNDS; round++) {          \
            _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) {                            \
                __asm__ volatile("" : "+x"(x), "+x"(sums[i]));                                     \
                sums[i] = (step);                                                                  \
            }                                                                                      \
        }                                                                                          \
    }
DEFINE_PROBE(probe_integers, __m256i, _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(x, x)))
DEFINE_PROBE(probe_floats, __m256, _mm256_fmadd_ps(x, x, sums[i]))

static void measure_arithmetic(const char *isa, int threads, struct ceilings *ceilings) {
    if (strcmp(isa, "avx2") != 0) return;
    int64_t units = (int64_t)128 * threads;
    double operations = 2.0 * ROUNDS * CHAINS; /* a multiplication and an addition for each lane */
    ceilings->integer_operations =
        32 * operations * units_per_second(threads, units, probe_integers, NULL);
    ceilings->float_operations =
        8 * operations * units_per_second(threads, units, probe_floats, NULL);
}
#endif

moekit_status measure_ceilings(const char *isa, int threads, struct ceilings *ceilings,
                               moekit_error *error) {
    struct mk_pages pages;
    MK_TRY(make_probe_memory(threads, &pages, error));
    int64_t units = pages.bytes / UNIT_BYTES;
    *ceilings = (struct ceilings){
        UNIT_BYTES * units_per_second(threads, units, read_lines, pages.data), NAN, NAN};
    mk_pages_free(&pages);
#ifdef __x86_64__
    measure_arithmetic(isa, threads, ceilings);
#else
    (void)isa;
#endif
    return MOEKIT_OK;
}
