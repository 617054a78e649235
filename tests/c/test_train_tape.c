/* A tape's life, the edges of a training step, and its refusals. */
#include "layer/description.h"
#include "train_support.h"

static void a_token_that_is_not_finite_spoils_no_other(void **state) {
    struct model *m = float_model(awkward);
    const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_F32, 2, NULL));
    struct batch b = batch_for(m, 8);
    struct result want = step(m, layer, b, false, 1);
    b.x[3] = NAN;
    b.x[m->hidden] = INFINITY;
    struct result got = step(m, layer, b, false, ALL);
    assert_true(isnan(got.y[0]) && isnan(got.arrays[0][0]) && isnan(got.arrays[2][0]));
    assert_memory_equal(got.arrays[0] + 2 * m->hidden, want.arrays[0] + 2 * m->hidden,
                        6 * m->hidden * sizeof(float));
}

static void no_tokens_give_zeros(void **state) {
    struct model *m = float_model(awkward);
    struct batch b = {0};
    for (int i = 0; i < 2; i++) {
        moekit_precision precision = i ? MOEKIT_PRECISION_REFERENCE : MOEKIT_PRECISION_F32;
        struct result got = step(m, trainable(m, options_with(precision, 2, NULL)), b, false, ALL);
        for (int a = 2; a < ARRAYS; a++)
            assert_memory_equal(got.arrays[a], TAKE(float, got.counts[a]),
                                got.counts[a] * sizeof(float));
    }
}

static void a_tape_is_a_copy_that_can_be_used_again(void **state) {
    struct model *m = float_model(awkward);
    const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_F32, 2, NULL));
    struct batch b = batch_for(m, 40);
    struct result want = step(m, layer, b, false, ALL);
    int64_t requests = b.tokens * b.top_k;
    float *logits = TAKE(float, 2 * b.tokens * awkward.experts);
    float *weights = TAKE(float, 2 * requests);
    int32_t *ids = TAKE(int32_t, 2 * requests);
    OK(moekit_logits(layer, workspace, b.x, b.tokens, logits, &failure));
    OK(moekit_route(layer, workspace, b.x, NULL, b.tokens, ids, weights, &failure));

    moekit_tape *tape = new_tape(false);
    moekit_tape *small = new_tape(true);
    OK(forward(layer, small, b, want.y));
    OK(forward(layer, tape, batch_for(m, 50), TAKE(float, 50 * m->hidden)));
    int64_t bytes = moekit_tape_bytes(tape);
    OK(forward(layer, tape, b, b.x));
    assert_int_equal(moekit_tape_bytes(tape), bytes);
    assert_true(moekit_tape_bytes(small) < bytes / 3);
    assert_memory_equal(b.x, want.y, b.tokens * m->hidden * sizeof(float));
    float *taped_logits = logits + b.tokens * awkward.experts;
    OK(moekit_tape_routing(tape, b.tokens, taped_logits, ids + requests, weights + requests,
                           &failure));
    assert_memory_equal(logits, taped_logits, b.tokens * awkward.experts * sizeof *logits);
    assert_memory_equal(ids, ids + requests, requests * sizeof *ids);
    assert_memory_equal(weights, weights + requests, requests * sizeof *weights);

    struct result got = room_for(m, b, ALL);
    OK(backward(layer, tape, b, got.gradients));
    got.gradients.x = got.arrays[0] = b.dy;
    OK(backward(layer, tape, b, got.gradients));
    check_result(got, want, 0);
}

static void the_routed_and_the_shared_part_add_up(void **state) {
    struct model *m = float_model(awkward);
    const moekit_layer *layer = trainable(m, options_with(MOEKIT_PRECISION_F32, 2, NULL));
    struct batch b = routed_batch(m, 6);
    struct result want = step(m, layer, b, false, ALL);
    struct result parts[] = {room_for(m, b, 0x3FF), room_for(m, b, 1 | (ALL & ~0x3FF))};
    moekit_tape *tape = new_tape(false);
    for (int i = 0; i < 2; i++) {
        OK(moekit_tape_experts(layer, workspace, tape, MOEKIT_ROUTED_EXPERTS + i, b.x, b.tokens,
                               b.ids, b.weights, b.top_k, parts[i].y, &failure));
        OK(backward(layer, tape, b, parts[i].gradients));
        if (i == 0) REFUSED(backward(layer, tape, b, want.gradients), "'shared_gate': the taped");
    }
    for (int64_t i = 0; i < want.counts[0]; i++)
        parts[0].arrays[0][i] = parts[1].arrays[0][i] += parts[0].arrays[0][i];
    check_result(parts[0], want, 1e-6);
    check_result(parts[1], want, 1e-6);
}

static void mistakes_are_refused(void **state) {
    struct model *m = float_model(tiny);
    m->matrices[3][2].bias.data = NULL;
    moekit_options options = options_with(MOEKIT_PRECISION_F32, 1, NULL);
    const moekit_layer *layer = trainable(m, options);
    struct batch b = batch_for(m, 4);
    struct result r = room_for(m, b, 1);
    moekit_tape *tape = new_tape(false);
    REFUSED(backward(layer, NULL, b, r.gradients), "tape is NULL");
    REFUSED(backward(layer, tape, b, r.gradients), "no forward pass");
    REFUSED(moekit_tape_routing(tape, 0, NULL, NULL, NULL, &failure), "no forward pass");
    OK(forward(layer, tape, b, r.y));
    REFUSED(backward(trainable(m, options), tape, b, r.gradients), "another layer's");
    REFUSED(backward(layer, tape, batch_for(m, 5), r.gradients), "tokens is 5, but");
    REFUSED(backward(layer, tape, (struct batch){.tokens = 4}, r.gradients), "dy is NULL");
    REFUSED(backward(layer, tape, b, (moekit_gradients){0}), "moekit_default_");
    REFUSED(backward(layer, tape, b, room_for(m, b, ALL).gradients),
            "'down': the matrix has no bias");
    moekit_gradients router = room_for(m, b, 4).gradients;
    router.router.row_stride = 18;
    REFUSED(backward(layer, tape, b, router), "whole number of floats");
    router.router.row_stride = -16;
    REFUSED(backward(layer, tape, b, router), "a stride is -16");

    struct batch routed = routed_batch(m, 4);
    OK(forward(layer, tape, routed, r.y));
    REFUSED(backward(layer, tape, routed, router), "'router': the taped pass used no such");
    REFUSED(backward(layer, tape, b, r.gradients), "did not use the router");
    REFUSED(moekit_tape_routing(tape, 4, b.dlogits, NULL, NULL, &failure), "no logits");
    routed.ids[1] = 6;
    REFUSED(forward(layer, tape, routed, r.y), "asks for expert 6");
    REFUSED(backward(layer, tape, routed, r.gradients), "the last one failed");
    routed.tokens = (int64_t)1 << 40;
    REFUSED(forward(layer, tape, routed, r.y), "past a tape's limit");

    moekit_layer *other = NULL;
    options.precision = MOEKIT_PRECISION_BF16;
    REFUSED(moekit_layer_create_trainable(&m->spec, &options, &other, &failure), "no bf16");
    OK(mk_spec_layer(&m->spec, (struct mk_shard){.parts = 2}, false, NULL, &other, &failure));
    REFUSED(forward(at_end(other, release_layer), tape, b, r.y), "spread over ranks");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_token_that_is_not_finite_spoils_no_other),
        TEST(no_tokens_give_zeros),
        TEST(a_tape_is_a_copy_that_can_be_used_again),
        TEST(the_routed_and_the_shared_part_add_up),
        TEST(mistakes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
