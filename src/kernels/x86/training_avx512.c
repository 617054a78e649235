#include "kernels/x86/avx512.h"

#include "kernels/vector/training.h"

/* Filling a panel waits for memory, and stays AVX2's. */
void mk_training_kernels_avx512(struct mk_training_kernels *kernels) {
    kernels->multiply = multiply;
}
