/* Routing that favours resident experts, on cases worked out by hand. */
#include "disk_model.h"

enum { EXPERTS = 6, TOP_K = 3 };

static const float probabilities[EXPERTS] = {0.4F, 0.25F, 0.15F, 0.1F, 0.06F, 0.04F};

struct routed {
    int32_t ids[2 * TOP_K];
    float weights[2 * TOP_K];
    moekit_routing_stats routing_stats;
};

static moekit_routing softmax_routing(void) {
    return (moekit_routing){sizeof(moekit_routing), EXPERTS, TOP_K, .renormalize = true};
}

/* Two equal tokens, whose softmax is `probabilities`. */
static struct routed route(moekit_routing routing, moekit_resident_rule rule) {
    float logits[2 * EXPERTS];
    for (int i = 0; i < 2 * EXPERTS; i++) logits[i] = logf(probabilities[i % EXPERTS]);
    struct routed routed = {.routing_stats = moekit_default_routing_stats()};
    rule.size = sizeof rule;
    OK(moekit_route_logits_resident(&routing, workspace, &rule, logits, (int32_t[2]){0}, 2,
                                    routed.ids, routed.weights, &routed.routing_stats, &failure));
    return routed;
}

static void check_token(struct routed routed, int token, const int32_t *ids, const float *weights) {
    assert_memory_equal(routed.ids + token * TOP_K, ids, TOP_K * sizeof *ids);
    check_rows("weights", routed.weights + token * TOP_K, weights, 1, TOP_K, 1e-6);
}

static const bool last_two[EXPERTS] = {[4] = true, [5] = true};

static void a_bonus_changes_the_choice_but_not_the_weights(void **state) {
    moekit_resident_rule rule = {.bonus = logf(5), .protect = 1, .exact_tail = 1, last_two};
    moekit_routing routing = softmax_routing();
    for (int i = 0; i < 2; i++, routing.score = MOEKIT_SCORE_WINNERS_SOFTMAX) {
        struct routed routed = route(routing, rule);
        check_token(routed, 0, (int32_t[]){0, 4, 1}, (float[]){40 / 71.F, 6 / 71.F, 25 / 71.F});
        check_token(routed, 1, (int32_t[]){0, 1, 2}, (float[]){0.5F, 0.3125F, 0.1875F});
        moekit_routing_stats d = routed.routing_stats;
        assert_true(d.tokens == 2 && d.changed_tokens == 1 && d.picks == 6);
        assert_true(d.replaced == 1 && d.skipped == 0 && fabs(d.lost_weight - 0.1875) < 1e-6);
    }
    rule.bonus = INFINITY;
    assert_memory_equal(route(softmax_routing(), rule).ids, ((int32_t[]){0, 4, 5}), 3 * 4);
    rule.protect = TOP_K + 1;
    assert_int_equal(route(softmax_routing(), rule).routing_stats.changed_tokens, 0);
}

static void a_bonus_helps_a_negative_score_and_respects_groups(void **state) {
    moekit_routing routing = softmax_routing();
    routing.correction_bias = (float[]){-1, -1, -1, -1, -1, -1};
    moekit_resident_rule rule = {.bonus = logf(5), .protect = 1, .resident = last_two};
    assert_memory_equal(route(routing, rule).ids, ((int32_t[]){0, 4, 1}), 3 * 4);
    routing.groups = 3;
    routing.groups_used = 2;
    rule.resident = (bool[EXPERTS]){[3] = true, [4] = true};
    assert_memory_equal(route(routing, rule).ids, ((int32_t[]){0, 3, 1}), 3 * 4);
}

static void skipping_keeps_the_total_weight(void **state) {
    moekit_routing routing = softmax_routing();
    routing.scale = 2;
    moekit_resident_rule rule = {.skip_below = 0.4F, .protect = 1, .resident = last_two};
    struct routed routed = route(routing, rule);
    check_token(routed, 0, (int32_t[]){0, -1, -1}, (float[]){2, 0, 0});
    assert_int_equal(routed.routing_stats.skipped, 4);
    rule.resident = (bool[EXPERTS]){[2] = true};
    routing.renormalize = false;
    check_token(route(routing, rule), 0, (int32_t[]){0, -1, 2},
                (float[]){1.6F * 40 / 55, 0, 1.6F * 15 / 55});
    rule = (moekit_resident_rule){.skip_below = 1, .resident = last_two};
    routed = route(routing, rule);
    assert_memory_equal(routed.weights, (float[TOP_K]){0}, sizeof(float[TOP_K]));
}

