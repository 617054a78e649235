/* The tape, and the forward passes that fill it. */
#include "train/tape.h"

#include "cache/cached_layer.h"
#include "experts/experts.h"
#include "experts/permute.h"
#include "routing/router.h"
#include "train/routing_backward.h"
#include "train/segment.h"
#include <stdlib.h>

/* Together with the other limits, this keeps a tape's size far from overflow. */
#define MOST_TOKENS ((int64_t)1 << 26)

moekit_status moekit_tape_create(bool recompute, moekit_tape **tape, moekit_error *error) {
    MK_REQUIRE(tape, error);
    *tape = calloc(1, sizeof **tape);
    if (!*tape) return mk_fail_memory(error, "a tape");
    (*tape)->recompute = recompute;
    return MOEKIT_OK;
}

int64_t moekit_tape_bytes(const moekit_tape *tape) { return tape ? tape->pages.bytes : 0; }

void moekit_tape_free(moekit_tape *tape) {
    if (tape) mk_pages_free(&tape->pages);
    free(tape);
}

moekit_status mk_check_trainable(const moekit_layer *layer, moekit_error *error) {
    MK_REQUIRE(layer, error);
    if (layer->offloaded && !layer->settings.device_cache)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "a layer on a device has no backward pass: train on the CPU, or give it a "
                       "device cache");
    if (layer->shard.parts > 1)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "a layer that is spread over ranks has no backward pass");
    if (layer->info.weight_on_input || layer->info.identity_experts)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "a layer with %s has no backward pass",
                       layer->info.weight_on_input ? "weight_on_input" : "identity_experts");
    return MOEKIT_OK;
}

moekit_status mk_check_tape(const moekit_tape *tape, int64_t tokens, moekit_error *error) {
    MK_REQUIRE(tape, error);
    if (!tape->layer_identity)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "the tape is empty: no forward pass has filled it, or the last one failed");
    return mk_check_equal("the number of tokens", tokens, "that of the taped forward pass",
                          tape->saved.tokens, error);
}

static moekit_status check_call(const moekit_layer *layer, const moekit_workspace *workspace,
                                moekit_tape *tape, const float *x, int64_t tokens, const float *y,
                                moekit_error *error) {
    MK_REQUIRE(tape, error);
    tape->layer_identity = 0;
    MK_TRY(mk_check_trainable(layer, error));
    MK_REQUIRE(workspace, error);
    if (tokens > MOST_TOKENS)
        return mk_fail(error, MOEKIT_ERR_LIMIT,
                       "%" PRId64 " tokens are past a tape's limit of %" PRId64, tokens,
                       MOST_TOKENS);
    MK_TRY(mk_check_tokens(tokens, error));
    MK_REQUIRE_IF(tokens, x, error);
    MK_REQUIRE_IF(tokens, y, error);
    return MOEKIT_OK;
}

static void carve(void *object, struct mk_arena *arena) {
    moekit_tape *tape = object;
    mk_saved_pass_take(&tape->saved, arena);
    if (tape->saved.layer->wrapped) mk_wrapper_take(&tape->wrapper, arena);
}

/* bf16 and reference precision round in ways that the segmented forward pass does not follow, so
 * their tapes always recompute. */
static moekit_status begin(moekit_tape *tape, struct mk_saved_pass saved, moekit_experts_part part,
                           const float *x, moekit_error *error) {
    const moekit_layer *layer = saved.layer;
    moekit_precision precision = layer->settings.precision;
    saved.keeps = !tape->recompute && precision != MOEKIT_PRECISION_BF16 &&
                  precision != MOEKIT_PRECISION_REFERENCE;
    saved.shared = mk_part_has_shared(layer, part);
    tape->saved = saved;
    tape->wrapper = (struct mk_wrapper){layer, saved.tokens, saved.top_k,
                                        part != MOEKIT_SHARED_EXPERT, .shared = saved.shared};
    MK_TRY(mk_pages_carve(&tape->pages, carve, tape, error));
    /* Both routers read this copy too, so it is made even if there is no shared expert. */
    if (saved.tokens)
        memcpy(tape->saved.x[MK_SHARED], x, saved.tokens * layer->info.hidden * sizeof *x);
    return MOEKIT_OK;
}

