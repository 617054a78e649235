#include "progress.h"

#include "log.h"
#include "os/atomic_file.h"
#include "os/file.h"
#include "os/process.h"
#include "settings.h"
#include "streaming.h"
#include <stdio.h>
#include <time.h>

static pthread_t writer;
static int writer_process; /* a forked child has no such thread */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t stopped = PTHREAD_COND_INITIALIZER;
static bool stopping;

static bool print_counters(FILE *file, const void *unused) {
    (void)unused;
    fputc('{', file);
    for (int kind = 0; kind < EVENT_KINDS; kind++)
        fprintf(file, "%s\"%s\": %lld", kind ? ", " : "", event_name(kind), event_count(kind));
    moekit_cache_counters c;
    if (count_cache(&c))
        fprintf(file,
                ", \"budget\": %lld, \"resident_bytes\": %lld, \"hits\": %lld, \"misses\": %lld, "
                "\"prefetches\": %lld, \"evictions\": %lld, \"bytes_read\": %lld, "
                "\"seconds_waited\": %lld.%03d",
                (long long)c.budget, (long long)c.resident_bytes, (long long)c.hits,
                (long long)c.misses, (long long)c.prefetches, (long long)c.evictions,
                (long long)c.bytes_read, (long long)c.seconds_waited,
                (int)((long long)(c.seconds_waited * 1000) % 1000)); /* in any locale */
    return fputs("}\n", file) >= 0;
}

/* A reader sees the old file or the new one, whole. */
static bool write_counters(moekit_error *error) {
    return !settings.counters ||
           mk_write_file(settings.counters, print_counters, NULL, error) == MOEKIT_OK;
}

/* So that a slip of the keyboard does not replace a model, or a device. */
static bool may_replace(const char *path) {
    static const char beginning[] = "{\"fused\"";
    struct mk_file_info info;
    if (!mk_path_info(path, &info)) return true;
    struct mk_file file;
    if (mk_file_open(&file, path, NULL) != MOEKIT_OK) return false;
    char start[sizeof beginning] = "";
    mk_file_read(&file, 0, sizeof start - 1, start, NULL);
    mk_file_close(&file);
    return strcmp(start, beginning) == 0 || info.bytes == 0;
}

static void save(void) {
    save_cache();
    moekit_error error;
    if (!write_counters(&error)) LOG_ONCE("%s", error.message);
}

static bool sleep_until_stopped(double seconds) {
    struct timespec end;
    timespec_get(&end, TIME_UTC);
    long long nanoseconds = end.tv_nsec + (long long)(seconds * 1e9);
    end.tv_sec += nanoseconds / 1000000000;
    end.tv_nsec = (long)(nanoseconds % 1000000000);
    pthread_mutex_lock(&lock);
    while (!stopping && pthread_cond_timedwait(&stopped, &lock, &end) == 0) continue;
    bool stop = stopping;
    pthread_mutex_unlock(&lock);
    return stop;
}

/* An idle server writes nothing. A call is counted as it begins, so one more round follows. */
static void *write_periodically(void *unused) {
    long long saved = 0;
    for (bool was_busy = false; !sleep_until_stopped(settings.save_seconds);) {
        long long events = 0;
        for (int kind = 0; kind < EVENT_KINDS; kind++) events += event_count(kind);
        if (events != saved || was_busy) save();
        was_busy = events != saved;
        saved = events;
    }
    return unused;
}

bool progress_start(void) {
    if (settings.counters && !may_replace(settings.counters)) {
        log_line("not loaded: MOEKIT_COUNTERS: %s exists, and holds no counters",
                 settings.counters);
        return false;
    }
    moekit_error error;
    if (!write_counters(&error)) {
        log_line("not loaded: MOEKIT_COUNTERS: %s", error.message);
        return false;
    }
    if (!settings.counters && !settings.cache.profile) return true;
    int failure = mk_start_background(&writer, 0, write_periodically, NULL);
    if (failure) log_line("not loaded: cannot start a thread: %s", strerror(failure));
    else writer_process = mk_process_id();
    return !failure;
}

void progress_finish(void) {
    if (writer_process == mk_process_id()) {
        pthread_mutex_lock(&lock);
        stopping = true;
        pthread_mutex_unlock(&lock);
        pthread_cond_signal(&stopped);
        pthread_join(writer, NULL);
        write_counters(NULL);
    }
    finish_cache();
    if (settings.stats) log_events();
}
