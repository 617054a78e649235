#ifndef MK_OPS_NORM_H
#define MK_OPS_NORM_H

#include "base/error.h"

/* `weight` may be NULL, and `out` may be x. */
void mk_rms_norm(const float *x, const float *weight, int64_t count, float epsilon, float *out);

#endif
