/* The instruction sets that the CPU has and the operating system allows. */
#ifndef MK_KERNELS_CPU_H
#define MK_KERNELS_CPU_H

#include <stdint.h>

enum {
    MK_CPU_AVX2 = 1, /* with FMA and F16C */
    MK_CPU_AVX_VNNI = 2,
    MK_CPU_AVX512 = 4, /* F, BW, VL and DQ */
    MK_CPU_DOTPROD = 8,
    MK_CPU_I8MM = 16,
    MK_CPU_AVX512_VNNI = 32,
    MK_CPU_BF16 = 64, /* AVX512-BF16, or Arm's BF16 */
};

unsigned mk_cpu_features(void);

/* The results of CPUID and XGETBV. A leaf that the CPU lacks is zeros. */
struct mk_x86_registers {
    uint32_t leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax;
    uint32_t saved_state; /* XCR0 */
};

unsigned mk_x86_features(struct mk_x86_registers registers);

#endif
