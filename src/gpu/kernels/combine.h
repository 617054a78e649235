/* All that follows the experts, in one pass with a block for each token.
 *
 * The sum is `summed` if a back end has made it, and otherwise the weighted `outputs` of
 * the requests. The CPU's share, `addend`, comes weighted. The result goes to y; with `gates`, y is
 * the streams, and the next sublayer's norm may follow. */
KERNEL combine_tokens(struct mk_gpu_combine a, ARRAY(weights), ARRAY(ids), ARRAY(routing_weights),
                      ARRAY(shared_logits), ARRAY(starts), ARRAY(outputs), ARRAY(summed),
                      ARRAY(addend), ARRAY(gates), ARRAY(y), ARRAY(next_weight),
                      ARRAY(next_normed)) {
    SHARED float room[MK_GPU_THREADS];
    SHARED float factors[MK_GPU_MAX_TOP_K + 1];
    SHARED int32_t computed[MK_GPU_MAX_TOP_K + 1];
    OPEN(const uint8_t, weights);
    OPEN(const int32_t, ids);
    OPEN(const float, routing_weights);
    OPEN(const float, shared_logits);
    OPEN(const float, starts);
    OPEN(const float, outputs);
    OPEN(const float, summed);
    OPEN(const float, addend);
    OPEN(const float, gates);
    OPEN(float, y);
    OPEN(const float, next_weight);
    OPEN(float, next_normed);
    int token = block_index(), hidden = a.around.hidden;
    int top_k = summed ? 0 : a.requests.per_token;
    int64_t row = (int64_t)token * hidden;
    float start = 0;
    FOR_BLOCK(k, top_k) {
        int expert = slot_expert(a.requests, ids, token, k);
        computed[k] = expert >= 0 && expert_rows(weights, expert);
        factors[k] = slot_weight(a.requests, routing_weights, shared_logits, token, k);
        if (expert == WRONG_ID) start = NOT_A_NUMBER;
    }
    start = block_sum(room, start) + starts[token];
    FOR_BLOCK(i, hidden) {
        float sum = summed ? summed[row + i] : start;
        for (int k = 0; k < top_k; k++)
            if (computed[k]) sum = fma(factors[k], outputs[row * top_k + k * hidden + i], sum);
        if (addend) sum += addend[row + i];
        if (gates)
            inject_column(&a.around, gates + (int64_t)token * a.around.gates, sum,
                          y + row * a.around.streams + i);
        else store_typed((GLOBAL uint8_t *)y, a.y_type, row + i, sum);
    }
    for (int s = 0; s < (next_weight ? a.around.streams : 0); s++) {
        int64_t at = row * a.around.streams + s * hidden;
        write_rms_norm(room, y + at, next_weight + s * hidden, hidden, a.around.epsilon,
                       next_normed + at);
    }
}
