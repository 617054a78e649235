#include "kernels/x86/avx512.h"

#include "kernels/vector/training.h"

/* Filling a panel is bound by memory, so it uses the AVX2 code. */
static void multiply(const struct mk_tiles *t) {
    if (t->source) mk_fill_panel_avx2(t->source, t->depth, MK_PANEL, t->b);
    multiply_filled(t);
}

void mk_training_kernels_avx512(struct mk_training_kernels *kernels) {
    kernels->multiply = multiply;
}
