#ifndef MK_BENCH_DISK_RATE_H
#define MK_BENCH_DISK_RATE_H

#include "base/error.h"

/* Bytes a second of direct reads at random places in a file, sustained with the best of several
 * request sizes and numbers of requests at once. */
moekit_status measure_disk_rate(const char *path, double *rate, moekit_error *error);

#endif
