#include "kernels/norm_loops.h"

const struct mk_norm_kernels mk_norm_avx2 = {forward, backward};
