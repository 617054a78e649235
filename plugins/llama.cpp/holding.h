/* How much memory a model's experts need, and which of their two forms to hold. moekit computes on
 * the packed form, and a GPU that borrows experts reads the stored one. */
#ifndef HOLDING_H
#define HOLDING_H

#include "trials.h"
#include "weights.h"

/* Of a tensor that has a role. */
int64_t packed_bytes(const struct ggml_tensor *tensor);

/* The RAM that any tensor in the plug-in's buffer will take, for --fit. */
int64_t estimated_bytes(const struct ggml_tensor *tensor);

/* Whether experts of this size will be read from the file as they are needed. */
bool will_stream(const struct trials *trials);

/* For a buffer of `bytes`. Tensors that an override sends there have had no trial. */
enum holding choose_holding(const struct trials *trials, int64_t bytes);

/* Beside a GPU, tells the user what was chosen. */
void explain_holding(enum holding holding, int64_t bytes);

#endif
