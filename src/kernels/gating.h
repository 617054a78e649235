/* The form in which kernels take every activation:
 *
 *     h = curve(g) * (cap(u, up_cap) + shift), or curve(u) for experts that have no gate
 *
 * Here cap(v, c) is c tanh(v / c), and cap(v, 0) is v. */
#ifndef MK_KERNELS_GATING_H
#define MK_KERNELS_GATING_H

#include <stdbool.h>

enum mk_curve {
    MK_CURVE_SILU,         /* cap(g, gate_cap) * sigmoid(slope * g) */
    MK_CURVE_SIGMOID,      /* sigmoid(slope * g) */
    MK_CURVE_RELU_SQUARED, /* max(g, 0)^2 */
    MK_CURVE_RELU,         /* max(g, 0) */
    /* g * sigmoid(slope * (g + MK_GELU_CUBIC * g^3)). With MK_GELU_SLOPE this is GELU's tanh form,
     * because 1 + tanh(v) is 2 sigmoid(2 v). */
    MK_CURVE_GELU,
};

#define MK_GELU_CUBIC 0.044715F
#define MK_GELU_SLOPE 1.5957691216F /* 2 sqrt(2 / pi) */

struct mk_gating {
    enum mk_curve curve;
    float slope, shift;
    float limit; /* first g = min(g, limit) and u = clamp(u, -limit, limit); may be infinite */
    float gate_cap, up_cap;
    bool limit_after_curve; /* the limit caps curve(g) instead of g */
    bool ungated;
};

#endif
