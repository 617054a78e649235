/* The routing rule of routing/top_k.c and routing/resident_rule.c, with a block for each token.
 *
 * To pick the best k, each candidate counts those that beat it, which gives its place at once. */

/* Ties go to the lower index. Gives `most` or more once that many are better. */
INLINE int place_of(GLOBAL const uint32_t *keys, int room, int index, int most) {
    uint32_t own = keys[index];
    int place = own ? 0 : most;
    for (int first = 0; first < room && place < most; first += MK_GPU_KEY_RUN) {
        uint32_t run[MK_GPU_KEY_RUN];
        UNROLL for (int i = 0; i < MK_GPU_KEY_RUN; i += 4) {
            split_words(*(GLOBAL const uint4 *)(keys + first + i), run + i);
        }
        UNROLL for (int i = 0; i < MK_GPU_KEY_RUN; i++) place += run[i] + (first + i < index) > own;
    }
    return place;
}

INLINE uint32_t group_key(const struct mk_gpu_route *a, GLOBAL const uint32_t *keys, int size) {
    uint32_t best = 0, next = 0;
    for (int e = 0; e < size; e++) {
        next = max(next, min(best, keys[e]));
        best = max(best, keys[e]);
    }
    return group_key_of(a->best_two, best, next);
}

INLINE float sum_slots(const struct mk_gpu_route *a, LOCAL const float *values) {
    float sum = 0;
    for (int k = 0; k < a->top_k; k++) sum += values[k];
    return sum;
}

/* The softmax of slot k's logit among those close to it, without the earlier slots' experts. */
INLINE float sparsemixer_score(const struct mk_gpu_route *a, GLOBAL const float *logits,
                               LOCAL const int32_t *ids, int k) {
    float own = logits[ids[k]], sum = 0;
    for (int e = 0; e < a->experts; e++) {
        bool left_out = (own - logits[e]) / fmax(fabs(logits[e]), own) > 2 * a->jitter;
        for (int j = 0; j < k; j++) left_out |= ids[j] == e;
        if (!left_out) sum += exp(logits[e] - own);
    }
    return 1 / sum;
}

/* The slots' scores, before any renormalising; 0 for an empty one. */
INLINE void score_slots(const struct mk_gpu_route *a, GLOBAL const float *scores,
                        LOCAL const int32_t *ids, LOCAL float *values) {
    bool softmax = a->score == MK_GPU_WINNERS_SOFTMAX;
    float most = LOWEST;
    for (int k = 0; k < a->top_k; k++) {
        values[k] = ids[k] >= 0 ? scores[ids[k]] : softmax ? LOWEST : 0;
        if (a->score == MK_GPU_SPARSEMIXER && ids[k] >= 0)
            values[k] = sparsemixer_score(a, scores, ids, k);
        most = fmax(most, values[k]);
    }
    if (!softmax) return;
    for (int k = 0; k < a->top_k; k++) values[k] = exp(values[k] - most);
    float sum = sum_slots(a, values);
    for (int k = 0; k < a->top_k; k++) values[k] /= sum;
}

INLINE void weigh_slots(const struct mk_gpu_route *a, LOCAL const int32_t *ids, float divisor,
                        LOCAL float *values) {
    for (int k = 0; k < a->top_k; k++) values[k] = ids[k] < 0 ? 0 : values[k] / divisor * a->scale;
}

/* Empties weak slots whose experts are absent, weighs the rest, and gives how many it emptied. */
INLINE int skip_slots(const struct mk_gpu_route *a, GLOBAL const uint8_t *resident,
                      LOCAL int32_t *ids, LOCAL float *values) {
    float whole = sum_slots(a, values);
    int skipped = 0;
    for (int k = a->protect; k < a->top_k - a->fixed_experts; k++) {
        if (ids[k] < 0 || resident[ids[k]]) continue;
        if (!(values[k] < a->skip_below * whole)) continue;
        ids[k] = EMPTY_SLOT;
        values[k] = 0;
        skipped++;
    }
    float rest = sum_slots(a, values);
    weigh_slots(a, ids,
                a->renormalize ? fmax(rest + a->renormalize_epsilon, a->least_sum)
                : rest > 0     ? rest / whole
                               : 1,
                values);
    return skipped;
}

INLINE struct mk_gpu_change compare_slots(const struct mk_gpu_route *a,
                                          LOCAL const int32_t *plain_ids,
                                          LOCAL const float *plain_values, LOCAL const int32_t *ids,
                                          int skipped) {
    struct mk_gpu_change change = {0, -skipped, skipped, 0};
    for (int k = 0; k < a->top_k; k++) {
        bool kept = plain_ids[k] < 0;
        change.picks += !kept;
        for (int j = 0; !kept && j < a->top_k; j++) kept = ids[j] == plain_ids[k];
        change.lost_weight += kept ? 0 : plain_values[k];
        change.replaced += !kept;
    }
    float fraction = change.lost_weight / sum_slots(a, plain_values);
    change.lost_weight = is_finite(fraction) ? fraction : 0;
    return change;
}

