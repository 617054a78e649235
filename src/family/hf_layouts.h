/* The ways in which a safetensors checkpoint stores a matrix. */
#ifndef MK_FAMILY_HF_LAYOUTS_H
#define MK_FAMILY_HF_LAYOUTS_H

#include "family/stack.h"

/* A matrix whose layout is recognised, with the two tensors that told it. */
struct mk_reading {
    struct mk_scope *scope;
    struct mk_stack *stack;
    int64_t rows, columns;
    const struct mk_tensor *weights, *scales;
};

/* Whether there are weights of any layout under this stem. */
bool mk_hf_has_matrix(const struct mk_scope *scope, const char *stem);

void mk_hf_read_matrix(struct mk_scope *scope, struct mk_stack *stack);

void mk_read_colibri(const struct mk_reading *reading);

#endif
