/* The tape, and the forward passes that fill it. */
#include "train/tape.h"

#include "cache/tenant.h"
#include "layer/dispatch.h"
#include "train/waves.h"
#include <stdlib.h>

/* With the other limits, it keeps a tape's size far from overflow. */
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
    if (layer->offloaded)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "a layer on a device has no backward pass: train on the CPU");
    if (layer->shard.parts > 1)
        return mk_fail(error, MOEKIT_ERR_UNSUPPORTED,
                       "a layer that is spread over ranks has no backward pass");
    return MOEKIT_OK;
}

moekit_status mk_check_tape(const moekit_tape *tape, int64_t tokens, moekit_error *error) {
    MK_REQUIRE(tape, error);
    if (!tape->layer_identity)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "the tape is empty: no forward pass has filled it, or the last one failed");
    return mk_check_equal("the number of tokens", tokens, "that of the taped forward pass",
                          tape->record.tokens, error);
}

static void carve_record(void *object, struct mk_arena *arena) {
    struct mk_record *r = object;
    const moekit_layer_info *info = &r->layer->info;
    int64_t requests[MK_CLASSES] = {r->tokens * r->slots, r->tokens * r->shared};
    r->x = MK_TAKE(arena, float, r->tokens * info->hidden);
    r->logits = MK_TAKE(arena, float, r->routed_here ? r->tokens * info->experts : 0);
    r->ids = MK_TAKE(arena, int32_t, requests[MK_ROUTED]);
    r->offsets = MK_TAKE(arena, int64_t, info->experts + 2);
    r->requests = MK_TAKE(arena, int64_t, requests[MK_ROUTED]);
    for (int c = 0; c < MK_CLASSES; c++) {
        r->weights[c] = MK_TAKE(arena, float, requests[c]);
        for (int p = mk_first_projection(r->layer); r->keeps && p <= MOEKIT_UP; p++)
            r->kept[c][p] = MK_TAKE(arena, float, requests[c] * r->layer->classes[c].width);
    }
}

static void copy(void *to, const void *from, int64_t count, int64_t size) {
    if (to && count) memcpy(to, from, count * size);
}

static void copy_routing(const struct mk_record *r, const int32_t *ids, const float *weights) {
    copy(r->ids, ids, r->tokens * r->slots, sizeof *ids);
    copy(r->weights[MK_ROUTED], weights, r->tokens * r->slots, sizeof *weights);
}

/* For a record that has its x and its routing. */
static moekit_status sort_requests(const struct mk_record *r, moekit_workspace *workspace,
                                   moekit_error *error) {
    int64_t experts = r->layer->info.experts;
    mk_sort(r->ids, r->tokens * r->slots, experts, r->offsets, r->requests);
    r->offsets[experts + 1] = r->offsets[experts] + r->tokens * r->shared;
    if (!r->shared) return MOEKIT_OK;
    return moekit_shared_weights(r->layer, workspace, r->x, r->tokens, r->weights[MK_SHARED],
                                 error);
}

