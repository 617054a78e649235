/* The routing rule, by one warp for one token, and the requests that follow from it. */
#ifndef MK_GPU_CUDA_TOP_K_CUH
#define MK_GPU_CUDA_TOP_K_CUH

#include "gpu/cuda/common.cuh"
#include "gpu/kernels/scores.h"

/* Lane k has the token's slot k. */
struct Choice {
    int id;
    float weight;
};

/* A token's scores and keys, in the warp's part of shared memory. Lane l looks after the experts l,
 * l + 32 and so on. A key of 0 is no candidate. */
struct Candidates {
    const mk_gpu_route &rule;
    float *scores;
    u32 *keys;

    /* Four at a time, so that their loads and their exponentials overlap. */
    static constexpr int AT_ONCE = MK_CUDA_EXPERT_RUN / MK_GPU_LANES;

    template <class Body> METHOD void for_own_experts(const Body &body) const {
        NO_UNROLL for (int first = 0; first < rule.experts; first += MK_CUDA_EXPERT_RUN) {
            UNROLL for (int i = 0; i < AT_ONCE; i++) body(first + MK_GPU_LANES * i + lane_index());
        }
    }

    /* The keys' room holds the correction bias at first. */
    METHOD void load(const float *logits, const float *correction_bias) {
        NO_UNROLL for (int first = lane_index(); first - lane_index() < rule.experts;
                       first += 2 * MK_CUDA_EXPERT_RUN) {
            float loaded[2 * AT_ONCE][2];
            UNROLL for (int i = 0; i < 2 * AT_ONCE; i++) {
                int e = first + MK_GPU_LANES * i;
                loaded[i][0] = e < rule.experts ? load_coherent(logits + e) : LOWEST;
                loaded[i][1] = e < rule.experts && correction_bias ? correction_bias[e] : 0;
            }
            UNROLL for (int i = 0; i < 2 * AT_ONCE; i++) {
                scores[first + MK_GPU_LANES * i] = loaded[i][0];
                keys[first + MK_GPU_LANES * i] = as_uint(loaded[i][1]);
            }
        }
    }

    METHOD void score() {
        float factor = 1;
        if (rule.temperature != 1) for_own_experts([&](int e) { scores[e] /= rule.temperature; });
        if (rule.score == MK_GPU_SOFTMAX) {
            float largest = LOWEST, sum = 0;
            for_own_experts([&](int e) { largest = fmaxf(largest, scores[e]); });
            largest = key_score(warp_max(selection_key(largest)));
            for_own_experts([&](int e) { sum += scores[e] = expf(scores[e] - largest); });
            factor = 1 / warp_sum(sum);
        } else if (rule.score == MK_GPU_SIGMOID) {
            for_own_experts([&](int e) { scores[e] = score_of(MK_GPU_SIGMOID, scores[e]); });
        } else if (rule.score == MK_GPU_SQRT_SOFTPLUS) {
            for_own_experts([&](int e) { scores[e] = score_of(MK_GPU_SQRT_SOFTPLUS, scores[e]); });
        }
        for_own_experts([&](int e) {
            float score = scores[e] *= factor;
            keys[e] = e < rule.experts ? selection_key(score + as_float(keys[e])) : 0;
        });
        warp_barrier();
    }

    /* Lane g ranks group g. Each starts elsewhere in its group, to stay off the others' banks. */
    METHOD void keep_best_groups() {
        int size = rule.experts / rule.groups, lane = lane_index(), place = 0;
        u32 best = 0, next = 0;
        for (int i = 0, at = lane % size; lane < rule.groups && i < size; i++) {
            u32 key = keys[lane * size + at];
            next = max(next, min(best, key));
            best = max(best, key);
            at = at + 1 == size ? 0 : at + 1;
        }
        u32 own = group_key_of(rule.best_two, best, next);
        for (int group = 0; group < rule.groups; group++) {
            u32 other = shuffle(own, group);
            place += other > own || (other == own && group < lane);
        }
        u32 used = warp_ballot(place < rule.groups_used);
        warp_barrier();
        for_own_experts([&](int e) {
            if (e < rule.experts && !(used >> e / size & 1)) keys[e] = 0;
        });
    }

