#ifndef MK_CACHE_BUDGET_H
#define MK_CACHE_BUDGET_H

#include <stdint.h>

/* The automatic budget of a cache, in memory of which `left` bytes are free. The host will still
 * need `reserve` of them. */
int64_t mk_budget_within(int64_t left, int64_t reserve);

#endif
