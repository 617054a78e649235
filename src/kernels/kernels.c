#include "kernels/kernels.h"

#include "kernels/cpu.h"
#include <stdio.h>

const struct mk_form_block mk_form_blocks[MK_FORMS] = {
    [MK_FORM_KBLOCKS] = {1, sizeof(struct mk_q8)},
    [MK_FORM_PAIRS] = {1, sizeof(struct mk_q8_pairs)},
    [MK_FORM_SUPERBLOCKS] = {MK_SUPER_KBLOCKS, sizeof(struct mk_q8_superblock)},
    [MK_FORM_SUBSCALED] = {MK_SUPER_KBLOCKS, sizeof(struct mk_q8_subscaled)},
    [MK_FORM_BF16] = {1, MK_KBLOCK * sizeof(uint16_t)},
    [MK_FORM_SPLIT_BF16] = {1, sizeof(struct mk_split_bf16)},
};

void mk_set_dot_kernels(struct mk_kernels *kernels, struct mk_cpu_kernel kernel) {
    for (int i = 0; i < MK_VARIANT_COUNT; i++) {
        kernel.form = mk_variants[i].two_level ? MK_FORM_SUPERBLOCKS : MK_FORM_KBLOCKS;
        kernels->integer[i] = kernel;
    }
}

struct level {
    const char *name;
    unsigned needs;
    mk_level_init *init_integer, *init; /* the integer kernels, and the others; may be NULL */
};

enum { AVX512 = MK_CPU_AVX2 | MK_CPU_AVX512 | MK_CPU_AVX512_VNNI };
enum { AVX512_BF16 = AVX512 | MK_CPU_BF16 };

/* The instruction sets, oldest first. Each inherits the kernels of those whose required features
 * it has too. */
static const struct level levels[] = {
    {"portable", 0, NULL, mk_kernels_init_portable},
#if defined(MK_PORTABLE_ONLY)
#elif defined(__x86_64__)
    {"avx2", MK_CPU_AVX2, mk_integer_kernels_avx2, mk_kernels_init_avx2},
#ifndef MK_AVX2_ONLY
    {"avx512bw", MK_CPU_AVX2 | MK_CPU_AVX512, mk_integer_kernels_avx512, mk_kernels_init_avx512},
    {"avx-vnni", MK_CPU_AVX2 | MK_CPU_AVX_VNNI, mk_integer_kernels_avx_vnni, NULL},
    {"avx512", AVX512, mk_integer_kernels_avx512_vnni, NULL},
    {"avx512-bf16", AVX512_BF16, NULL, mk_kernels_init_avx512_bf16},
    {"amx", AVX512_BF16 | MK_CPU_AMX, mk_integer_kernels_amx, mk_kernels_init_amx},
#endif
#elif defined(__aarch64__)
    {"neon", MK_CPU_DOTPROD, mk_integer_kernels_neon, mk_kernels_init_neon},
    {"i8mm", MK_CPU_DOTPROD | MK_CPU_I8MM, mk_integer_kernels_i8mm, NULL},
    {"i8mm-bf16", MK_CPU_DOTPROD | MK_CPU_I8MM | MK_CPU_BF16, NULL, mk_kernels_init_i8mm_bf16},
#endif
};

static bool runs_with(const struct level *level, unsigned features) {
    return (level->needs & ~features) == 0;
}

/* `amx` has not been timed on real hardware. On Intel's cores, `vdpbf16ps` is not known to beat the
 * FMAs that it replaces. Such levels run only when they are named. */
static bool suits_default(const struct level *level) {
    if (level->needs & MK_CPU_AMX) return false;
    return !(level->needs & MK_CPU_BF16 && mk_cpu_features() & MK_CPU_INTEL);
}

static const struct level *default_level(void) {
    const struct level *level = &levels[MK_COUNT(levels) - 1];
    while (!runs_with(level, mk_cpu_features()) || !suits_default(level)) level--;
    return level;
}

/* Asking the system for AMX affects the whole process, so choosing the default never gets here. */
static bool is_available(const struct level *level) {
    return runs_with(level, mk_cpu_features()) &&
           (!(level->needs & MK_CPU_AMX) || mk_may_use_amx());
}

/* The default comes last, where callers have always found it. */
static const struct level *available_level(int64_t index) {
    const struct level *last = default_level();
    for (int i = 0; i < MK_COUNT(levels); i++)
        if (&levels[i] != last && is_available(&levels[i]) && index-- == 0) return &levels[i];
    return index == 0 ? last : NULL;
}

const char *moekit_isa_name(int64_t index) {
    const struct level *level = index < 0 ? NULL : available_level(index);
    return level ? level->name : NULL;
}

static moekit_status refuse_isa(const char *isa, moekit_error *error) {
    char names[128] = "";
    for (int i = 0, length = 0; moekit_isa_name(i); i++)
        length += snprintf(names + length, sizeof names - length, "%s%s", i ? ", " : "",
                           moekit_isa_name(i));
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                   "no instruction set '%s' on this machine, which has: %s", isa, names);
}

static void override(struct mk_kernels *kernels, const struct level *level) {
    if (level->init_integer) level->init_integer(kernels);
    if (level->init) level->init(kernels);
}

static const struct level *find_level(const char *isa) {
    for (int i = 0; i < MK_COUNT(levels); i++)
        if (!strcmp(isa, levels[i].name) && is_available(&levels[i])) return &levels[i];
    return NULL;
}

moekit_status mk_kernels_init(struct mk_kernels *kernels, const char *isa, const char **chosen,
                              moekit_error *error) {
    const struct level *wanted = isa ? find_level(isa) : default_level();
    if (!wanted) return refuse_isa(isa, error);
    for (const struct level *level = levels; level <= wanted; level++)
        if (runs_with(level, wanted->needs)) override(kernels, level);
    if (chosen) *chosen = wanted->name;
    return MOEKIT_OK;
}