/* The logits become scores in place. `keys` has the experts' and then the groups' for each token.
 */
KERNEL route_tokens(struct mk_gpu_route a, ARRAY(bias), ARRAY(token_experts), ARRAY(token_ids),
                    ARRAY(resident), ARRAY(scores), ARRAY(keys), ARRAY(ids), ARRAY(routing_weights),
                    ARRAY(changes)) {
    SHARED float room[MK_GPU_THREADS];
    SHARED int32_t plain_ids[MK_GPU_MAX_TOP_K], picks[MK_GPU_MAX_TOP_K];
    SHARED float plain_values[MK_GPU_MAX_TOP_K], values[MK_GPU_MAX_TOP_K];
    OPEN(const float, bias);
    OPEN(const int32_t, token_experts);
    OPEN(const int32_t, token_ids);
    OPEN(const uint8_t, resident);
    OPEN(float, scores);
    OPEN(uint32_t, keys);
    OPEN(int32_t, ids);
    OPEN(float, routing_weights);
    OPEN(struct mk_gpu_change, changes);
    int64_t token = block_index();
    scores += token * a.experts;
    keys += token * (a.expert_room + a.group_room);
    GLOBAL uint32_t *group_keys = keys + a.expert_room;

    bool softmax = a.score == MK_GPU_SOFTMAX;
    float most = LOWEST, sum = 0;
    int candidates = a.experts - a.fixed_experts, winners = a.top_k - a.fixed_experts;
    FOR_BLOCK(e, a.experts) {
        scores[e] = soft_cap(scores[e], a.logit_cap) / a.temperature;
        most = fmax(most, scores[e]);
    }
    most = block_max(room, most);
    FOR_BLOCK(e, softmax ? a.experts : 0) sum += exp(scores[e] - most);
    sum = block_sum(room, sum);
    FOR_BLOCK(e, a.expert_room) {
        uint32_t key = 0;
        if (e < a.experts) {
            float logit = scores[e];
            float score = scores[e] = softmax ? exp(logit - most) / sum : score_of(a.score, logit);
            if (a.bias_on_logits) score = logit;
            if (e < candidates) key = selection_key(bias ? score + bias[e] : score);
        }
        keys[e] = key;
    }
    block_barrier();

    int size = candidates / max(a.groups, 1);
    FOR_BLOCK(g, a.group_room) {
        group_keys[g] = g < a.groups ? group_key(&a, keys + g * size, size) : 0;
    }
    block_barrier();
    FOR_BLOCK(e, a.groups ? candidates : 0) {
        if (place_of(group_keys, a.group_room, e / size, a.groups_used) >= a.groups_used)
            keys[e] = 0;
    }
    block_barrier();
    FOR_BLOCK(e, token_experts ? 0 : a.experts) {
        int place = place_of(keys, a.expert_room, e, winners);
        if (place < winners) picks[place] = plain_ids[place] = e;
    }
    FOR_BLOCK(i, a.fixed_experts) picks[winners + i] = plain_ids[winners + i] = candidates + i;
    FOR_BLOCK(k, token_experts ? a.top_k : 0) {
        int64_t id = token_ids[token];
        picks[k] = plain_ids[k] =
            id >= 0 && id < a.vocabulary ? token_experts[id * a.top_k + k] : WRONG_ID;
    }
    block_barrier();

    bool revises = token < a.revised_tokens;
    int contenders = revises && a.bonus > 0 && !token_experts ? candidates : 0;
    FOR_BLOCK(e, contenders) {
        if (keys[e] && resident[e]) {
            bool logit = a.score == MK_GPU_WINNERS_SOFTMAX || a.score == MK_GPU_SPARSEMIXER;
            float score = logit ? scores[e] + a.bonus : scores[e] * exp(a.bonus);
            keys[e] = selection_key(a.bias_on_logits ? key_score(keys[e]) + a.bonus
                                    : bias           ? score + bias[e]
                                                     : score);
        }
        for (int k = 0; k < a.protect; k++)
            if (plain_ids[k] == e) keys[e] = 0;
    }
    block_barrier();
    FOR_BLOCK(e, contenders) {
        int place = a.protect + place_of(keys, a.expert_room, e, winners - a.protect);
        if (place < winners) picks[place] = e;
    }
    block_barrier();

    if (thread_index() == 0) {
        score_slots(&a, scores, plain_ids, plain_values);
        weigh_slots(&a, plain_ids,
                    a.renormalize ? sum_slots(&a, plain_values) + a.renormalize_epsilon : 1,
                    plain_values);
        int skipped = 0;
        if (revises) {
            score_slots(&a, scores, picks, values);
            skipped = skip_slots(&a, resident, picks, values);
        }
        if (changes) changes[token] = compare_slots(&a, plain_ids, plain_values, picks, skipped);
    }
    block_barrier();
    FOR_BLOCK(k, a.top_k) {
        ids[token * a.top_k + k] = picks[k];
        routing_weights[token * a.top_k + k] = revises ? values[k] : plain_values[k];
    }
}
