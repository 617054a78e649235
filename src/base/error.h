#ifndef MK_BASE_ERROR_H
#define MK_BASE_ERROR_H

#include <inttypes.h>
#include <moekit/base.h>

#if defined(_WIN32) && !defined(__clang__) /* where gcc takes `printf` to mean Microsoft's */
#define MK_PRINTF(format_index)                                                                    \
    __attribute__((format(gnu_printf, format_index, (format_index) + 1)))
#else
#define MK_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#endif

/* Text from a file may be passed as it is: control characters and broken UTF-8 become '?'. */
MK_PRINTF(3) void mk_set_error(moekit_error *error, moekit_status status, const char *format, ...);

/* Puts "<context>: " before the message that is already there. */
MK_PRINTF(2) void mk_add_context(moekit_error *error, const char *format, ...);

/* Sets the error and yields the status. It is a macro so that static analysis sees which status is
 * returned. */
#define mk_fail(error, status, ...) (mk_set_error(error, status, __VA_ARGS__), (status))

#define mk_fail_memory(error, what) mk_fail(error, MOEKIT_ERR_MEMORY, "out of memory for %s", what)

#define MK_TRY(call)                                                                               \
    do {                                                                                           \
        moekit_status tried_ = (call);                                                             \
        if (tried_ != MOEKIT_OK) return tried_;                                                    \
    } while (0)

/* Returns an error that names the argument if it is NULL. */
#define MK_REQUIRE(pointer, error)                                                                 \
    do {                                                                                           \
        if (!(pointer)) return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s is NULL", #pointer);        \
    } while (0)

static inline moekit_status mk_check_range(const char *what, int64_t value, int64_t least,
                                           int64_t most, moekit_error *error) {
    if (value >= least && value <= most) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                   "%s is %" PRId64 ", outside the range %" PRId64 " to %" PRId64, what, value,
                   least, most);
}

static inline moekit_status mk_check_equal(const char *what, int64_t value, const char *other_what,
                                           int64_t other, moekit_error *error) {
    if (value == other) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s is %" PRId64 ", but %s is %" PRId64, what, value,
                   other_what, other);
}

/* Refuses a negative count, and one so large that an index into its arrays could overflow. */
static inline moekit_status mk_check_tokens(int64_t tokens, moekit_error *error) {
    return mk_check_range("the number of tokens", tokens, 0, (int64_t)1 << 40, error);
}

/* Refuses NULL for an array that has elements. */
#define MK_REQUIRE_IF(count, pointer, error)                                                       \
    do {                                                                                           \
        if ((count) > 0) MK_REQUIRE(pointer, error);                                               \
    } while (0)

moekit_status mk_check_finite(const char *what, const float *values, int64_t count,
                              moekit_error *error);

/* Refuses NaN and infinity too. */
moekit_status mk_check_not_negative(const char *name, float value, moekit_error *error);

#endif
