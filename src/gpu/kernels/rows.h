/* Activations, into the forms that matmuls read, and the epilogues that make more of them. */

/* One span of a row. A value that is not finite gives a scale that is not. */
INLINE void write_int8_span(GLOBAL struct mk_gpu_int8_kblock *row, int span, const float *values) {
    uint32_t largest_bits = 0; /* magnitudes order like their bits, with NaN on top */
    UNROLL for (int i = 0; i < MK_GPU_SPAN; i++) {
        largest_bits = max(largest_bits, as_uint(values[i]) & 0x7FFFFFFFU);
    }
    float largest = as_float(largest_bits);
    bool usable = is_finite(largest) && largest >= 0x1p-119F; /* or its inverse is not finite */
    float inverse = 127 / largest, scale = largest / 127;
    uint32_t quads[MK_GPU_SPAN / MK_QUAD] = {0};
    int sum = 0;
    UNROLL for (int i = 0; i < MK_GPU_SPAN; i++) {
        int code = usable ? (int)rint(values[i] * inverse) : 0;
        quads[i / MK_QUAD] |= (uint32_t)(code & 0xFF) << 8 * (i % MK_QUAD);
        sum += code;
    }
    GLOBAL struct mk_gpu_int8_kblock *kblock = row + span / 2;
    ((GLOBAL uint4 *)kblock->quads)[span % 2] = join_words(quads);
    kblock->scales[span % 2] = scale;
    kblock->sums[span % 2] = scale * (float)sum;
}

/* A block for each token. `starts` gets what its sum starts from: 0, or NaN if its input is not
 * finite, which a clamp could hide. */
KERNEL prepare_rows(struct mk_gpu_prepare a, ARRAY(x), ARRAY(floats), ARRAY(narrow),
                    ARRAY(starts)) {
    SHARED float room[MK_GPU_THREADS];
    OPEN(const uint8_t, x);
    OPEN(float, floats);
    OPEN(uint32_t, narrow);
    OPEN(float, starts);
    int64_t token = block_index();
    int columns = a.kblocks * MK_KBLOCK;
    floats += token * columns;
    float start = 0;
    FOR_BLOCK(i, columns) {
        float value = i < a.columns ? load_typed(x, a.x_type, token * a.columns + i) : 0;
        floats[i] = value;
        if (!is_finite(value)) start = NOT_A_NUMBER;
    }
    start = block_sum(room, start);
    if (starts && thread_index() == 0) starts[token] = start;
    FOR_BLOCK(i, a.narrow == MK_GPU_BF16 ? columns / 2 : 0) {
        narrow[token * (columns / 2) + i] = to_bf16_pair(floats[2 * i], floats[2 * i + 1]);
    }
    FOR_BLOCK(span, a.narrow == MK_GPU_INT8 ? columns / MK_GPU_SPAN : 0) {
        float values[MK_GPU_SPAN];
        UNROLL for (int i = 0; i < MK_GPU_SPAN; i++) values[i] = floats[span * MK_GPU_SPAN + i];
        write_int8_span((GLOBAL struct mk_gpu_int8_kblock *)narrow + token * a.kblocks, span,
                        values);
    }
}

INLINE float soft_cap(float v, float cap) { return cap == 0 ? v : cap * tanh(v / cap); }

INLINE float apply_curve(const struct mk_gpu_activation *f, float g) {
    if (f->curve == MK_GPU_CURVE_RELU) return g < 0 ? 0 : g;
    if (f->curve == MK_GPU_CURVE_RELU_SQUARED) return g < 0 ? 0 : g * g;
    float inner = f->curve == MK_GPU_CURVE_GELU ? g * (1 + 0.044715F * g * g) : g;
    return soft_cap(g, f->gate_cap) / (1 + exp(-f->slope * inner));
}

/* The activation of kernels/gating.h, for one request. NaN passes through. `input_weights` are the
 * routing weights if they multiply the experts' input, which has no bias then, and NULL if not. */
INLINE float activate(const struct mk_gpu_matmul *a, GLOBAL const float *input_weights, int request,
                      float gate, float up) {
    const struct mk_gpu_activation *f = &a->activation;
    int token = request / a->requests.per_token, slot = request % a->requests.per_token;
    bool shared = slot == a->requests.top_k;
    if (input_weights && !shared) {
        float weight = input_weights[token * a->requests.top_k + slot];
        gate *= weight;
        up *= weight;
    }
    float limit = shared ? a->shared_limit : f->limit;
    up = up > limit ? limit : up < -limit ? -limit : up;
    float h = apply_curve(f, f->ungated                              ? up
                             : !f->limit_after_curve && gate > limit ? limit
                                                                     : gate);
    if (f->limit_after_curve && h > limit) h = limit;
    return f->ungated ? h : h * (soft_cap(up, f->up_cap) + f->shift);
}

/* Writes one element of a plain matmul with a matrix of `rows` rows. */
INLINE void write_plain(struct mk_gpu_target target, int rows, GLOBAL const float *factors,
                        int64_t token, int row, float value, GLOBAL float *out) {
    if (row >= target.columns) return;
    value /= target.divisor;
    if (row >= rows) value = 0;
    else if (target.epilogue != MK_GPU_AS_IT_IS)
        value = sigmoid(value) * (target.epilogue == MK_GPU_SILU ? value
                                  : target.epilogue == MK_GPU_TWICE_SIGMOID
                                      ? 2
                                      : factors[token * target.factor_columns + row]);
    out[token * target.columns + row] = value;
}

/* The arrays of all matmul kernels. Results go to `out`; `more_out` takes a plain matmul's
 * second matrix, or the narrow form of activated rows. For gate and up, `factors` is activate()'s
 * `input_weights`. */
#define MATMUL_ARRAYS                                                                              \
    ARRAY(weights), ARRAY(floats), ARRAY(narrow), ARRAY(out), ARRAY(more_out), ARRAY(factors)
