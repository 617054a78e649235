/* The stages alone, and with routing of the caller's own. */
#include "support.h"

enum { HIDDEN = 40, INTERMEDIATE = 24, EXPERTS = 6, TOP_K = 3 };
static const struct preset preset = {.hidden = HIDDEN,
                                     .intermediate_size = INTERMEDIATE,
                                     .experts = EXPERTS,
                                     .top_k = TOP_K,
                                     .shared_intermediate_size = 16,
                                     .shared_router = true};

static moekit_layer *small_layer(moekit_precision precision) {
    return layer_of(&weights_of(&preset, "int8-row")->spec, options_with(precision, 2, NULL));
}

static moekit_routing rule_of(int64_t experts, int64_t top_k, moekit_score score) {
    return (moekit_routing){sizeof(moekit_routing), experts, top_k, .score = score};
}

static void check_route(const moekit_routing *rule, const float *logits, const int32_t *want_ids,
                        const float *want_weights) {
    int32_t ids[4];
    float weights[4];
    OK(moekit_route_logits(rule, workspace, logits, (int32_t[]){1}, 1, ids, weights, &failure));
    assert_memory_equal(ids, want_ids, rule->top_k * sizeof *ids);
    if (want_weights) check_rows("weights", weights, want_weights, 1, rule->top_k, 1e-6);
}

static void scores_and_weights_follow_the_rule(void **state) {
    float logits[] = {logf(1), logf(4), logf(2), logf(3)};
    moekit_routing rule = rule_of(4, 2, MOEKIT_SCORE_SOFTMAX);
    check_route(&rule, logits, (int32_t[]){1, 3}, (float[]){0.4F, 0.3F});
    rule.temperature = 0.5F;
    check_route(&rule, logits, (int32_t[]){1, 3}, (float[]){16.0F / 30, 9.0F / 30});
    rule = rule_of(4, 2, MOEKIT_SCORE_WINNERS_SOFTMAX);
    check_route(&rule, logits, (int32_t[]){1, 3}, (float[]){4.0F / 7, 3.0F / 7});
    rule = rule_of(4, 2, MOEKIT_SCORE_SQRT_SOFTPLUS);
    check_route(&rule, (float[]){0, 100, logf(4), 1}, (int32_t[]){1, 2},
                (float[]){10, sqrtf(logf(5))});

    rule = rule_of(4, 2, MOEKIT_SCORE_SIGMOID);
    rule.correction_bias = (float[]){1, 0, 0, -1};
    check_route(&rule, logits, (int32_t[]){0, 1}, (float[]){0.5F, 0.8F});
    rule.renormalize = true;
    rule.scale = 2.6F;
    check_route(&rule, logits, (int32_t[]){0, 1}, (float[]){1, 1.6F});
    rule.token_experts = (int32_t[]){0, 1, -1, 2};
    rule.vocabulary = 2;
    check_route(&rule, logits, (int32_t[]){-1, 2}, (float[]){0, 2.6F});
}

static void ties_go_to_the_lower_id_and_group(void **state) {
    moekit_routing rule = rule_of(6, 3, MOEKIT_SCORE_SIGMOID);
    check_route(&rule, (float[]){0, 1, 2, 1, 1, 2}, (int32_t[]){2, 5, 1}, NULL);
    rule.groups = 3;
    rule.groups_used = 2;
    check_route(&rule, (float[]){0, 1, 1, 0, 1, 2}, (int32_t[]){5, 1, 4}, NULL);
    float lone_best[] = {3, -9, 1, 1, 2, 0.5F};
    check_route(&rule, lone_best, (int32_t[]){4, 2, 3}, NULL);
    rule.group_score = MOEKIT_GROUP_BEST;
    check_route(&rule, lone_best, (int32_t[]){0, 4, 5}, NULL);
}

