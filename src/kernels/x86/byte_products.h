/* The instructions that kernels/vector/chains needs, at the width of the header included before.
 *
 * They are assembly so that they stay in the order written. Compilers would otherwise reorder
 * integer sums into trees that need too many registers. */
#ifndef MK_KERNELS_X86_BYTE_PRODUCTS_H
#define MK_KERNELS_X86_BYTE_PRODUCTS_H

#include "kernels/vector/chains/instructions.h"

#ifdef MK_SIMDE
#define MK_DEFINE_INSTRUCTION(name, instruction, intrinsic)                                        \
    MK_INLINE mk_ints name(mk_ints a, mk_ints b) {                                                 \
        return (mk_ints)_mm512_##intrinsic((__m512i)a, (__m512i)b);                                \
    }
#else
#define MK_DEFINE_INSTRUCTION(name, instruction, intrinsic)                                        \
    MK_INLINE mk_ints name(mk_ints a, mk_ints b) {                                                 \
        mk_ints result;                                                                            \
        __asm__ volatile(instruction " %2, %1, %0"                                                 \
                         : "=" MK_VECTOR_REGISTER(result)                                          \
                         : MK_VECTOR_REGISTER(a), MK_VECTOR_REGISTER(b));                          \
        return result;                                                                             \
    }
#endif

MK_DEFINE_INSTRUCTION(mk_multiply_bytes, "vpmaddubsw", maddubs_epi16)
MK_DEFINE_INSTRUCTION(mk_multiply_halves, "vpmaddwd", madd_epi16)
MK_DEFINE_INSTRUCTION(mk_add_halves, "vpaddw", add_epi16)
MK_DEFINE_INSTRUCTION(mk_add_words, "vpaddd", add_epi32)

MK_INLINE void mk_add_to_memory(mk_ints *total, mk_ints value) {
#ifdef MK_SIMDE
    *total += value;
#else
    __asm__("vpaddd %1, %0, %0\n\tvmovaps %0, %1" : "+" MK_VECTOR_REGISTER(value), "+m"(*total));
#endif
}

#endif
