/* The router's kernel against the CPU's rule. An identity router hands both the same logits. */
#include "device_support.h"

enum { TOKENS = 12 };

struct choice {
    int32_t *ids;
    float *weights;
    moekit_routing_stats routing_stats;
};

static const moekit_layer *layer_with(const moekit_routing *routing, moekit_options options) {
    int64_t experts = routing->experts;
    struct preset preset = {
        .hidden = experts, .intermediate_size = 1, .experts = experts, .top_k = 1};
    moekit_layer_spec spec = weights_of(&preset, "F16")->spec;
    float *identity = TAKE(float, experts *experts);
    for (int64_t e = 0; e < experts; e++) identity[e * experts + e] = 1;
    moekit_matrix router = moekit_dense_matrix(MOEKIT_F32, experts, experts, identity);
    spec.router = &router;
    spec.routing = routing;
    return layer_of(&spec, options);
}

static struct choice empty_choice(int64_t top_k) {
    return (struct choice){TAKE(int32_t, TOKENS * top_k), TAKE(float, TOKENS *top_k),
                           moekit_default_routing_stats()};
}

/* Coarse logits make many exact ties. */
static float *tied_logits(int64_t experts) {
    float *logits = random_floats(TOKENS * experts, 2);
    for (int64_t i = 0; i < TOKENS * experts / 2; i++) logits[i] = roundf(logits[i]);
    return logits;
}

/* `resident` is what the CPU takes for a rule without a list. */
static moekit_routing_stats check_rule(const moekit_layer *layer, moekit_resident_rule rule,
                                       const bool *resident, const int32_t *token_ids) {
    const moekit_routing *routing = moekit_layer_routing(layer);
    float *logits = tied_logits(routing->experts);
    struct choice got = empty_choice(routing->top_k);
    struct choice want = empty_choice(routing->top_k);
    int64_t launches = counters().launches;
    OK(moekit_route_resident(layer, workspace, &rule, logits, token_ids, TOKENS, got.ids,
                             got.weights, &got.routing_stats, &failure));
    assert_int_equal(counters().launches - launches, takes_cuda_backend(layer) ? 2 : 3);
    rule.resident = resident;
    OK(moekit_route_logits_resident(routing, workspace, &rule, logits, token_ids, TOKENS, want.ids,
                                    want.weights, &want.routing_stats, &failure));
    assert_memory_equal(got.ids, want.ids, TOKENS * routing->top_k * 4);
    check_rows("weights", got.weights, want.weights, TOKENS, routing->top_k, 1e-5);
    assert_memory_equal(&got.routing_stats, &want.routing_stats,
                        offsetof(moekit_routing_stats, lost_weight));
    assert_true(fabs(got.routing_stats.lost_weight - want.routing_stats.lost_weight) < 1e-4);
    return got.routing_stats;
}

/* With no rule and no statistics, the CUDA back end chooses with kernels of its own. */
static void check_plain(const moekit_layer *layer, const int32_t *token_ids) {
    const moekit_routing *routing = moekit_layer_routing(layer);
    float *logits = tied_logits(routing->experts);
    struct choice want = empty_choice(routing->top_k);
    OK(moekit_route_logits(routing, workspace, logits, token_ids, TOKENS, want.ids, want.weights,
                           &failure));
    for (int64_t tokens = 2; tokens <= TOKENS; tokens += TOKENS - 2) {
        struct choice got = empty_choice(routing->top_k);
        OK(moekit_route(layer, workspace, logits, token_ids, tokens, got.ids, got.weights,
                        &failure));
        assert_memory_equal(got.ids, want.ids, tokens * routing->top_k * 4);
        check_rows("weights", got.weights, want.weights, tokens, routing->top_k, 1e-5);
    }
}

static void every_rule_picks_as_on_the_cpu(void **state) {
    enum { EXPERTS = 60 };
    bool resident[EXPERTS];
    for (int e = 0; e < EXPERTS; e++) resident[e] = e % 3 == 0;
    const moekit_resident_rule plain = moekit_default_resident_rule();
    const moekit_resident_rule lossy = {sizeof lossy, 0.7F, 0.16F, 1, 2, resident};
    int64_t replaced = 0;
    int64_t skipped = 0;
    for (int i = 0; i < 24; i++) {
        moekit_routing routing = {sizeof routing,        EXPERTS,          5,
                                  (moekit_score)(i % 4), .temperature = 2, .scale = 2.5F};
        routing.groups = i / 4 % 3 ? 20 : 0;
        routing.groups_used = 3;
        routing.group_score = i / 4 % 3 == 2 ? MOEKIT_GROUP_BEST : MOEKIT_GROUP_BEST_TWO;
        routing.renormalize = (i + i / 4) % 2;
        routing.correction_bias = i >= 12 ? random_floats(EXPERTS, 0.3F) : NULL;
        const moekit_layer *layer = layer_with(&routing, on_device(MOEKIT_PRECISION_FAST));
        check_plain(layer, NULL);
        check_rule(layer, plain, resident, NULL);
        moekit_routing_stats routing_stats = check_rule(layer, lossy, resident, NULL);
        replaced += routing_stats.replaced;
        skipped += routing_stats.skipped;
    }
    assert_true(replaced > 0 && skipped > 0);
}