static void ids_stay_distinct_and_in_range_whatever_the_logits(void **state) {
    static const float wild[] = {NAN, INFINITY, -INFINITY, 0, 1, 3e38F};
    for (int trial = 0; trial < 4000; trial++) {
        moekit_routing rule = rule_of(12, 4, trial % 4);
        rule.groups = (int64_t[]){0, 3, 6, 12, 2}[trial % 5];
        rule.groups_used = (rule.groups + 2) / 3;
        float logits[12];
        for (int e = 0; e < 12; e++) logits[e] = wild[mk_random_bits(&seed) % (1 + trial % 6)];
        int32_t ids[4];
        OK(moekit_route_logits(&rule, workspace, logits, NULL, 1, ids, (float[4]){0}, &failure));
        for (int k = 0; k < 4; k++) {
            assert_in_range(ids[k], 0, 11);
            for (int j = 0; j < k; j++) assert_int_not_equal(ids[j], ids[k]);
        }
    }
}

static void the_choice_is_that_of_a_plain_search(void **state) {
    enum { MOST_EXPERTS = 600, MAX_TOP_K = 40 };
    for (int trial = 0; trial < 300; trial++) {
        int64_t experts = 1 + (int64_t)(mk_random_bits(&seed) % MOST_EXPERTS);
        int64_t top_k = 1 + (int64_t)(mk_random_bits(&seed) % mk_min(experts, MAX_TOP_K));
        moekit_routing rule = {sizeof rule, .experts = experts, .top_k = top_k,
                               .score = MOEKIT_SCORE_WINNERS_SOFTMAX};
        float logits[MOST_EXPERTS];
        for (int64_t e = 0; e < experts; e++) /* with many ties at first, then few */
            logits[e] = (float)(mk_random_bits(&seed) % (1 + 4 * trial)) - 50;
        int32_t ids[MAX_TOP_K];
        float weights[MAX_TOP_K];
        OK(moekit_route_logits(&rule, workspace, logits, NULL, 1, ids, weights, &failure));
        for (int64_t k = 0; k < top_k; k++) {
            int best = 0;
            for (int e = 0; e < experts; e++) best = logits[e] > logits[best] ? e : best;
            assert_int_equal(ids[k], best);
            logits[best] = -INFINITY;
        }
    }
}

/* For a few tokens the threads divide slices of the router's panels, and for more they take whole
 * panels. */
static void logits_have_the_same_bits_in_any_call(void **state) {
    enum { TOKENS = 7, ROWS = 37, COLUMNS = 1000 };
    static const char *const formats[] = {"F32", "F16", "BF16", "int8-row"};
    static const float factor = 0.75F;
    struct preset wide = {.hidden = COLUMNS, .intermediate_size = 32, .experts = ROWS, .top_k = 2};
    moekit_layer_spec spec = weights_of(&wide, "F16")->spec;
    float *x = random_floats((int64_t)TOKENS * COLUMNS, 1);
    float want[TOKENS * ROWS], all[TOKENS * ROWS], few[TOKENS * ROWS];
    for (int i = 0; i < MK_COUNT(formats); i++) {
        moekit_matrix router = *matrix_of(formats[i], ROWS, COLUMNS);
        router.bias.data = random_floats(ROWS, 1);
        router.factor.data = &factor;
        spec.router = &router;
        const moekit_layer *reference =
            layer_of(&spec, options_with(MOEKIT_PRECISION_REFERENCE, 1, NULL));
        const moekit_layer *layer = layer_of(&spec, options_with(MOEKIT_PRECISION_FAST, 3, NULL));
        OK(moekit_logits(reference, workspace, x, TOKENS, want, &failure));
        OK(moekit_logits(layer, workspace, x, TOKENS, all, &failure));
        check_rows(formats[i], all, want, TOKENS, ROWS, 1e-6);
        for (int64_t tokens = 1; tokens < TOKENS; tokens++) {
            OK(moekit_logits(layer, workspace, x, tokens, few, &failure));
            assert_memory_equal(few, all, tokens * ROWS * sizeof *all);
        }
    }
}

