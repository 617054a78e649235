/* Each entry lists the levels of its weights. A level is the index of a value in the ascending list
 * of those that the grid uses.
 *
 * From the lowest, an entry's nibbles belong to columns 0, 2, 1 and 3, the order that vector code
 * sorts most quickly. With eight columns, the upper half of column j's nibble is column j + 4.
 *
 * Each grid ends with a spare entry, because a gather instruction reads two at a time. */
#ifndef MK_FORMAT_GGUF_GRIDS_H
#define MK_FORMAT_GGUF_GRIDS_H

#include <stdint.h>

/* Eight levels of 2 bits: 8, 25, 43. */
extern const uint16_t mk_grid_iq2_xxs[256 + 1], mk_grid_iq2_xs[512 + 1], mk_grid_iq2_s[1024 + 1];

/* Eight levels of 2 bits: -1, 0, 1. */
extern const uint16_t mk_grid_iq1[2048 + 1];

/* Four levels of 4 bits: 4, 12, 20, 28, 36, 44, 52, 62; and the odd numbers from 1 to 15. */
extern const uint16_t mk_grid_iq3_xxs[256 + 1], mk_grid_iq3_s[512 + 1];

#endif
