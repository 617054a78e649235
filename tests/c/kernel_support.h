/* What the kernels' tests share. */
#ifndef MK_TESTS_KERNEL_SUPPORT_H
#define MK_TESTS_KERNEL_SUPPORT_H

#include "kernels/kernels.h"
#include "support.h"

static char **chosen_isas;

/* Arguments name the instruction sets to test, which must be there. The default is all that are. */
static inline void choose_isas(int count, char **arguments) {
    chosen_isas = count > 1 ? arguments + 1 : NULL;
}

static inline const char *isa_under_test(int index) {
    return chosen_isas ? chosen_isas[index] : moekit_isa_name(index);
}

static inline double paired_value(const struct mk_q8_pairs *kblocks, int64_t column) {
    const struct mk_q8_pairs *at = kblocks + column / MK_KBLOCK;
    int64_t pair = column % MK_KBLOCK / 2;
    return (double)at->kblock.scale * at->multipliers[pair] * at->kblock.codes[column % MK_KBLOCK];
}

#endif
