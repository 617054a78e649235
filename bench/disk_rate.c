#include "disk_rate.h"

#include "base/numbers.h"
#include "bench/synthetic.h"
#include "os/clock.h"
#include "os/system.h"
#include <pthread.h>
#include <stdatomic.h>

enum { MOST_DEPTH = 16, LARGEST_REQUEST = 4 << 20 };
static const double trial_seconds = 0.5;

struct trial {
    const struct disk_test *test;
    bool spread;
    double end;
    _Atomic uint64_t seed;
    _Atomic int64_t buffers_taken, bytes;
};

static void *read_until_the_end(void *context) {
    struct trial *trial = context;
    const struct disk_test *test = trial->test;
    uint64_t random = trial->seed++;
    int64_t blocks = (test->file.bytes - test->request) / MK_DISK_BLOCK;
    for (int64_t buffer = -1; mk_seconds_now() < trial->end;) {
        if (buffer < 0 || trial->spread)
            buffer = trial->buffers_taken++ % (test->memory.bytes / test->request);
        int64_t offset = (int64_t)(mk_random_bits(&random) % blocks) * MK_DISK_BLOCK;
        trial->bytes += mk_file_read_direct(&test->file, offset, test->request,
                                            (uint8_t *)test->memory.data + buffer * test->request);
    }
    return NULL;
}

double disk_rate(const struct disk_test *test, bool spread, double seconds) {
    double start = mk_seconds_now();
    struct trial trial = {test, spread, start + seconds, .seed = (uint64_t)(start * 1e6)};
    pthread_t threads[MOST_DEPTH];
    int count = 0;
    while (count < test->depth &&
           !pthread_create(&threads[count], NULL, read_until_the_end, &trial))
        count++;
    while (count) pthread_join(threads[--count], NULL);
    return (double)trial.bytes / (mk_seconds_now() - start);
}

moekit_status open_disk_test(struct disk_test *test, const char *path, int64_t memory_bytes,
                             moekit_error *error) {
    *test = (struct disk_test){0};
    MK_TRY(mk_file_open(&test->file, path, error));
    memory_bytes = mk_max(memory_bytes, (int64_t)MOST_DEPTH * LARGEST_REQUEST);
    if (!mk_pages_create_aligned(&test->memory, memory_bytes))
        return mk_fail_memory(error, "the disk's test");
    memset(test->memory.data, 0, test->memory.bytes);
    double best = 0;
    struct disk_test tried = *test;
    for (tried.request = 1 << 20; tried.request <= LARGEST_REQUEST; tried.request *= 4)
        for (tried.depth = 1; tried.depth <= MOST_DEPTH; tried.depth *= 4) {
            double rate = disk_rate(&tried, false, trial_seconds);
            if (rate <= best) continue;
            best = rate;
            *test = tried;
        }
    if (best > 0) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_IO, "%s: its file system has no direct reads", path);
}

void close_disk_test(struct disk_test *test) {
    mk_pages_free(&test->memory);
    mk_file_close(&test->file);
}
