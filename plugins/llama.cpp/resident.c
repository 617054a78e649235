#include "resident.h"

#include "log.h"
#include "operations.h"
#include "settings.h"
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char ranking_name[] = "ffn_moe_argsort-";

bool takes_bonus(const struct ggml_tensor *node) {
    return settings.rule.bonus > 0 && op_of(node) == OP_ARGSORT &&
           strncmp(node->name, ranking_name, strlen(ranking_name)) == 0;
}

int64_t ranked_block(const struct ggml_tensor *ranking) {
    return strtol(ranking->name + strlen(ranking_name), NULL, 10);
}

/* The caller frees it. */
static moekit_status find_resident(const struct block *block, bool **resident,
                                   moekit_error *error) {
    *resident = malloc(block->stacks[MOEKIT_DOWN]->tensor->ne[2] * sizeof **resident);
    if (!*resident) return out_of_memory(error);
    moekit_status status = moekit_layer_resident(block->layer, *resident, error);
    if (status != MOEKIT_OK) free(*resident);
    return status;
}

/* The scores before any correction bias or group mask, or NULL if they are not at hand. */
static const struct ggml_tensor *plain_scores(const struct ggml_tensor *ranking) {
    enum { MOST_STEPS = 8 };
    char name[GGML_MAX_NAME];
    snprintf(name, sizeof name, "ffn_moe_probs-%lld", (long long)ranked_block(ranking));
    const struct ggml_tensor *node = ranking->src[0];
    for (int step = 0; node && step < MOST_STEPS; step++) {
        if (strcmp(node->name, name) == 0)
            return ggml_is_contiguous(node) && ggml_backend_buffer_is_host(node->buffer) ? node
                                                                                         : NULL;
        node = node->src[0];
    }
    return NULL;
}

/* Moves the best of `ids[first..]` to `first`, and keeps the order of the rest. */
static void bring_best_forward(int32_t *ids, int64_t first, int64_t experts, const float *scores) {
    int64_t best = first;
    for (int64_t i = first + 1; i < experts; i++)
        if (scores[ids[i]] > scores[ids[best]]) best = i;
    int32_t id = ids[best];
    memmove(ids + first + 1, ids + first, (best - first) * sizeof *ids);
    ids[first] = id;
}

moekit_status apply_bonus(const struct block *block, struct ggml_tensor *ranking,
                          moekit_error *error) {
    const struct ggml_tensor *selection = ranking->src[0], *plain = plain_scores(ranking);
    int64_t experts = ranking->ne[0], top_k = block->top_k;
    if (!block->layer || !plain || !ggml_is_contiguous(selection) ||
        experts != block->stacks[MOEKIT_DOWN]->tensor->ne[2])
        return MOEKIT_OK;
    bool *resident;
    TRY(find_resident(block, &resident, error));
    float *favoured = malloc(experts * sizeof *favoured), bonus = fminf(settings.rule.bonus, 40);
    bool logits = op_of(plain) == OP_MUL_MAT || op_of(plain) == OP_ADD;
    for (int64_t t = 0; favoured && t < ranking->ne[1] - settings.rule.exact_tail; t++) {
        for (int64_t e = 0; e < experts; e++) {
            float gain = logits ? bonus : ((float *)plain->data)[t * experts + e] * expm1f(bonus);
            favoured[e] = ((float *)selection->data)[t * experts + e] + (resident[e] ? gain : 0);
        }
        int32_t *ids = (int32_t *)ranking->data + t * experts, before[MOEKIT_MAX_TOP_K];
        memcpy(before, ids, top_k * sizeof *ids);
        for (int64_t k = settings.rule.protect; k < top_k; k++) {
            bring_best_forward(ids, k, experts, favoured);
            int64_t found = 0;
            while (found < top_k && before[found] != ids[k]) found++;
            if (found == top_k) count_event(PICK_REPLACED);
        }
    }
    moekit_status status = favoured ? MOEKIT_OK : out_of_memory(error);
    free(favoured);
    free(resident);
    return status;
}

/* A token's weights are its scores times one number, so the rule reads the same on them. */
static void skip_in_token(const bool *resident, int32_t *ids, float *weights, int64_t top_k) {
    float whole = 0, rest = 0;
    for (int64_t k = 0; k < top_k; k++) whole += weights[k];
    for (int64_t k = 0; k < top_k; k++) {
        if (k >= settings.rule.protect && ids[k] >= 0 && !resident[ids[k]] &&
            weights[k] < settings.rule.skip_below * whole) {
            ids[k] = -1;
            weights[k] = 0;
            count_event(PICK_SKIPPED);
        }
        rest += weights[k];
    }
    for (int64_t k = 0; rest > 0 && k < top_k; k++) weights[k] *= whole / rest;
}

moekit_status apply_skipping(const struct block *block, int32_t *ids, float *weights,
                             int64_t tokens, int64_t top_k, moekit_error *error) {
    if (settings.rule.skip_below == 0) return MOEKIT_OK;
    bool *resident;
    TRY(find_resident(block, &resident, error));
    for (int64_t t = 0; t < tokens - settings.rule.exact_tail; t++)
        skip_in_token(resident, ids + t * top_k, weights + t * top_k, top_k);
    free(resident);
    return MOEKIT_OK;
}
