/* How fast a disk serves direct reads at random places in a file. */
#ifndef MK_BENCH_DISK_RATE_H
#define MK_BENCH_DISK_RATE_H

#include "os/file.h"
#include "os/pages.h"

struct disk_test {
    struct mk_file file;
    struct mk_pages memory;
    int64_t request; /* bytes */
    int depth;       /* requests at once */
};

/* Finds the best of several request sizes and depths. Close the test whether this succeeds or not.
 */
moekit_status open_disk_test(struct disk_test *test, const char *path, int64_t memory_bytes,
                             moekit_error *error);

/* Returns bytes a second. Each thread reads into one buffer again and again, or, if `spread`, the
 * reads go all over the test's memory, as a cache's do. A real disk does not notice the difference.
 * A virtual disk that copies from its host's memory is faster while the buffer is in a CPU's
 * cache. */
double disk_rate(const struct disk_test *test, bool spread, double seconds);

void close_disk_test(struct disk_test *test);

#endif
