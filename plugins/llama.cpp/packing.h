/* Makes moekit's layers and linears from held tensors. Any thread may call these. */
#ifndef PACKING_H
#define PACKING_H

#include "weights.h"

/* Gives a block its recipe, unless it has one. Returns whether this is the block's recipe. */
bool offer_recipe(struct block *block, const struct recipe *recipe);

/* Makes sure that there is a `weights->block->layer`, or else `weights->linears`. */
moekit_status pack(struct weights *weights, int threads, moekit_error *error);

/* One expert's matrix as the block's layer has it, with its factor and bias. */
moekit_matrix expert_matrix(const struct block *block, moekit_projection projection,
                            int64_t expert);

#endif
