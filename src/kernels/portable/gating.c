/* The activations and their derivatives in plain C. kernels/gating.h has the formulas. */
#include "base/vectors.h"
#include "kernels/portable/portable.h"

/* A function's value at some point, and its derivative there. */
struct point {
    float value, slope;
};

MK_INLINE struct point cap(float v, float c) {
    if (c == 0) return (struct point){v, 1};
    float t = tanhf(v / c);
    return (struct point){c * t, 1 - t * t};
}

MK_INLINE struct point curve(const struct mk_gating *gating, float g) {
    if (gating->curve == MK_CURVE_RELU) return (struct point){g < 0 ? 0 : g, g <= 0 ? 0.0F : 1};
    if (gating->curve == MK_CURVE_RELU_SQUARED)
        return g <= 0 ? (struct point){0, 0} : (struct point){g * g, 2 * g};
    bool gelu = gating->curve == MK_CURVE_GELU;
    float square = gelu ? MK_GELU_CUBIC * g * g : 0;
    float divisor = 1 + expf(-gating->slope * (g * (1 + square)));
    struct point top =
        gating->curve == MK_CURVE_SIGMOID ? (struct point){1, 0} : cap(g, gating->gate_cap);
    float value = top.value / divisor;
    float sigmoid = 1 / divisor;
    return (struct point){value, top.slope * sigmoid +
                                     gating->slope * value * (1 - sigmoid) * (1 + 3 * square)};
}

/* The two factors of h. One that has reached its limit has a derivative of 0. */
MK_INLINE void factors(const struct mk_gating *gating, float g, float u, struct point *of_gate,
                       struct point *of_up) {
    float limit = gating->limit;
    u = u > limit ? limit : u < -limit ? -limit : u;
    bool u_clamped = fabsf(u) >= limit;
    if (gating->ungated) g = u;
    bool clamped = gating->ungated ? u_clamped : !gating->limit_after_curve && g >= limit;
    *of_gate = curve(gating, clamped && !gating->ungated ? limit : g);
    if (clamped) of_gate->slope = 0;
    if (gating->limit_after_curve && of_gate->value >= limit) *of_gate = (struct point){limit, 0};
    *of_up = gating->ungated ? (struct point){1, 0} : cap(u, gating->up_cap);
    of_up->value += gating->shift;
    if (u_clamped) of_up->slope = 0;
}

void mk_activate_portable(const struct mk_gating *gating, const float *gate, const float *up,
                          int64_t count, float *h) {
    for (int64_t i = 0; i < count; i++) {
        struct point g;
        struct point u;
        factors(gating, gate[i], up[i], &g, &u);
        h[i] = g.value * u.value;
    }
}

void mk_differentiate_portable(const struct mk_gating *gating, const float *dh, float scale,
                               int64_t count, float *gate, float *up) {
    for (int64_t i = 0; i < count; i++) {
        struct point g;
        struct point u;
        factors(gating, gate[i], up[i], &g, &u);
        float d = scale * dh[i];
        up[i] = u.slope == 0 ? 0 : d * g.value * u.slope;
        gate[i] = g.slope == 0 ? 0 : d * u.value * g.slope; /* last, since it may be `up` */
    }
}
