/* The definition of the activation, in double. */
#ifndef MK_KERNELS_REFERENCE_H
#define MK_KERNELS_REFERENCE_H

#include "kernels/kernels.h"

void mk_activate_reference(const struct mk_gating *gating, const float *gate, const float *up,
                           int64_t count, float *h);

#endif