static void the_rarer_rules_pick_as_on_the_cpu(void **state) {
    enum { EXPERTS = 22 };
    bool resident[EXPERTS];
    for (int e = 0; e < EXPERTS; e++) resident[e] = e % 3 == 0;
    const float *bias = random_floats(EXPERTS, 0.3F);
    const moekit_routing rules[] = {
        {.score = MOEKIT_SCORE_SPARSEMIXER, .jitter = 0.15F},
        {.score = MOEKIT_SCORE_SIGMOID, .correction_bias = bias, .bias_on_logits = true},
        {.score = MOEKIT_SCORE_SOFTMAX, .temperature = 2, .logit_cap = 6},
        {.score = MOEKIT_SCORE_SIGMOID, .renormalize = true, .renormalize_epsilon = 0.5F},
        {.score = MOEKIT_SCORE_SIGMOID,
         .groups = 4,
         .groups_used = 2,
         .renormalize = true,
         .correction_bias = bias,
         .fixed_experts = 2},
    };
    for (int i = 0; i < MK_COUNT(rules); i++) {
        moekit_routing routing = rules[i];
        routing.size = sizeof routing;
        routing.experts = EXPERTS;
        routing.top_k = 5;
        const moekit_layer *layer = layer_with(&routing, on_device(MOEKIT_PRECISION_FAST));
        check_plain(layer, NULL);
        const moekit_resident_rule lossy = {sizeof lossy, 0.7F, 0.19F, 1, 2, resident};
        assert_true(check_rule(layer, lossy, resident, NULL).changed_tokens > 0);
    }
}

static void any_count_of_experts_and_slots_works(void **state) {
    static const int shapes[][2] = {{1, 1}, {17, 17}, {257, 3}, {290, 32}, {530, 300}};
    for (int i = 0; i < MK_COUNT(shapes); i++) {
        moekit_routing routing = {sizeof routing, shapes[i][0], shapes[i][1], .renormalize = true};
        check_rule(layer_with(&routing, on_device(MOEKIT_PRECISION_F32)),
                   moekit_default_resident_rule(), TAKE(bool, routing.experts), NULL);
        check_plain(layer_with(&routing, on_device(MOEKIT_PRECISION_FAST)), NULL);
    }
}

static void token_ids_pick_from_the_table(void **state) {
    static const int32_t table[] = {3, 1, 0, -1, 2, 2};
    int32_t token_ids[TOKENS];
    for (int t = 0; t < TOKENS; t++) token_ids[t] = t % 3;
    moekit_routing routing = {
        sizeof routing, 4, 2, MOEKIT_SCORE_SQRT_SOFTPLUS, .token_experts = table, .vocabulary = 3};
    const moekit_layer *layer = layer_with(&routing, on_device(MOEKIT_PRECISION_FAST));
    check_plain(layer, token_ids);
    check_rule(layer, moekit_default_resident_rule(), TAKE(bool, 4), token_ids);

    token_ids[1] = 3;
    float *x = random_floats(4L * TOKENS, 1);
    REFUSED(moekit_forward(layer, workspace, x, token_ids, TOKENS, x, &failure), "vocabulary");
    moekit_device_call call = {sizeof call, .x = upload(x, 16L * TOKENS),
                               .y = upload(NULL, 16L * TOKENS)};
    call.tokens = 3;
    REFUSED(moekit_device_forward(layer, workspace, &call, &failure), "no token ids");
    call.token_ids = upload(token_ids, sizeof token_ids);
    for (; call.tokens <= TOKENS; call.tokens += TOKENS - 3) {
        OK(moekit_device_forward(layer, workspace, &call, &failure));
        const float *y = download(call.y, 16 * call.tokens);
        for (int i = 0; i < 4 * call.tokens; i++) assert_int_equal(isnan(y[i]) != 0, i / 4 == 1);
    }
}

static void without_a_list_the_devices_experts_are_resident(void **state) {
    enum { EXPERTS = 20 };
    moekit_routing routing = {sizeof routing, EXPERTS, 4, .renormalize = true};
    moekit_options options = on_device(MOEKIT_PRECISION_F32);
    options.device_memory = 30000;
    const moekit_layer *layer = layer_with(&routing, options);
    bool resident[EXPERTS];
    OK(moekit_layer_resident(layer, resident, &failure));
    assert_true(resident[0] && !resident[EXPERTS - 1]);
    moekit_resident_rule rule = {sizeof rule, .bonus = 1.7F};
    assert_true(check_rule(layer, rule, resident, NULL).replaced > 0);
}

int run_routing_tests(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_rule_picks_as_on_the_cpu),
        TEST(the_rarer_rules_pick_as_on_the_cpu),
        TEST(any_count_of_experts_and_slots_works),
        TEST(token_ids_pick_from_the_table),
        TEST(without_a_list_the_devices_experts_are_resident),
    };
    return cmocka_run_group_tests_name("routing", tests, NULL, NULL);
}
