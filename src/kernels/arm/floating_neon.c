#include "kernels/arm/neon.h"

#include "kernels/vector/activations.h"
#include "kernels/vector/floating.h"

void mk_kernels_init_neon(struct mk_kernels *kernels) {
    kernels->floating = (struct mk_cpu_kernel){multiply_floating, MK_FLOAT_TOKENS, MK_FORM_FLOATS,
                                               .probe = probe_floats};
    kernels->pack[MK_FORM_KBLOCKS] = mk_quantize_neon;
    kernels->pack[MK_FORM_SUPERBLOCKS] = mk_quantize_superblock_neon;
    kernels->accumulate = accumulate;
    kernels->activate = activate;
    kernels->training.widen = widen_run;
    kernels->training.differentiate = differentiate;
    mk_training_kernels_neon(&kernels->training);
}
