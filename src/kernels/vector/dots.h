/* What the integer kernels need of an instruction set that has dot products, beyond vector.h.
 *
 *     MK_UNSIGNED_DOTS      whether mk_dot() takes its weights as unsigned
 *     MK_FACTOR_BITS        how many bits of each factor mk_add_product() reads
 *     MK_GEMV_TOKENS        the most tokens in a tile that reads packed codes
 *     MK_TILE_TOKENS        the most tokens in an integer tile
 *     MK_TILE_DOTS          the most dot products that a tile accumulates at once */
#ifndef MK_KERNELS_VECTOR_DOTS_H
#define MK_KERNELS_VECTOR_DOTS_H

#include "kernels/vector/vector.h"

/* Adds to each lane the dot product of its four weights with one quad of a K-block's
 * activations. */
MK_INLINE mk_ints mk_dot(mk_ints sum, mk_bytes weights, const int8_t *kblock, int64_t quad);

/* The same instruction on registers alone, for measuring its rate. */
MK_INLINE mk_ints mk_bare_dot(mk_ints sum, mk_ints operand);

MK_INLINE mk_ints mk_add_product(mk_ints sum, mk_ints a, mk_ints b);

/* mk_pair() packs two 16-bit numbers into each lane. mk_dot_pair() adds their dot product with x[2
 * * pair] and x[2 * pair + 1]. x must be readable in whole groups of four. */
MK_INLINE mk_shorts mk_pair(mk_ints first, mk_ints second);
MK_INLINE mk_ints mk_dot_pair(mk_ints sum, mk_shorts numbers, const int16_t *x, int64_t pair);

#endif