static void experts_by_token_id_can_be_skipped_but_not_replaced(void **state) {
    moekit_routing routing = softmax_routing();
    routing.token_experts = (int32_t[]){1, -1, 3};
    routing.vocabulary = 1;
    moekit_resident_rule rule = {.bonus = 9, .skip_below = 0.5F, .resident = last_two};
    struct routed routed = route(routing, rule);
    check_token(routed, 0, (int32_t[]){1, -1, -1}, (float[]){1, 0, 0});
    assert_true(routed.routing_stats.picks == 4 && routed.routing_stats.replaced == 0);
}

static void without_a_list_the_cache_says_what_is_resident(void **state) {
    enum { TOKENS = 2100 };
    struct disk_model *model = disk_model_of(false, MOEKIT_PRECISION_FAST);
    const moekit_layer *layer = cached_layer(model, 0, cache_of(5 * buffer_bytes(model)), 2);
    OK(use_experts(layer, (int32_t[]){1, 6, 8}, 3));
    moekit_resident_rule rule = moekit_default_resident_rule();
    float *x = random_floats(TOKENS * DISK_HIDDEN, 1);
    x[0] = NAN;
    int32_t *ids = TAKE(int32_t, TOKENS * DISK_TOP_K);
    int32_t *plain = TAKE(int32_t, TOKENS * DISK_TOP_K);
    float *weights = TAKE(float, TOKENS *DISK_TOP_K);
    OK(moekit_route(layer, workspace, x, NULL, TOKENS, plain, weights, &failure));
    OK(moekit_route_resident(layer, workspace, &rule, x, NULL, TOKENS, ids, weights, NULL,
                             &failure));
    assert_memory_equal(ids, plain, TOKENS * DISK_TOP_K * sizeof *ids);
    rule = (moekit_resident_rule){sizeof rule, .bonus = 40, .exact_tail = 100};
    OK(moekit_route_resident(layer, workspace, &rule, x, NULL, TOKENS, ids, weights, NULL,
                             &failure));
    for (int i = 0; i < DISK_TOP_K; i++) assert_in_range(ids[i], 0, DISK_EXPERTS - 1);
    for (int i = DISK_TOP_K; i < TOKENS * DISK_TOP_K; i++)
        assert_true(i / DISK_TOP_K < TOKENS - 100 ? ids[i] == 1 || ids[i] == 6 || ids[i] == 8
                                                  : ids[i] == plain[i]);
}

static void a_rule_that_cannot_be_followed_is_refused(void **state) {
    const struct {
        moekit_resident_rule rule;
        const char *phrase;
    } cases[] = {{{.bonus = -1}, "bonus"},           {{.bonus = NAN}, "bonus"},
                 {{.skip_below = 2}, "skip_below"},  {{.protect = -1}, "protect"},
                 {{.exact_tail = -1}, "exact_tail"}, {{.bonus = 1}, "what is resident"}};
    moekit_routing routing = softmax_routing();
    struct routed routed;
    for (int i = 0; i < MK_COUNT(cases); i++) {
        moekit_resident_rule rule = cases[i].rule;
        rule.size = sizeof rule;
        REFUSED(moekit_route_logits_resident(&routing, workspace, &rule, probabilities, NULL, 1,
                                             routed.ids, routed.weights, NULL, &failure),
                cases[i].phrase);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_bonus_changes_the_choice_but_not_the_weights),
        TEST(a_bonus_helps_a_negative_score_and_respects_groups),
        TEST(skipping_keeps_the_total_weight),
        TEST(experts_by_token_id_can_be_skipped_but_not_replaced),
        TEST(without_a_list_the_cache_says_what_is_resident),
        TEST(a_rule_that_cannot_be_followed_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
