#include "log.h"

#include <stdarg.h>
#include <stdio.h>

static atomic_llong calls[CALL_KINDS];

void log_line(const char *format, ...) {
    char line[2 * sizeof(moekit_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "moekit: %s\n", line);
}

void count_call(enum call kind) { calls[kind]++; }

void log_call_counts(void) {
    log_line("calls: fused=%lld unfused=%lld dense=%lld", calls[CALL_FUSED], calls[CALL_UNFUSED],
             calls[CALL_DENSE]);
}
