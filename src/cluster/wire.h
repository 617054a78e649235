/* The encoding of tokens and sums between ranks. It is the smallest form that the fused pass would
 * convert them to anyway, so no bit of a result changes. */
#ifndef MK_CLUSTER_WIRE_H
#define MK_CLUSTER_WIRE_H

#include "experts/partial.h"

/* Returns how many values a token or a sum has. They travel in the routed experts' width. */
static inline int64_t mk_wire_width(const moekit_layer *layer) {
    return layer->kinds[MK_ROUTED].width;
}

/* Returns the bytes of a token as the routed experts read it: f32, bf16, or int8 in blocks. */
int64_t mk_wire_token_bytes(const moekit_layer *layer);

/* Uses row `row` of `rows` as scratch. `rows` must have the forms that the routed experts need. */
void mk_wire_pack(const moekit_layer *layer, const float *x, const struct mk_activations *rows,
                  int64_t row, uint8_t *token);
void mk_wire_unpack(const moekit_layer *layer, const void *token, const struct mk_activations *rows,
                    int64_t row);

/* Says whether a sum of this many routed experts' outputs is always exact in bf16. */
bool mk_wire_is_narrow(const moekit_layer *layer, int64_t requests);

int64_t mk_wire_sum_bytes(const moekit_layer *layer, bool narrow);

/* y = start + sums[0] + sums[1] + ..., rounded as the whole layer does. */
void mk_wire_add(const moekit_layer *layer, float start, const struct mk_sum *sums, int64_t count,
                 float *y);

#endif