static void the_sort_is_stable(void **state) {
    int32_t ids[] = {2, 0, -1, 2, 2, 3, 0, -1};
    int64_t offsets[5];
    int64_t requests[8];
    int64_t positions[8];
    OK(moekit_sort(ids, 4, 2, 4, offsets, requests, positions, &failure));
    assert_memory_equal(offsets, ((int64_t[]){0, 2, 2, 5, 6}), sizeof offsets);
    assert_memory_equal(requests, ((int64_t[]){1, 6, 0, 3, 4, 5}), 6 * sizeof *requests);
    assert_memory_equal(positions, ((int64_t[]){2, 0, -1, 3, 4, 5, 1, -1}), sizeof positions);
    REFUSED(moekit_sort(ids, 4, 2, 3, offsets, requests, NULL, &failure),
            "token 2 asks for expert 3");
}

static void check_composition(const moekit_layer *layer) {
    enum { TOKENS = 130, REQUESTS = TOKENS * TOP_K };
    float *x = random_floats((int64_t)TOKENS * HIDDEN, 1);
    float logits[TOKENS][EXPERTS];
    int32_t ids[REQUESTS];
    float weights[REQUESTS];
    OK(moekit_logits(layer, workspace, x, TOKENS, logits[0], &failure));
    OK(moekit_route_logits(moekit_layer_routing(layer), workspace, logits[0], NULL, TOKENS, ids,
                           weights, &failure));
    int64_t offsets[EXPERTS + 1];
    int64_t requests[REQUESTS];
    int64_t positions[REQUESTS];
    OK(moekit_sort(ids, TOKENS, TOP_K, EXPERTS, offsets, requests, positions, &failure));

    static float rows[REQUESTS][HIDDEN];
    static float gate[REQUESTS * INTERMEDIATE];
    static float up[REQUESTS * INTERMEDIATE];
    for (int i = 0; i < REQUESTS; i++)
        memcpy(rows[i], x + requests[i] / TOP_K * HIDDEN, sizeof *rows);
    OK(moekit_grouped_matmul(layer, workspace, MOEKIT_GATE, rows[0], offsets, gate, &failure));
    OK(moekit_grouped_matmul(layer, workspace, MOEKIT_UP, rows[0], offsets, up, &failure));
    OK(moekit_activate(layer, gate, up, MK_COUNT(up), up, &failure));
    OK(moekit_grouped_matmul(layer, workspace, MOEKIT_DOWN, up, offsets, rows[0], &failure));

    static float y[TOKENS * HIDDEN];
    static float shared[TOKENS * HIDDEN];
    static float want[TOKENS * HIDDEN];
    OK(moekit_combine(rows[0], REQUESTS, HIDDEN, positions, weights, TOKENS, TOP_K, y, &failure));
    OK(moekit_experts(layer, workspace, MOEKIT_ROUTED_EXPERTS, x, TOKENS, ids, weights, TOP_K, want,
                      &failure));
    assert_memory_equal(y, want, sizeof y);
    OK(moekit_experts(layer, workspace, MOEKIT_SHARED_EXPERT, x, TOKENS, NULL, NULL, 0, shared,
                      &failure));
    for (int i = 0; i < MK_COUNT(y); i++) y[i] += shared[i];
    OK(moekit_forward(layer, workspace, x, NULL, TOKENS, want, &failure));
    assert_memory_equal(y, want, sizeof y);
}

static void the_stages_give_the_bits_of_a_forward_pass(void **state) {
    check_composition(small_layer(MOEKIT_PRECISION_FAST));
    check_composition(small_layer(MOEKIT_PRECISION_F32));
}

static moekit_status run_routed(const moekit_layer *layer, const float *x, const int32_t *ids,
                                const float *weights, int64_t top_k, float *y) {
    return moekit_experts(layer, workspace, MOEKIT_ROUTED_EXPERTS, x, 1, ids, weights, top_k, y,
                          &failure);
}

