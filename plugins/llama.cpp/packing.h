/* Makes moekit's layers and linears from the tensors in the plug-in's buffer. Any thread may call
 * these. */
#ifndef PACKING_H
#define PACKING_H

#include "weights.h"

/* Gives a block its form, unless it has one. Returns whether this is the block's form. */
bool offer_form(struct block *block, const struct form *form);

/* Tells a block how many experts a token has in this MUL_MAT_ID of one of its stacks. */
void note_top_k(const struct ggml_tensor *node);

/* As it is stored, with its factor and bias. */
moekit_matrix expert_matrix(const struct block *block, moekit_projection projection,
                            int64_t expert);

/* Makes sure that there is a `weights->block->layer`, or else `weights->linears`. */
moekit_status pack(struct weights *weights, int threads, moekit_error *error);

#endif
