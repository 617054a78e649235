#include "log.h"

#include <stdarg.h>
#include <stdio.h>

static atomic_llong counts[EVENT_KINDS];

void log_line(const char *format, ...) {
    char line[2 * sizeof(moekit_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "moekit: %s\n", line);
}

void count_event(enum event kind) { counts[kind]++; }

long long event_count(enum event kind) { return counts[kind]; }

const char *event_name(enum event kind) {
    static const char *const names[] = {"fused", "unfused", "dense", "replaced", "skipped"};
    return names[kind];
}

void log_events(void) {
    log_line("calls: fused=%lld unfused=%lld dense=%lld", counts[CALL_FUSED], counts[CALL_UNFUSED],
             counts[CALL_DENSE]);
    if (counts[PICK_REPLACED] || counts[PICK_SKIPPED])
        log_line("picks: replaced=%lld skipped=%lld", counts[PICK_REPLACED], counts[PICK_SKIPPED]);
}
