#ifndef MK_EXPERTS_EXPERTS_H
#define MK_EXPERTS_EXPERTS_H

#include "layer/layer.h"

/* Runs the experts on the CPU, even if the layer has a device, and without a wrapped layer's other
 * steps. The arguments have been checked. */
moekit_status mk_experts_on_cpu(const moekit_layer *layer, moekit_workspace *workspace,
                                const struct mk_experts_io *io, moekit_error *error);

/* A grouped matmul whose rows are all for experts that this process holds. */
moekit_status mk_grouped_matmul_held(const moekit_layer *layer, moekit_workspace *workspace,
                                     const struct mk_grouped_io *io, moekit_error *error);

#endif