    /* Ties go to the lower id. */
    METHOD int take_best() {
        int own = EMPTY_SLOT;
        NO_UNROLL for (int slot = 0; slot < rule.top_k; slot++) {
            u32 best = 0, id = 0;
            for_own_experts([&](int e) {
                if (keys[e] > best) best = keys[e], id = e;
            });
            id = warp_min(best == warp_max(best) ? id : ~0U);
            if (lane_index() == (int)id % MK_GPU_LANES) keys[id] = 0;
            if (lane_index() == slot) own = (int)id;
        }
        return own;
    }
};

INLINE int id_from_table(const mk_cuda_call &c, int token) {
    if (lane_index() >= c.rule.top_k) return EMPTY_SLOT;
    int64_t token_id = c.token_ids[token];
    if (token_id < 0 || token_id >= c.rule.vocabulary) return WRONG_ID;
    return c.token_experts[token_id * c.rule.top_k + lane_index()];
}

INLINE Choice choose_experts(const mk_cuda_call &c, int token) {
    const mk_gpu_route &rule = c.rule;
    int room = MK_CUDA_EXPERT_ROOM(rule.experts);
    float *scores = (float *)dynamic_shared() + 2 * room * warp_index();
    Candidates candidates = {rule, scores, (u32 *)scores + room};
    candidates.load(c.logits + (int64_t)token * rule.experts, c.correction_bias);
    candidates.score();
    if (rule.groups) candidates.keep_best_groups();
    Choice choice = {c.token_experts ? id_from_table(c, token) : candidates.take_best(), 0};
    if (choice.id >= 0) choice.weight = scores[choice.id];
    if (rule.score == MK_GPU_WINNERS_SOFTMAX) {
        float largest = key_score(warp_max(choice.id < 0 ? 0 : selection_key(choice.weight)));
        choice.weight = choice.id < 0 ? 0 : expf(choice.weight - largest);
        choice.weight /= warp_sum(choice.weight);
    }
    if (rule.renormalize) choice.weight /= warp_sum(choice.weight) + 1e-20F;
    choice.weight = choice.id < 0 ? 0 : choice.weight * rule.scale;
    return choice;
}

/* An integer atomic is all the sorting that a GEMM needs. The order of an expert's list varies from
 * call to call, but no sum depends on a token's place in it. */
INLINE void write_request(const mk_cuda_call &c, int token, int slot, Choice choice) {
    bool valid = choice.id >= 0 && choice.id < c.shape.experts;
    int expert = !valid ? -1 : c.device_index ? c.device_index[choice.id] : choice.id;
    float weight = expert >= 0                        ? choice.weight
                   : valid || choice.id == EMPTY_SLOT ? 0
                                                      : NOT_A_NUMBER;
    int request = token * c.shape.per_token + slot;
    if (c.lists && expert >= 0)
        expert = choice.id; /* a cache has more slots than there are lists */
    c.requests[request] = {expert, weight};
    if (!c.lists || expert < 0) return;
    int position = c.positions[request] = atomic_add(c.counts + expert * MK_CUDA_COUNT_STRIDE, 1);
    c.lists[(int64_t)expert * c.list_capacity + position] = token;
}

INLINE void route_token(const mk_cuda_call &c, int token) {
    int top_k = c.shape.top_k, lane = lane_index();
    int32_t *ids = c.ids + (int64_t)token * top_k;
    float *weights = c.weights + (int64_t)token * top_k;
    if (c.requests && c.shape.per_token > top_k && lane == 0)
        c.requests[token * c.shape.per_token + top_k] = {
            0, c.shared_logits ? sigmoid(load_coherent(c.shared_logits + token)) : 1};
    if (c.chooses) {
        Choice choice = choose_experts(c, token);
        if (lane >= top_k) return;
        if (c.requests) write_request(c, token, lane, choice);
        ids[lane] = choice.id;
        weights[lane] = choice.weight;
    } else if (c.requests) {
        NO_UNROLL for (int slot = lane; slot < top_k; slot += MK_GPU_LANES)
            write_request(c, token, slot, {ids[slot], weights[slot]});
    }
}

#endif
