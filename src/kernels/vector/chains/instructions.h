/* What the kernels in this folder need of an instruction set, beyond vector.h. Each 32-bit lane
 * holds four bytes, two halves or one word. */
#ifndef MK_KERNELS_VECTOR_CHAINS_INSTRUCTIONS_H
#define MK_KERNELS_VECTOR_CHAINS_INSTRUCTIONS_H

#include "kernels/vector/vector.h"

/* Multiplies unsigned bytes by signed ones, and adds neighbouring products into a half. */
MK_INLINE mk_ints mk_multiply_bytes(mk_ints a, mk_ints b);

/* Multiplies signed halves, and adds neighbouring products into a word. */
MK_INLINE mk_ints mk_multiply_halves(mk_ints a, mk_ints b);

MK_INLINE mk_ints mk_add_halves(mk_ints a, mk_ints b);
MK_INLINE mk_ints mk_add_words(mk_ints a, mk_ints b);

/* Adds words to a total that must not take a register. */
MK_INLINE void mk_add_to_memory(mk_ints *total, mk_ints value);

#endif
