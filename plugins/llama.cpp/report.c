#include "report.h"

#include <stdarg.h>
#include <stdio.h>

static atomic_llong calls[CALL_KINDS];

void say(const char *format, ...) {
    char line[2 * sizeof(moekit_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "moekit: %s\n", line);
}

void count_call(enum call kind) { calls[kind]++; }

void say_call_counts(void) {
    say("calls: fused=%lld unfused=%lld dense=%lld", calls[CALL_FUSED], calls[CALL_UNFUSED],
        calls[CALL_DENSE]);
}
