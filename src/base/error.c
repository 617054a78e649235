#include "base/error.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Returns the length of the printable UTF-8 character at `text`, or 0 if there is none. */
static int printable_length(const unsigned char *text) {
    if (text[0] < 0x80) return text[0] >= 0x20 && text[0] != 0x7F;
    if (text[0] < 0xC2 || text[0] > 0xF4) return 0;
    int length = 2 + (text[0] >= 0xE0) + (text[0] >= 0xF0);
    uint32_t code = text[0] & (0x7FU >> length);
    for (int i = 1; i < length; i++) {
        if ((text[i] & 0xC0) != 0x80) return 0;
        code = code << 6 | (text[i] & 0x3FU);
    }
    static const uint32_t least[] = {[2] = 0xA0, [3] = 0x800, [4] = 0x10000};
    bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code >= least[length] && code <= 0x10FFFF && !surrogate ? length : 0;
}

static void make_printable(char *text) {
    while (*text) {
        int length = printable_length((const unsigned char *)text);
        if (length == 0) *text++ = '?';
        text += length;
    }
}

void mk_set_error(moekit_error *error, moekit_status status, const char *format, ...) {
    if (!error) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    make_printable(error->message);
    error->status = status;
}

void mk_add_context(moekit_error *error, const char *format, ...) {
    if (!error) return;
    moekit_error cause = *error;
    char context[sizeof cause.message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    mk_set_error(error, cause.status, "%s: %s", context, cause.message);
}

moekit_status mk_check_finite(const char *what, const float *values, int64_t count,
                              moekit_error *error) {
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s %" PRId64 " is not finite", what, i);
    return MOEKIT_OK;
}

moekit_status mk_check_not_negative(const char *name, float value, moekit_error *error) {
    if (isfinite(value) && value >= 0) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s is %g, but must be finite and not negative",
                   name, value);
}
