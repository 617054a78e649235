#include "kernels/reference.h"

static double clamp(double value, double least, double most) {
    if (value < least) return least;
    return value > most ? most : value;
}

static double sigmoid(double v) { return 1 / (1 + exp(-v)); }

static double cap(double v, double c) { return c == 0 ? v : c * tanh(v / c); }

static double cap_slope(double v, double c) { return c == 0 ? 1 : pow(cosh(v / c), -2); }

static double gelu_argument(const struct mk_gating *gating, double g) {
    return gating->slope * (g + MK_GELU_CUBIC * g * g * g);
}

static double curve(const struct mk_gating *gating, double g) {
    switch (gating->curve) {
    case MK_CURVE_SILU: return cap(g, gating->gate_cap) * sigmoid(gating->slope * g);
    case MK_CURVE_SIGMOID: return sigmoid(gating->slope * g);
    case MK_CURVE_RELU_SQUARED: return g < 0 ? 0 : g * g;
    case MK_CURVE_RELU: return g < 0 ? 0 : g;
    default: return g * sigmoid(gelu_argument(gating, g));
    }
}

static double curve_slope(const struct mk_gating *gating, double g) {
    bool gelu = gating->curve == MK_CURVE_GELU;
    double s = sigmoid(gelu ? gelu_argument(gating, g) : gating->slope * g);
    double s_slope = gating->slope * s * (1 - s);
    switch (gating->curve) {
    case MK_CURVE_SILU:
        return cap_slope(g, gating->gate_cap) * s + cap(g, gating->gate_cap) * s_slope;
    case MK_CURVE_SIGMOID: return s_slope;
    case MK_CURVE_RELU_SQUARED: return g <= 0 ? 0 : 2 * g;
    case MK_CURVE_RELU: return g <= 0 ? 0 : 1;
    default: return s + g * s_slope * (1 + 3 * MK_GELU_CUBIC * g * g);
    }
}

/* The curve's input and the up projection's output, after the limit. */
static void inputs(const struct mk_gating *gating, float gate, float up, double *g, double *u) {
    *u = clamp(up, -gating->limit, gating->limit);
    if (gating->ungated) *g = *u;
    else *g = gating->limit_after_curve ? gate : clamp(gate, -INFINITY, gating->limit);
}

static double gate_factor(const struct mk_gating *gating, double g) {
    return clamp(curve(gating, g), -INFINITY, gating->limit_after_curve ? gating->limit : INFINITY);
}

static double up_factor(const struct mk_gating *gating, double u) {
    return gating->ungated ? 1 : cap(u, gating->up_cap) + gating->shift;
}

void mk_activate_reference(const struct mk_gating *gating, const float *gate, const float *up,
                           int64_t count, float *h) {
    for (int64_t i = 0; i < count; i++) {
        double g = 0;
        double u = 0;
        inputs(gating, gating->ungated ? 0 : gate[i], up[i], &g, &u);
        h[i] = (float)(gate_factor(gating, g) * up_factor(gating, u));
    }
}

void mk_differentiate_reference(const struct mk_gating *gating, const float *dh, float scale,
                                int64_t count, float *gate, float *up) {
    for (int64_t i = 0; i < count; i++) {
        double d = (double)scale * dh[i];
        double g = 0;
        double u = 0;
        inputs(gating, gate[i], up[i], &g, &u);
        bool u_clamped = fabs(u) >= gating->limit;
        bool g_clamped = (gating->limit_after_curve ? curve(gating, g) : g) >= gating->limit ||
                         (gating->ungated && u_clamped);
        up[i] = u_clamped ? 0 : (float)(d * gate_factor(gating, g) * cap_slope(u, gating->up_cap));
        /* This comes last, because without a gate matrix `gate` is `up`. */
        gate[i] = g_clamped ? 0 : (float)(d * up_factor(gating, u) * curve_slope(gating, g));
    }
}
