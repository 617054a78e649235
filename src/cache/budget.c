/* The size of a cache: parsed from a user's text, or chosen from the machine's free memory. */
#include "cache/budget.h"

#include "base/numbers.h"
#include "os/system.h"
#include <ctype.h>
#include <moekit/cache.h>
#include <strings.h>

int64_t mk_budget_within(int64_t left, int64_t reserve) {
    /* If the host's own needs do not fit either, it has to page. The cache still gets an eighth. */
    left = mk_max(left - mk_max(reserve, 0), left / 8);
    int64_t margin = mk_max(left / 8, mk_min(left / 3, (int64_t)1 << 30));
    return mk_max(1, left - margin);
}

int64_t moekit_automatic_budget(int64_t reserve) {
    return mk_budget_within(mk_free_memory(""), reserve);
}

/* strtod() would follow the host's locale, and take hexadecimal and exponents. */
static const char *read_decimal(const char *text, double *value) {
    *value = 0;
    for (; isdigit((unsigned char)*text); text++) *value = *value * 10 + (*text - '0');
    if (*text != '.') return text;
    double place = 1;
    while (isdigit((unsigned char)*++text)) {
        place /= 10;
        *value += (*text - '0') * place;
    }
    return text;
}

moekit_status moekit_parse_memory(const char *text, int64_t *bytes, moekit_error *error) {
    MK_REQUIRE(text, error);
    MK_REQUIRE(bytes, error);
    *bytes = strcasecmp(text, "unlimited") ? 0 : MOEKIT_UNLIMITED;
    if (*bytes || !strcasecmp(text, "auto")) return MOEKIT_OK;
    double value = 0;
    const char *unit = read_decimal(text, &value);
    unit += strspn(unit, " ");
    static const char prefixes[] = "KMGT";
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) {
        value = ldexp(value, 10 * (int)(prefix - prefixes + 1));
        unit += strcasecmp(unit + 1, "iB") ? 1 : 2;
    }
    if ((*unit && strcasecmp(unit, "B") != 0) || value < 1 || value >= 0x1p62)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "'%s' is no size of memory, such as 8G, 512M, auto or unlimited", text);
    *bytes = (int64_t)value;
    return MOEKIT_OK;
}
