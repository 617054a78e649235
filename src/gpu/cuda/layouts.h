/* Which of the CUDA back end's layouts holds a matrix, and how large it then is. */
#ifndef MK_GPU_CUDA_LAYOUTS_H
#define MK_GPU_CUDA_LAYOUTS_H

#include "gpu/driver.h"
#include "layer/layer.h"

/* Plans the matrices of the routed experts or of the shared one, with no memory behind them. False
 * if no layout holds one, or if they differ between experts or between gate and up. */
bool mk_cuda_plan_experts(const moekit_layer *layer, int kind, struct mk_cuda_experts *experts);

#endif
