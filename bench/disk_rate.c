#include "disk_rate.h"

#include "base/numbers.h"
#include "bench/synthetic.h"
#include "os/clock.h"
#include "os/page_pool.h"
#include "os/system.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MOST_DEPTH = 16 };
static const double trial_seconds = 0.5, sustained_seconds = 5;

struct trial {
    const struct mk_file *file;
    int64_t request;
    double end;
    _Atomic uint64_t seed;
    _Atomic int64_t bytes;
};

static void *read_until_the_end(void *context) {
    struct trial *trial = context;
    uint64_t random = trial->seed++;
    struct mk_page_pool pool = {0};
    void *buffer = mk_pool_allocate(&pool, mk_round_up(trial->request, MK_HUGE_PAGE));
    int64_t blocks = (trial->file->bytes - trial->request) / MK_DISK_BLOCK;
    while (buffer && mk_seconds_now() < trial->end) {
        int64_t offset = (int64_t)(mk_random_bits(&random) % blocks) * MK_DISK_BLOCK;
        trial->bytes += mk_file_read_direct(trial->file, offset, trial->request, buffer);
    }
    mk_pool_free(&pool);
    return NULL;
}

static double try_reads(const struct mk_file *file, int64_t request, int depth, double seconds) {
    double start = mk_seconds_now();
    struct trial trial = {file, request, start + seconds, .seed = (uint64_t)(start * 1e6)};
    pthread_t threads[MOST_DEPTH];
    int count = 0;
    while (count < depth && !pthread_create(&threads[count], NULL, read_until_the_end, &trial))
        count++;
    while (count) pthread_join(threads[--count], NULL);
    return (double)trial.bytes / (mk_seconds_now() - start);
}

moekit_status measure_disk_rate(const char *path, double *rate, moekit_error *error) {
    struct mk_file file;
    MK_TRY(mk_file_open(&file, path, error));
    double best = 0;
    int64_t best_request = MK_DISK_BLOCK;
    int best_depth = 1;
    for (int64_t request = 1 << 20; request <= 4 << 20; request *= 4)
        for (int depth = 1; depth <= MOST_DEPTH; depth *= 4) {
            double tried = try_reads(&file, request, depth, trial_seconds);
            if (tried <= best) continue;
            best = tried;
            best_request = request;
            best_depth = depth;
        }
    /* A short trial can ride on a burst that a virtual disk allows and cannot keep up. */
    *rate = try_reads(&file, best_request, best_depth, sustained_seconds);
    mk_file_close(&file);
    if (*rate > 0) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_IO, "%s: its file system has no direct reads", path);
}