static void a_caller_may_empty_and_repeat_slots(void **state) {
    enum { MANY = 100 };
    for (moekit_precision precision = 0; precision <= MOEKIT_PRECISION_REFERENCE; precision++) {
        const moekit_layer *layer = small_layer(precision);
        float *x = random_floats(HIDDEN, 1);
        float want[HIDDEN];
        float y[HIDDEN];
        OK(run_routed(layer, x, (int32_t[]){4}, (float[]){1}, 1, want));
        OK(run_routed(layer, x, (int32_t[]){-1, 4, -1}, (float[]){NAN, 1, 5}, 3, y));
        assert_memory_equal(y, want, sizeof y);

        int32_t ids[MANY];
        float weights[MANY];
        for (int k = 0; k < MANY; k++) {
            ids[k] = k < 64 ? 4 : -1;
            weights[k] = 1.0F / 64;
        }
        OK(run_routed(layer, x, ids, weights, MANY, y));
        check_rows("repeated", y, want, 1, HIDDEN, 2e-6);

        OK(run_routed(layer, x, (int32_t[]){-1}, (float[]){1}, 1, y));
        assert_memory_equal(y, (float[HIDDEN]){0}, sizeof y);
        REFUSED(run_routed(layer, x, (int32_t[]){0, EXPERTS}, weights, 2, y), "expert 6 in slot 1");
        REFUSED(run_routed(layer, x, (int32_t[]){-2}, weights, 1, y), "expert -2");
    }
}

static void bad_arrays_are_refused(void **state) {
    const moekit_layer *layer = small_layer(MOEKIT_PRECISION_FAST);
    float x[HIDDEN] = {0};
    int32_t ids[TOP_K];
    REFUSED(moekit_forward(layer, workspace, NULL, NULL, 1, x, &failure), "x is NULL");
    REFUSED(moekit_forward(layer, NULL, x, NULL, 1, x, &failure), "workspace is NULL");
    REFUSED(moekit_forward(layer, workspace, x, NULL, -1, x, &failure), "number of tokens");
    OK(moekit_forward(layer, workspace, NULL, NULL, 0, NULL, &failure));
    assert_int_equal(moekit_forward(NULL, workspace, x, NULL, 1, x, NULL), MOEKIT_ERR_ARGUMENT);
    int64_t falling[EXPERTS + 1] = {0, 1, 0, 1, 1, 1, 1};
    REFUSED(moekit_grouped_matmul(layer, workspace, MOEKIT_UP, x, falling, x, &failure), "offset");
    REFUSED(moekit_combine(x, 1, HIDDEN, (int64_t[]){1}, x, 1, 1, x, &failure), "position");

    moekit_routing rule = rule_of(4, 1, MOEKIT_SCORE_SIGMOID);
    rule.token_experts = (int32_t[]){0, 4};
    rule.vocabulary = 2;
    REFUSED(moekit_route_logits(&rule, workspace, x, NULL, 1, ids, x, &failure), "no token ids");
    REFUSED(moekit_route_logits(&rule, workspace, x, (int32_t[]){2}, 1, ids, x, &failure),
            "vocabulary of 2");
    REFUSED(moekit_route_logits(&rule, workspace, x, (int32_t[]){1}, 1, ids, x, &failure), "table");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(scores_and_weights_follow_the_rule),
        TEST(ties_go_to_the_lower_id_and_group),
        TEST(ids_stay_distinct_and_in_range_whatever_the_logits),
        TEST(the_choice_is_that_of_a_plain_search),
        TEST(logits_have_the_same_bits_in_any_call),
        TEST(the_sort_is_stable),
        TEST(the_stages_give_the_bits_of_a_forward_pass),
        TEST(a_caller_may_empty_and_repeat_slots),
        TEST(bad_arrays_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
