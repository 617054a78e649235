#include "mlp/tape.h"

#include <stdlib.h>

moekit_status moekit_mlp_tape_create(bool recompute, moekit_mlp_tape **tape, moekit_error *error) {
    MK_REQUIRE(tape, error);
    *tape = calloc(1, sizeof **tape);
    if (!*tape) return mk_fail_memory(error, "a tape");
    (*tape)->recompute = recompute;
    return MOEKIT_OK;
}

int64_t moekit_mlp_tape_bytes(const moekit_mlp_tape *tape) { return tape ? tape->pages.bytes : 0; }

void moekit_mlp_tape_free(moekit_mlp_tape *tape) {
    if (tape) mk_pages_free(&tape->pages);
    free(tape);
}

static void carve(void *object, struct mk_arena *arena) {
    moekit_mlp_tape *tape = object;
    const moekit_mlp_spec *spec = &tape->spec;
    int64_t tokens = tape->routes.tokens;
    tape->x = MK_TAKE(arena, float, tokens * spec->input);
    mk_mlp_routes_carve(&tape->routes, spec, tokens, arena);
    mk_mlp_activations_carve(&tape->activations, spec, tape->recompute ? 0 : tokens * spec->top_k,
                             arena);
}

moekit_status mk_mlp_tape_prepare(moekit_mlp_tape *tape, const moekit_mlp_spec *spec,
                                  const float *x, int64_t tokens, moekit_error *error) {
    int64_t most_a_token =
        mk_mlp_routes_bytes(spec) + 2 * spec->top_k * mk_mlp_activations_bytes(spec);
    if (tokens > INT64_MAX / 2 / most_a_token) return mk_fail_memory(error, "a tape");
    tape->spec = *spec;
    tape->routes.tokens = tokens;
    MK_TRY(mk_pages_carve(&tape->pages, carve, tape, error));
    if (tokens) memcpy(tape->x, x, tokens * spec->input * sizeof *x);
    return MOEKIT_OK;
}

moekit_status mk_mlp_check_tape(const moekit_mlp_tape *tape, int64_t tokens, moekit_error *error) {
    MK_REQUIRE(tape, error);
    if (!tape->serial)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "the tape is empty: no forward pass has filled it");
    return mk_check_equal("the number of tokens", tokens, "that of the tape's forward pass",
                          tape->routes.tokens, error);
}

moekit_status moekit_mlp_tape_routing(const moekit_mlp_tape *tape, int64_t tokens, float *logits,
                                      int32_t *ids, float *weights, moekit_error *error) {
    MK_TRY(mk_mlp_check_tape(tape, tokens, error));
    const struct mk_mlp_routes *routes = &tape->routes;
    if (logits) memcpy(logits, routes->logits, tokens * tape->spec.experts * sizeof *logits);
    if (ids) memcpy(ids, routes->ids, tokens * tape->spec.top_k * sizeof *ids);
    if (weights) memcpy(weights, routes->weights, tokens * tape->spec.top_k * sizeof *weights);
    return MOEKIT_OK;
}
