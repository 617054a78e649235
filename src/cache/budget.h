#ifndef MK_CACHE_BUDGET_H
#define MK_CACHE_BUDGET_H

#include <stdint.h>

/* What experts may take of the memory that is free now, if the host needs `reserve` more. */
int64_t mk_automatic_budget(int64_t reserve);

#endif
