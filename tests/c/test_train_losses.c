/* The router's losses: known values, masks, and gradients against finite differences. */
#include "support.h"

enum { TOKENS = 6, EXPERTS = 5, TOP_K = 2, COUNT = TOKENS * EXPERTS };

enum loss { BALANCE, Z };

static float loss_of(enum loss kind, const float *logits, const float *mask, int64_t tokens,
                     float *dlogits) {
    float loss = NAN;
    OK(kind == Z ? moekit_z_loss(logits, mask, tokens, EXPERTS, 3, &loss, dlogits, &failure)
                 : moekit_balance_loss(logits, NULL, mask, tokens, EXPERTS, TOP_K, 3, &loss,
                                       dlogits, &failure));
    return loss;
}

static void known_values(void **state) {
    /* The probabilities are (3/4, 1/4) and (1/2, 1/2), and the tie goes to the first expert. */
    const float logits[] = {logf(3), 0, 0, 0};
    float got[4];
    OK(moekit_balance_loss(logits, NULL, NULL, 2, 2, 1, 1, &got[0], NULL, &failure));
    OK(moekit_balance_loss(logits, (int32_t[]){1, -1}, NULL, 2, 2, 1, 1, &got[1], NULL, &failure));
    OK(moekit_balance_loss(logits, (int32_t[]){0, 1}, (float[]){3, 1}, 2, 2, 1, 1, &got[2], NULL,
                           &failure));
    OK(moekit_z_loss(logits, NULL, 2, 2, 1, &got[3], NULL, &failure));
    const float want[] = {2 * 5.0F / 8, 2 * 0.5F * 3 / 8, 2 * (0.75F * 11 + 0.25F * 5) / 16,
                          (logf(4) * logf(4) + logf(2) * logf(2)) / 2};
    check_rows("a loss", got, want, 4, 1, 1e-6);
}

static void gradients_are_added_and_match_finite_differences(void **state) {
    const float mask[TOKENS] = {1, 0, 2, 1, 0.5F, 1};
    for (int i = 0; i < 4; i++) {
        const float *used = i / 2 ? mask : NULL;
        float *logits = random_floats(COUNT, 2);
        float *want = random_floats(COUNT, 0.01F);
        float *got = memcpy(TAKE(float, COUNT), want, COUNT * sizeof *want);
        loss_of(i % 2, logits, used, TOKENS, got);
        for (int at = 0; at < COUNT; at++) {
            float was = logits[at];
            for (int side = -1; side <= 1; side += 2) {
                logits[at] = was + (float)side / 128;
                want[at] += (float)side * 64 * 3 * loss_of(i % 2, logits, used, TOKENS, NULL);
            }
            logits[at] = was;
        }
        check_rows("dlogits", got, want, 1, COUNT, 2e-3);
    }
}

static void padding_is_not_read(void **state) {
    for (enum loss kind = BALANCE; kind <= Z; kind++) {
        float *logits = random_floats(COUNT, 100);
        float want[COUNT] = {0};
        float got[COUNT] = {0};
        float loss = loss_of(kind, logits, NULL, TOKENS - 1, want);
        logits[COUNT - 1] = NAN;
        assert_true(loss_of(kind, logits, (float[]){1, 1, 1, 1, 1, 0}, TOKENS, got) == loss);
        assert_true(loss_of(kind, logits, (float[TOKENS]){0}, TOKENS, got) == 0);
        assert_true(loss_of(kind, NULL, NULL, 0, NULL) == 0);
        assert_memory_equal(got, want, sizeof want);
        assert_true(isnan(loss_of(kind, logits, NULL, TOKENS, got)));
    }
}

static void routing_backward_alone_gives_a_known_gradient(void **state) {
    moekit_routing routing = {sizeof routing, .experts = 2, .top_k = 1, .scale = 2};
    float got[] = {1, 1};
    OK(moekit_route_backward(&routing, (float[]){logf(3), 0}, (int32_t[]){0}, (float[]){4}, 1, got,
                             &failure));
    check_rows("dlogits", got, (float[]){1 + 8 * 3.0F / 16, 1 - 8 * 3.0F / 16}, 2, 1, 1e-6);
    REFUSED(moekit_route_backward(&routing, got, (int32_t[]){2}, got, 1, got, &failure),
            "expert 2");
    REFUSED(moekit_route_backward(&routing, got, (int32_t[]){0}, NULL, 1, got, &failure),
            "dweights");
}

static void mistakes_are_refused(void **state) {
    float logits[2] = {0};
    REFUSED(moekit_z_loss(NULL, NULL, 1, 2, 1, NULL, NULL, &failure), "logits is NULL");
    REFUSED(moekit_z_loss(logits, NULL, -1, 2, 1, NULL, NULL, &failure), "tokens");
    REFUSED(moekit_z_loss(logits, NULL, 1, 0, 1, NULL, NULL, &failure), "experts");
    REFUSED(moekit_z_loss(logits, (float[]){-1}, 1, 2, 1, NULL, NULL, &failure), "mask of token 0");
    REFUSED(moekit_balance_loss(logits, NULL, NULL, 1, 2, 3, 1, NULL, NULL, &failure), "per token");
    REFUSED(moekit_balance_loss(logits, (int32_t[]){2}, NULL, 1, 2, 1, 1, NULL, NULL, &failure),
            "expert 2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(known_values),         TEST(gradients_are_added_and_match_finite_differences),
        TEST(padding_is_not_read),  TEST(routing_backward_alone_gives_a_known_gradient),
        TEST(mistakes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
