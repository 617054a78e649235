#include "kernels/x86/avx512.h"

#include "kernels/vector/activations.h"
#include "kernels/vector/floating.h"

void mk_kernels_init_avx512(struct mk_kernels *kernels) {
    kernels->floating = (struct mk_cpu_kernel){multiply_floating, MK_FLOAT_TOKENS, MK_FORM_FLOATS,
                                               .probe = probe_floats};
    kernels->accumulate = accumulate;
    kernels->activate = activate;
    kernels->norm = mk_norm_avx512;
    kernels->training.widen = widen_run;
    kernels->training.differentiate = differentiate;
    mk_training_kernels_avx512(&kernels->training);
    kernels->expand = mk_expand_avx512;
}