moekit_status mk_experts_in_place(const moekit_layer *layer, moekit_workspace *workspace,
                                  bool shared, const float *x, int64_t tokens, const int32_t *ids,
                                  const float *weights, int64_t slots, float *y,
                                  moekit_error *error) {
    int64_t hidden = layer->info.hidden;
    int64_t chunk = mk_chunk_tokens(tokens, (hidden + 4 * slots) * (int64_t)sizeof(float));
    for (int64_t done = 0; done < tokens; done += chunk) {
        struct mk_record r = {layer, mk_min(chunk, tokens - done), slots,
                              .shared = shared && layer->info.shared_width};
        MK_TRY(mk_pages_carve(&workspace->scratch[MK_SCRATCH_RECORD], carve_record, &r, error));
        copy(r.x, x + done * hidden, r.tokens * hidden, sizeof *x);
        if (slots) copy_routing(&r, ids + done * slots, weights + done * slots);
        MK_TRY(sort_requests(&r, workspace, error));
        MK_TRY(mk_forward_in_waves(&r, workspace, y + done * hidden, error));
    }
    return MOEKIT_OK;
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

/* bf16 and reference precision sum in ways of their own, which only the usual pass follows. */
static moekit_status begin(moekit_tape *tape, struct mk_record record, const float *x,
                           moekit_error *error) {
    record.keeps = !tape->recompute && record.layer->engine.precision <= MOEKIT_PRECISION_F32;
    record.shared &= record.layer->info.shared_width > 0;
    tape->record = record;
    MK_TRY(mk_pages_carve(&tape->pages, carve_record, &tape->record, error));
    copy(tape->record.x, x, record.tokens * record.layer->info.hidden, sizeof *x);
    return MOEKIT_OK;
}

static moekit_status finish(moekit_tape *tape, moekit_workspace *workspace, float *y,
                            moekit_error *error) {
    const struct mk_record *r = &tape->record;
    const moekit_layer *layer = r->layer;
    MK_TRY(sort_requests(r, workspace, error));
    if (r->keeps && r->tokens && layer->tenant)
        mk_tenant_trace(layer->tenant,
                        (struct mk_trace_call){0, r->tokens, r->slots, r->ids, r->shared});
    MK_TRY(r->keeps ? mk_forward_in_waves(r, workspace, y, error)
                    : moekit_experts(layer, workspace,
                                     r->shared ? MOEKIT_ALL_EXPERTS : MOEKIT_ROUTED_EXPERTS, r->x,
                                     r->tokens, r->ids, r->weights[MK_ROUTED], r->slots, y, error));
    tape->layer_identity = layer->identity;
    tape->experts = layer->info.experts;
    return MOEKIT_OK;
}

moekit_status moekit_tape_forward(const moekit_layer *layer, moekit_workspace *workspace,
                                  moekit_tape *tape, const float *x, const int32_t *token_ids,
                                  int64_t tokens, float *y, moekit_error *error) {
    MK_TRY(check_call(layer, workspace, tape, x, tokens, y, error));
    MK_TRY(begin(tape, (struct mk_record){layer, tokens, layer->info.slots, true, .shared = true},
                 x, error));
    const struct mk_record *r = &tape->record;
    MK_TRY(mk_route(layer, workspace, x, token_ids, tokens, r->logits, r->ids,
                    r->weights[MK_ROUTED], error));
    return finish(tape, workspace, y, error);
}

moekit_status moekit_tape_experts(const moekit_layer *layer, moekit_workspace *workspace,
                                  moekit_tape *tape, moekit_experts_part part, const float *x,
                                  int64_t tokens, const int32_t *ids, const float *weights,
                                  int64_t slots, float *y, moekit_error *error) {
    MK_TRY(check_call(layer, workspace, tape, x, tokens, y, error));
    MK_TRY(mk_check_range("part", part, 0, MOEKIT_SHARED_EXPERT, error));
    if (part == MOEKIT_SHARED_EXPERT) slots = 0;
    MK_TRY(mk_check_ids(ids, tokens, slots, layer->info.experts, error));
    MK_REQUIRE_IF(tokens * slots, weights, error);
    MK_TRY(begin(tape,
                 (struct mk_record){layer, tokens, slots, .shared = part != MOEKIT_ROUTED_EXPERTS},
                 x, error));
    copy_routing(&tape->record, ids, weights);
    return finish(tape, workspace, y, error);
}

moekit_status moekit_tape_routing(const moekit_tape *tape, int64_t tokens, float *logits,
                                  int32_t *ids, float *weights, moekit_error *error) {
    MK_TRY(mk_check_tape(tape, tokens, error));
    const struct mk_record *r = &tape->record;
    if (logits && !r->routed_here)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "the taped pass was given its routing, so it has no logits");
    copy(logits, r->logits, tokens * tape->experts, sizeof *logits);
    copy(ids, r->ids, tokens * r->slots, sizeof *ids);
    copy(weights, r->weights[MK_ROUTED], tokens * r->slots, sizeof *weights);
    return MOEKIT_OK;
}
