#ifndef MK_KERNELS_PORTABLE_PORTABLE_H
#define MK_KERNELS_PORTABLE_PORTABLE_H

#include "kernels/kernels.h"

mk_panel_kernel mk_panel_integer_portable, mk_panel_floating_portable;
void mk_widen_portable(const struct mk_packed *w, int64_t panel, int64_t first, float *out);

void mk_activate_portable(const struct mk_gating *gating, const float *gate, const float *up,
                          int64_t count, float *h);
void mk_differentiate_portable(const struct mk_gating *gating, const float *dh, float scale,
                               int64_t count, float *gate, float *up);

#endif
