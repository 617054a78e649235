/* The roofline's ceilings: this machine's memory bandwidth and peak arithmetic. */
#ifndef MK_CLI_BENCH_CEILINGS_H
#define MK_CLI_BENCH_CEILINGS_H

#include "options/settings.h"
#include "os/pages.h"

/* Per second. The operations are NaN where the instruction set has no probe. */
struct ceilings {
    double bytes, integer_operations, float_operations, bf16_operations;
};

/* Well beyond the last cache, so that what is read in turn comes from memory. */
int64_t uncached_bytes(void);

/* That many bytes, and one pass over them that does nothing but read. */
moekit_status make_probe_memory(int threads, struct mk_pages *pages, moekit_error *error);
void read_probe_memory(int threads, const struct mk_pages *pages);

/* The bytes a second of the fastest of several such passes. */
double memory_ceiling(int threads, const struct mk_pages *pages);

/* The operations a second of the kernel's own multiplying instructions, or NaN without a probe. */
double arithmetic_ceiling(const struct mk_cpu_kernel *kernel, int threads);

moekit_status measure_ceilings(const struct mk_settings *settings, struct ceilings *ceilings,
                               moekit_error *error);

#endif
