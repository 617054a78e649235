/* The ways in which a safetensors checkpoint stores a matrix. */
#ifndef MK_FAMILY_HF_LAYOUTS_H
#define MK_FAMILY_HF_LAYOUTS_H

#include "family/stack.h"

/* A matrix whose layout has been recognised, and the two tensors that it was recognised by. */
struct mk_reading {
    struct mk_scope *scope;
    struct mk_stack *stack;
    int64_t rows, columns;
    const struct mk_tensor *weights, *scales;
};

/* Says whether there are weights of any layout under this stem. */
bool mk_hf_has_matrix(const struct mk_scope *scope, const char *stem);

void mk_hf_read_matrix(struct mk_scope *scope, struct mk_stack *stack);

/* Returns the columns that share a scale: the one of the config's group sizes that fits. */
int64_t mk_group_size(const struct mk_reading *reading);

/* Attaches each column's group, which only some configs require. */
void mk_attach_column_groups(const struct mk_reading *reading, const char *suffix);

void mk_read_gptq_or_awq(const struct mk_reading *reading);
void mk_read_bitsandbytes(const struct mk_reading *reading);
void mk_read_colibri(const struct mk_reading *reading);

#endif
