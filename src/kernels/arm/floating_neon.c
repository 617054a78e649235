#include "kernels/arm/neon.h"

#include "kernels/vector/activations.h"
#include "kernels/vector/floating.h"

void mk_kernels_init_neon(struct mk_kernels *kernels) {
    kernels->floating = multiply_floating;
    kernels->quantize = mk_quantize_neon;
    kernels->quantize_superblock = mk_quantize_superblock_neon;
    kernels->accumulate = accumulate;
    kernels->activate = activate;
    kernels->training.widen = widen_run;
    kernels->training.differentiate = differentiate;
    mk_training_kernels_neon(&kernels->training);
}
