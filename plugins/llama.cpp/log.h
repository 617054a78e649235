/* What the plug-in tells the user. It goes to stderr, because several hosts silence ggml's log. */
#ifndef LOG_H
#define LOG_H

#include <moekit/base.h>
#include <stdatomic.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        moekit_status tried = (call);                                                              \
        if (tried != MOEKIT_OK) return tried;                                                      \
    } while (0)

__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);

#define LOG_ONCE(...)                                                                              \
    do {                                                                                           \
        static atomic_flag logged = ATOMIC_FLAG_INIT;                                              \
        if (!atomic_flag_test_and_set(&logged)) log_line(__VA_ARGS__);                             \
    } while (0)

static inline moekit_status out_of_memory(moekit_error *error) {
    *error = (moekit_error){MOEKIT_ERR_MEMORY, "out of memory"};
    return MOEKIT_ERR_MEMORY;
}

enum call { CALL_FUSED, CALL_UNFUSED, CALL_DENSE, CALL_KINDS };

void count_call(enum call kind);
void log_call_counts(void);

#endif
