/* The instruction sets that the CPU has and the operating system allows. */
#ifndef MK_KERNELS_CPU_H
#define MK_KERNELS_CPU_H

#include <stdbool.h>
#include <stdint.h>

enum {
    MK_CPU_AVX2 = 1, /* with FMA and F16C */
    MK_CPU_AVX_VNNI = 2,
    MK_CPU_AVX512 = 4, /* F, BW, VL and DQ */
    MK_CPU_DOTPROD = 8,
    MK_CPU_I8MM = 16,
    MK_CPU_AVX512_VNNI = 32,
    MK_CPU_BF16 = 64, /* AVX512-BF16, or Arm's BF16 */
    MK_CPU_AMX = 128, /* tiles, int8 and BF16; see mk_may_use_amx() */
    MK_CPU_INTEL = 256,
};

unsigned mk_cpu_features(void);

/* On a CPU with MK_CPU_AMX, asks the system once to let this process use the tiles. */
bool mk_may_use_amx(void);

/* The results of CPUID and XGETBV. A leaf that the CPU lacks is zeros. */
struct mk_x86_registers {
    uint32_t leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax;
    uint32_t saved_state; /* XCR0 */
    uint32_t leaf7_edx;
};

unsigned mk_x86_features(struct mk_x86_registers registers);

#endif
