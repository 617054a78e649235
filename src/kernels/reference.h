/* The definition of the activation and its derivative, in double. */
#ifndef MK_KERNELS_REFERENCE_H
#define MK_KERNELS_REFERENCE_H

#include "kernels/kernels.h"

void mk_activate_reference(const struct mk_gating *gating, const float *gate, const float *up,
                           int64_t count, float *h);

void mk_differentiate_reference(const struct mk_gating *gating, const float *dh, float scale,
                                int64_t count, float *gate, float *up);

#endif
