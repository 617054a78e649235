#include "kernels/norm_loops.h"

const struct mk_norm_kernels mk_norm_avx512 = {forward, backward};
