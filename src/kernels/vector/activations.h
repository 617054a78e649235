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

MK_INLINE mk_floats activate_vector(struct mk_gating gating, mk_floats g, mk_floats u) {
    u = mk_at_least(-gating.limit, mk_at_most(gating.limit, u));
    if (gating.curve == MK_CURVE_RELU_SQUARED) {
        u = mk_at_least(0, u);
        return u * u;
    }
    g = mk_at_most(gating.limit, g);
    mk_floats top = gating.curve == MK_CURVE_SILU ? g : mk_splat(1);
    return top / (1 + exponential(g * -gating.slope)) * (u + gating.shift);
}

static void activate(const struct mk_gating *gating, const float *gate, const float *up,
                     int64_t count, float *h) {
    struct mk_gating copy = *gating; /* a local copy cannot alias the stores */
    for (int64_t i = 0; i < count; i += MK_LANES) {
        int64_t left = count - i;
        store_some(h + i, activate_vector(copy, load_some(gate + i, left), load_some(up + i, left)),
                   left);
    }
}

MK_INLINE mk_floats zero_where(mk_ints mask, mk_floats values) {
    return (mk_floats)((mk_ints)values & ~mask);
}

struct gradients {
    mk_floats gate, up;
};

MK_INLINE struct gradients differentiate_vector(struct mk_gating gating, mk_floats d, mk_floats g,
                                                mk_floats u) {
    u = mk_at_least(-gating.limit, mk_at_most(gating.limit, u));
    bool squared = gating.curve == MK_CURVE_RELU_SQUARED;
    mk_ints u_clamped = (u >= gating.limit) | (u <= (squared ? 0 : -gating.limit));
    if (squared) {
        mk_floats both = zero_where(u_clamped, 2 * u * d);
        return (struct gradients){both, both};
    }
    g = mk_at_most(gating.limit, g);
    mk_floats sigmoid = 1 / (1 + exponential(g * -gating.slope));
    mk_floats silu = g * sigmoid;
    mk_floats slope = sigmoid + gating.slope * silu * (1 - sigmoid);
    return (struct gradients){zero_where(g >= gating.limit, d * (u + gating.shift) * slope),
                              zero_where(u_clamped, d * silu)};
}

static void differentiate(const struct mk_gating *gating, const float *dh, float scale,
                          int64_t count, float *gate, float *up) {
    struct mk_gating copy = *gating;
    for (int64_t i = 0; i < count; i += MK_LANES) {
        int64_t left = count - i;
        struct gradients gradients =
            differentiate_vector(copy, scale * load_some(dh + i, left), load_some(gate + i, left),
                                 load_some(up + i, left));
        store_some(gate + i, gradients.gate, left);
        store_some(up + i, gradients.up, left);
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
