/* How a prompt's misses are divided between a device and the CPU.
 *
 * Uploading an expert costs the same however many tokens it has, while the CPU's time grows with
 * them. So the experts with the most tokens go to the device, and as many of them as make the bus,
 * the device and the CPU end together. */
#ifndef MK_CACHE_SPLIT_H
#define MK_CACHE_SPLIT_H

#include "cache/policy.h"

enum mk_worker { MK_BUS, MK_DEVICE, MK_CPU, MK_WORKERS };

/* A call of more tokens than this is a prompt. */
enum { MK_MOST_DECODED_TOKENS = 16 };

/* The work that one expert with this many tokens is for a worker. It is 1 for a single token. */
double mk_expert_work(enum mk_worker worker, int64_t tokens);

/* The seconds that each worker takes for a unit of work. */
struct mk_rates {
    double seconds[MK_WORKERS];
};

/* Takes how many bytes a second each worker reads when an expert has a single token. */
struct mk_rates mk_rates_for(int64_t expert_bytes, const double bytes_per_second[MK_WORKERS]);

/* Takes in one prompt's measurement. `work` may be 0. */
void mk_rates_update(struct mk_rates *rates, enum mk_worker worker, double work, double seconds);

/* Most tokens first, and equals by ascending expert. */
void mk_sort_by_tokens(struct mk_demand *demands, int64_t count);

struct mk_split {
    int64_t uploads; /* the first this many of the misses */
    double seconds;  /* until the last worker ends */
};

/* `misses` are sorted by tokens. `resident_work` is the device's, for the experts that it holds. */
struct mk_split mk_split_misses(const struct mk_rates *rates, double resident_work,
                                const struct mk_demand *misses, int64_t count);

#endif
