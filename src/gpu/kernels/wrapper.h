/* The steps that some layers take around their experts: see moekit_layer_spec. */

INLINE float gain_at(const struct mk_gpu_norm_rows *a, GLOBAL const float *gain, int column) {
    return gain ? a->gain_offset + gain[column] : 1;
}

/* A moekit_norm of v + addend, with a block for each row. With `ids`, a row belongs to a request,
 * whose expert picks the row of the gain. `out` may be v. */
KERNEL norm_rows(struct mk_gpu_norm_rows a, ARRAY(v), ARRAY(addend), ARRAY(gain), ARRAY(ids),
                 ARRAY(out)) {
    SHARED float room[MK_GPU_THREADS];
    OPEN(const uint8_t, v);
    OPEN(const float, addend);
    OPEN(const float, gain);
    OPEN(const int32_t, ids);
    OPEN(float, out);
    int64_t row = block_index();
    int expert = ids ? ids[row] : 0;
    if (expert > 0 && expert < a.gain_rows) gain += (int64_t)expert * a.width;
    out += row * a.columns;
    float squares = 0;
    FOR_BLOCK(i, a.columns) {
        float value = 0;
        if (i < a.width) {
            value = load_typed(v, a.v_type, row * a.width + i);
            if (addend) value += addend[row * a.width + i];
            if (a.gain_first) value *= gain_at(&a, gain, i);
        }
        out[i] = value;
        squares = fma(value, value, squares);
    }
    float mean = block_sum(room, squares) / (float)a.width + a.epsilon;
    float inverse = mean == 0 ? 0 : 1 / sqrt(mean);
    FOR_BLOCK(i, a.width) out[i] = out[i] * inverse * (a.gain_first ? 1 : gain_at(&a, gain, i));
}

/* Adds to each token's sum its input, times the weights of the identity experts that it chose. */
KERNEL add_identity(struct mk_gpu_identity a, ARRAY(ids), ARRAY(routing_weights), ARRAY(x),
                    ARRAY(sums)) {
    OPEN(const int32_t, ids);
    OPEN(const float, routing_weights);
    OPEN(const uint8_t, x);
    OPEN(float, sums);
    int64_t token = block_index();
    float weight = 0;
    for (int64_t i = token * a.top_k; i < (token + 1) * a.top_k; i++)
        if (ids[i] >= a.first_identity) weight += routing_weights[i];
    FOR_BLOCK(i, a.width) {
        int64_t at = token * a.width + i;
        sums[at] = fma(weight, load_typed(x, a.x_type, at), sums[at]);
    }
}
