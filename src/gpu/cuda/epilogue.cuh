/* From the sums of a panel's rows g and g + 8 to results. */
#ifndef MK_GPU_CUDA_EPILOGUE_CUH
#define MK_GPU_CUDA_EPILOGUE_CUH

#include "gpu/cuda/layouts.cuh"

INLINE const mk_cuda_trailer *trailer_of(const mk_cuda_matrix &m, int expert) {
    return (const mk_cuda_trailer *)(expert_data(m, expert) + m.trailer);
}

INLINE float2 load_factors(const mk_cuda_matrix &m, int expert) {
    return *(const float2 *)trailer_of(m, expert);
}

INLINE float2 load_biases(const mk_cuda_matrix &m, int expert, int panel, int g) {
    return m.has_bias ? ((const float2 *)(trailer_of(m, expert) + 1))[8 * panel + g] : float2{0, 0};
}

/* The matrix's factors and the two rows' biases. */
struct RowTerms {
    float2 factors, biases;

    METHOD float2 apply(float upper, float lower) const {
        return {fmaf(upper, factors.x, biases.x), fmaf(lower, factors.y, biases.y)};
    }
};

INLINE float gated_activation(const mk_gpu_activation &a, float2 gate_and_up) {
    float gate = min_or_nan(gate_and_up.x, a.limit);
    float up = max_or_nan(min_or_nan(gate_and_up.y, a.limit), -a.limit);
    float power = approximate_exp2(gate * (-1.44269504F * a.slope));
    return gate * approximate_reciprocal(1 + power) * (up + a.shift);
}

INLINE float relu_squared(const mk_gpu_activation &a, float up) {
    up = max_or_nan(min_or_nan(up, a.limit), 0);
    return up * up;
}

#endif