static moekit_status finish(moekit_tape *tape, moekit_workspace *workspace, float *y,
                            moekit_error *error) {
    const struct mk_saved_pass *r = &tape->saved;
    const moekit_layer *layer = r->layer;
    const float *x = r->x[MK_SHARED];
    struct mk_experts_io io = {r->tokens, r->top_k, r->ids, r->weights[MK_ROUTED],
                               r->shared, {x, x},   {y, y}};
    MK_TRY(mk_saved_pass_sort(r, workspace, error));
    if (layer->wrapped) {
        MK_TRY(
            mk_wrapper_begin(&tape->wrapper, workspace, x, io.tokens, io.ids, io.weights, error));
        io = tape->wrapper.inner;
        mk_saved_pass_copy_input(r, (const float *[]){io.x[MK_ROUTED], NULL});
    }
    MK_TRY(r->keeps ? mk_forward_in_segments(r, workspace, io.y, error)
                    : mk_experts_on_cpu(layer, workspace, &io, error));
    if (layer->wrapped) MK_TRY(mk_wrapper_end(&tape->wrapper, workspace, y, error));
    if ((r->keeps || layer->offloaded) && r->tokens && layer->cached_layer)
        mk_cached_layer_trace(layer->cached_layer,
                              (struct mk_trace_call){0, r->tokens, r->top_k, r->ids, r->shared});
    tape->layer_identity = layer->identity;
    tape->experts = layer->info.experts;
    return MOEKIT_OK;
}

moekit_status moekit_tape_forward(const moekit_layer *layer, moekit_workspace *workspace,
                                  moekit_tape *tape, const float *x, const int32_t *token_ids,
                                  int64_t tokens, float *y, moekit_error *error) {
    MK_TRY(check_call(layer, workspace, tape, x, tokens, y, error));
    MK_TRY(mk_check_routing_backward(&layer->routing, error));
    MK_TRY(begin(tape,
                 (struct mk_saved_pass){layer, tokens, layer->info.top_k, .routed_here = true},
                 MOEKIT_ALL_EXPERTS, x, error));
    const struct mk_saved_pass *r = &tape->saved;
    MK_TRY(mk_route(layer, workspace, x, token_ids, tokens, r->logits, r->ids,
                    r->weights[MK_ROUTED], error));
    return finish(tape, workspace, y, error);
}

moekit_status moekit_tape_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                  moekit_tape *tape, moekit_experts_part part, const float *x,
                                  int64_t tokens, const int32_t *ids, const float *weights,
                                  int64_t top_k, float *y, moekit_error *error) {
    MK_TRY(check_call(layer, workspace, tape, x, tokens, y, error));
    MK_TRY(mk_check_part(layer, part, error));
    if (part == MOEKIT_SHARED_EXPERT) top_k = 0;
    MK_TRY(mk_check_ids(ids, tokens, top_k, layer->info.experts, error));
    MK_REQUIRE_IF(tokens * top_k, weights, error);
    MK_TRY(begin(tape, (struct mk_saved_pass){layer, tokens, .top_k = top_k}, part, x, error));
    mk_saved_pass_copy_routing(&tape->saved, ids, weights);
    return finish(tape, workspace, y, error);
}

static void copy(void *to, const void *from, int64_t count, int64_t size) {
    if (to && count) memcpy(to, from, count * size);
}

moekit_status moekit_tape_routing(const moekit_tape *tape, int64_t tokens, float *logits,
                                  int32_t *ids, float *weights, moekit_error *error) {
    MK_TRY(mk_check_tape(tape, tokens, error));
    const struct mk_saved_pass *r = &tape->saved;
    if (logits && !r->routed_here)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "the taped pass was given its routing, so it has no logits");
    copy(logits, r->logits, tokens * tape->experts, sizeof *logits);
    copy(ids, r->ids, tokens * r->top_k, sizeof *ids);
    copy(weights, r->weights[MK_ROUTED], tokens * r->top_k, sizeof *weights);
    return MOEKIT_OK;
}
