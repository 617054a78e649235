#include "kernels/kernels.h"

#include <stdio.h>

struct isa {
    const char *name;
    bool (*available)(void);
    void (*init)(struct mk_kernels *kernels);
};

static bool always(void) { return true; }

#ifdef __x86_64__
/* No CPU has these two without F16C, which clang 14 cannot ask for. */
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

/* Each level needs the ones before it. */
static const struct isa levels[] = {
    {"portable", always, mk_kernels_init_portable},
#ifdef __x86_64__
    {"avx2", has_avx2, mk_kernels_init_avx2},
#endif
};

const char *moekit_isa_name(int64_t index) {
    return index >= 0 && index < MK_COUNT(levels) && levels[index].available() ? levels[index].name
                                                                               : NULL;
}

static moekit_status refuse_isa(const char *isa, moekit_error *error) {
    char names[128] = "";
    for (int i = 0, length = 0; moekit_isa_name(i); i++)
        length += snprintf(names + length, sizeof names - length, "%s%s", i ? ", " : "",
                           moekit_isa_name(i));
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "no instruction set '%s' on this machine, which has: %s", isa, names);
}

moekit_status mk_kernels_init(struct mk_kernels *kernels, const char *isa, const char **chosen,
                              moekit_error *error) {
    for (int i = 0; i < MK_COUNT(levels) && levels[i].available(); i++) {
        levels[i].init(kernels);
        if (chosen) *chosen = levels[i].name;
        if (isa && !strcmp(isa, levels[i].name)) return MOEKIT_OK;
    }
    return isa ? refuse_isa(isa, error) : MOEKIT_OK;
}
