/* The activation functions, their derivatives, and the weighted sum of the experts' outputs. */
#ifndef MK_KERNELS_VECTOR_ACTIVATIONS_H
#define MK_KERNELS_VECTOR_ACTIVATIONS_H

#include "kernels/vector/vector.h"

/* Loads a whole vector, or the `left` numbers that remain if those are fewer. */
MK_INLINE mk_floats load_some(const float *from, int64_t left) {
    if (left >= MK_LANES) return mk_load_floats(from);
    float padded[MK_LANES] = {0};
    memcpy(padded, from, left * sizeof(float));
    return mk_load_floats(padded);
}

MK_INLINE void store_some(float *to, mk_floats values, int64_t left) {
    float padded[MK_LANES];
    mk_store_floats(left >= MK_LANES ? to : padded, values);
    if (left < MK_LANES) memcpy(to, padded, left * sizeof(float));
}

/* Computes e^x to within 2e-7, as 2^n e^r with |r| <= ln(2) / 2. The result is infinite from 88.4
 * on. */
MK_INLINE mk_floats exponential(mk_floats x) {
    static const float series[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    const float rounder = 0x1.8p23F + 127; /* adding this leaves 2^n's exponent in the low bits */
    x = mk_at_least(-87, mk_at_most(89, x));
    mk_floats raised = mk_fma(x, mk_splat(1.44269504F), mk_splat(rounder));
    mk_floats n = raised - rounder;
    mk_floats r = mk_fma(n, mk_splat(-0x1.62e4p-1F), x); /* ln 2, in two parts */
    r = mk_fma(n, mk_splat(-0x1.7f7d1cp-20F), r);
    mk_floats sum = mk_splat(1.0F / 5040);
    MK_UNROLL
    for (int i = 0; i < MK_COUNT(series); i++) sum = mk_fma(sum, r, mk_splat(series[i]));
    return sum * (mk_floats)((mk_words)raised << 23);
}

MK_INLINE mk_floats zero_where(mk_ints mask, mk_floats values) {
    return (mk_floats)((mk_ints)values & ~mask);
}

MK_INLINE mk_floats hyperbolic_tangent(mk_floats x) {
    static const float series[] = {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1};
    mk_floats square = x * x;
    mk_floats sum = mk_splat(62.0F / 2835);
    MK_UNROLL
    for (int i = 0; i < MK_COUNT(series); i++) sum = mk_fma(sum, square, mk_splat(series[i]));
    /* Near 0 the closed form loses its digits in the subtraction, so Taylor's series serves. */
    mk_ints near = square < 0.09F;
    mk_floats far = 1 - 2 / (1 + exponential(x + x));
    return (mk_floats)((mk_ints)zero_where(near, far) | ((mk_ints)(x * sum) & near));
}

/* A function's values, and its derivatives there. The forward pass does not read those, so the
 * compiler leaves them out of it. */
struct points {
    mk_floats value, slope;
};

MK_INLINE struct points cap(mk_floats v, float c) {
    if (c == 0) return (struct points){v, mk_splat(1)};
    mk_floats t = hyperbolic_tangent(v * (1 / c));
    return (struct points){c * t, 1 - t * t};
}

MK_INLINE struct points curve(struct mk_gating gating, mk_floats g) {
    mk_floats positive = mk_at_least(0, g);
    if (gating.curve == MK_CURVE_RELU)
        return (struct points){positive, zero_where(g <= 0, mk_splat(1))};
    if (gating.curve == MK_CURVE_RELU_SQUARED)
        return (struct points){positive * positive, 2 * positive};
    mk_floats argument = g * -gating.slope;
    mk_floats argument_slope = mk_splat(gating.slope);
    if (gating.curve == MK_CURVE_GELU) {
        mk_floats square = MK_GELU_CUBIC * g * g;
        argument *= 1 + square;
        argument_slope *= 1 + 3 * square;
    }
    mk_floats divisor = 1 + exponential(argument);
    struct points top = gating.curve == MK_CURVE_SIGMOID ? (struct points){mk_splat(1), mk_splat(0)}
                                                         : cap(g, gating.gate_cap);
    mk_floats value = top.value / divisor;
    mk_floats sigmoid = 1 / divisor;
    return (struct points){value, top.slope * sigmoid + argument_slope * value * (1 - sigmoid)};
}

/* The two factors of h, and the lanes in which each has reached its limit. */
struct factors {
    struct points gate, up;
    mk_ints gate_clamped, up_clamped;
};

MK_INLINE struct factors factors_of(struct mk_gating gating, mk_floats g, mk_floats u) {
    u = mk_at_least(-gating.limit, mk_at_most(gating.limit, u));
    struct factors f = {.up_clamped = (u >= gating.limit) | (u <= -gating.limit)};
    if (gating.ungated) g = u;
    else if (!gating.limit_after_curve) g = mk_at_most(gating.limit, g);
    f.gate = curve(gating, g);
    if (gating.limit_after_curve) f.gate.value = mk_at_most(gating.limit, f.gate.value);
    f.gate_clamped = (gating.limit_after_curve ? f.gate.value : g) >= gating.limit;
    if (gating.ungated) f.gate_clamped |= f.up_clamped;
    f.up = gating.ungated ? (struct points){mk_splat(1), mk_splat(0)} : cap(u, gating.up_cap);
    f.up.value += gating.shift;
    return f;
}

static void activate(const struct mk_gating *gating, const float *gate, const float *up,
                     int64_t count, float *h) {
    struct mk_gating copy = *gating; /* a local copy cannot alias the stores */
    for (int64_t i = 0; i < count; i += MK_LANES) {
        int64_t left = count - i;
        struct factors f = factors_of(copy, load_some(gate + i, left), load_some(up + i, left));
        store_some(h + i, f.gate.value * f.up.value, left);
    }
}

static void differentiate(const struct mk_gating *gating, const float *dh, float scale,
                          int64_t count, float *gate, float *up) {
    struct mk_gating copy = *gating;
    for (int64_t i = 0; i < count; i += MK_LANES) {
        int64_t left = count - i;
        struct factors f = factors_of(copy, load_some(gate + i, left), load_some(up + i, left));
        mk_floats d = scale * load_some(dh + i, left);
        store_some(up + i, zero_where(f.up_clamped, d * f.gate.value * f.up.slope), left);
        /* This comes last, because without a gate matrix `gate` is `up`. */
        store_some(gate + i, zero_where(f.gate_clamped, d * f.up.value * f.gate.slope), left);
    }
}

static void accumulate(mk_panel_sums *sums, const float *weights, const int32_t *rows,
                       int64_t tokens, mk_panel_sums *totals) {
    for (int64_t t = 0; t < tokens; t++) {
        float *total = totals[rows[t]];
        float weight = weights ? weights[t] : 1;
        MK_UNROLL
        for (int i = 0; i < MK_PANEL; i += MK_LANES)
            mk_store_floats(total + i,
                            mk_load_floats(total + i) + mk_load_floats(sums[t] + i) * weight);
    }
}

#endif
