/* The roofline's ceilings: this machine's memory bandwidth and peak arithmetic. */
#ifndef MK_CLI_BENCH_CEILINGS_H
#define MK_CLI_BENCH_CEILINGS_H

#include "os/pages.h"

/* Per second. The last two are NaN for an instruction set that has no probe. */
struct ceilings {
    double bytes, integer_operations, float_operations;
};

/* Well beyond the last cache, so that what is read in turn comes from memory. */
int64_t uncached_bytes(void);

/* That many bytes, and one pass over them that does nothing but read. */
moekit_status make_probe_memory(int threads, struct mk_pages *pages, moekit_error *error);
void read_probe_memory(int threads, const struct mk_pages *pages);

moekit_status measure_ceilings(const char *isa, int threads, struct ceilings *ceilings,
                               moekit_error *error);

#endif
