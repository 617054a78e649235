/* Scores, and the integer keys by which experts are selected. */

/* Keys order like selection scores, with NaN as the lowest. 0 is below them all: no candidate. */
INLINE uint32_t selection_key(float score) {
    uint32_t bits = as_uint(score != score ? LOWEST : score == 0 ? 0 : score);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

INLINE float key_score(uint32_t key) { return as_float(key >> 31 ? key & 0x7FFFFFFFU : ~key); }

/* A group's key, from those of its two best experts. */
INLINE uint32_t group_key_of(bool best_two, uint32_t best, uint32_t next) {
    return best_two && next ? selection_key(key_score(best) + key_score(next)) : best;
}

/* A softmax needs all logits, and is left to the caller. */
INLINE float score_of(int score, float logit) {
    if (score == MK_GPU_SIGMOID) return sigmoid(logit);
    if (score == MK_GPU_SQRT_SOFTPLUS) return sqrt(logit > 20 ? logit : log1p(exp(logit)));
    return logit;
}
