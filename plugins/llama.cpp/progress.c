#include "progress.h"

#include "log.h"
#include "settings.h"
#include "streaming.h"
#include <errno.h>
#include <limits.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static pthread_t writer;
static pid_t writer_process; /* a forked child has no such thread */
static sem_t stop;

static void print_counters(FILE *file) {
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
    fputs("}\n", file);
}

/* A reader sees the old file or the new one, whole. */
static bool write_counters(void) {
    if (!settings.counters) return true;
    char part[PATH_MAX];
    snprintf(part, sizeof part, "%s.%d.part", settings.counters, (int)getpid());
    FILE *file = fopen(part, "we");
    if (!file) return false;
    print_counters(file);
    if (fclose(file) == 0 && rename(part, settings.counters) == 0) return true;
    int cause = errno;
    unlink(part);
    errno = cause;
    return false;
}

/* So that a slip of the keyboard does not replace a model, or a device. */
static bool may_replace(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0) return true;
    if (!S_ISREG(status.st_mode)) return false;
    char start[9] = "";
    FILE *file = fopen(path, "re");
    bool ours = file && fgets(start, sizeof start, file) && strcmp(start, "{\"fused\"") == 0;
    if (file) fclose(file);
    return ours || status.st_size == 0;
}

static void save(void) {
    save_cache();
    if (!write_counters()) LOG_ONCE("cannot write %s: %s", settings.counters, strerror(errno));
}

static bool sleep_until_stopped(double seconds) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    long long nanoseconds = end.tv_nsec + (long long)(seconds * 1e9);
    end.tv_sec += nanoseconds / 1000000000;
    end.tv_nsec = nanoseconds % 1000000000;
    return sem_timedwait(&stop, &end) == 0;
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
    if (!write_counters()) {
        log_line("not loaded: MOEKIT_COUNTERS: cannot write %s: %s", settings.counters,
                 strerror(errno));
        return false;
    }
    if (!settings.counters && !settings.cache.profile) return true;
    sem_init(&stop, 0, 0);
    sigset_t all, before; /* the host's signals are not for this thread */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&writer, NULL, write_periodically, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) log_line("not loaded: cannot start a thread: %s", strerror(failure));
    else writer_process = getpid();
    return !failure;
}

void progress_finish(void) {
    if (writer_process == getpid()) {
        sem_post(&stop);
        pthread_join(writer, NULL);
        write_counters();
    }
    finish_cache();
    if (settings.stats) log_events();
}
