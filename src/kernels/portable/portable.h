#ifndef MK_KERNELS_PORTABLE_PORTABLE_H
#define MK_KERNELS_PORTABLE_PORTABLE_H

#include "kernels/kernels.h"

mk_panel_kernel mk_panel_integer_portable, mk_panel_floating_portable;

#endif
