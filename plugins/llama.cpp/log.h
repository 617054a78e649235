/* What the plug-in tells the user. It goes to stderr, because several hosts silence ggml's log. */
#ifndef LOG_H
#define LOG_H

#include "base/error.h"
#include <moekit/base.h>
#include <stdatomic.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        moekit_status tried = (call);                                                              \
        if (tried != MOEKIT_OK) return tried;                                                      \
    } while (0)

MK_PRINTF(1) void log_line(const char *format, ...);

#define LOG_ONCE(...)                                                                              \
    do {                                                                                           \
        static atomic_flag logged = ATOMIC_FLAG_INIT;                                              \
        if (!atomic_flag_test_and_set(&logged)) log_line(__VA_ARGS__);                             \
    } while (0)

static inline moekit_status out_of_memory(moekit_error *error) {
    *error = (moekit_error){MOEKIT_ERR_MEMORY, "out of memory"};
    return MOEKIT_ERR_MEMORY;
}

/* Calls of moekit, and picks of experts that the resident rules have changed. */
enum event { CALL_FUSED, CALL_UNFUSED, CALL_DENSE, PICK_REPLACED, PICK_SKIPPED, EVENT_KINDS };

void count_event(enum event kind);
long long event_count(enum event kind);
const char *event_name(enum event kind);
void log_events(void);

#endif
