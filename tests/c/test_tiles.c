/* AMX beside a host that uses it too, and on a system that refuses it. */
#include "kernels/cpu.h"
#include "kernels/x86/tiles.h"
#include "support.h"
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 2, TOKENS = 61 };

static bool has_amx(void) { return mk_cpu_features() & MK_CPU_AMX && mk_may_use_amx(); }

/* The stack has room for a signal's frame, but not for one with tiles, so the system refuses them.
 * It would not, had choosing the default already asked. Returns an exit status. */
static int choose_with_small_signal_stack(void) {
    static uint8_t stack[8192];
    struct mk_kernels kernels;
    if (mk_kernels_init(&kernels, NULL, NULL, NULL)) return 1;
    if (sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL)) return 2;
    for (int i = 0; moekit_isa_name(i); i++)
        if (!strcmp(moekit_isa_name(i), "amx")) return 3;
    if (mk_kernels_init(&kernels, "amx", NULL, NULL) != MOEKIT_ERR_UNSUPPORTED) return 4;
    return mk_kernels_init(&kernels, NULL, NULL, NULL) ? 5 : 0;
}

/* This comes first, because a process asks only once, and its children inherit the answer. */
static void a_refusal_leaves_the_other_levels(void **state) {
    int status = 0;
    pid_t child = fork();
    if (child == 0) _exit(choose_with_small_signal_stack());
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

/* Runs the layer with `host` loaded in every thread, which must then still have it. */
static void forward_beside(const struct mk_tile_config *host, const moekit_layer *layer,
                           const float *x, float *y) {
    int changed = 0;
#pragma omp parallel num_threads(THREADS)
    MK_LOAD_CONFIG(host);
    OK(moekit_forward(layer, workspace, x, NULL, TOKENS, y, &failure));
#pragma omp parallel num_threads(THREADS) reduction(+ : changed)
    {
        struct mk_tile_config left;
        MK_STORE_CONFIG(&left);
        changed += memcmp(&left, host, sizeof left) != 0;
    }
    assert_int_equal(changed, 0);
}

static void a_host_and_the_kernels_keep_their_configurations(void **state) {
    static const char *const formats[] = {"Q4_K", "Q8_0", "BF16"};
    static const struct mk_tile_config unused = {0};
    static const struct mk_tile_config hosts = {1, .row_bytes = {64, 32, 4}, .rows = {8, 16, 1}};
    if (!has_amx()) skip();
    struct preset preset = {.hidden = 256, .intermediate_size = 256, .experts = 2, .top_k = 2};
    float *x = random_floats(TOKENS * preset.hidden, 1);
    float *alone = TAKE(float, TOKENS *preset.hidden);
    float *beside = TAKE(float, TOKENS *preset.hidden);
    for (int i = 0; i < MK_COUNT(formats); i++) {
        moekit_layer *layer = layer_of(&weights_of(&preset, formats[i])->spec,
                                       options_with(MOEKIT_PRECISION_FAST, THREADS, "amx"));
        forward_beside(&unused, layer, x, alone);
        forward_beside(&hosts, layer, x, beside);
        assert_memory_equal(alone, beside, TOKENS * preset.hidden * sizeof(float));
    }
}

/* The tiles take the whole batch, whose rows are gathered. Vectors take a lone token's integers. */
static void a_token_has_the_same_bits_in_any_batch(void **state) {
    static const char *const formats[] = {"Q4_K", "Q6_K", "IQ2_XXS", "MXFP4", "fp8-block"};
    if (!has_amx()) skip();
    struct preset preset = {.hidden = 256, .intermediate_size = 256, .experts = 3, .top_k = 2};
    float *x = random_floats(TOKENS * preset.hidden, 1);
    float *all = TAKE(float, TOKENS *preset.hidden);
    float *one = TAKE(float, preset.hidden);
    for (int i = 0; i < MK_COUNT(formats); i++) {
        moekit_layer *layer = layer_of(&weights_of(&preset, formats[i])->spec,
                                       options_with(MOEKIT_PRECISION_FAST, THREADS, "amx"));
        OK(moekit_forward(layer, workspace, x, NULL, TOKENS, all, &failure));
        for (int64_t t = 0; t < TOKENS; t += 10) {
            OK(moekit_forward(layer, workspace, x + t * preset.hidden, NULL, 1, one, &failure));
            assert_memory_equal(one, all + t * preset.hidden, preset.hidden * sizeof(float));
        }
    }
}

static void the_default_is_listed_last_and_is_not_amx(void **state) {
    struct mk_kernels kernels;
    const char *chosen = NULL;
    int count = 0;
    OK(mk_kernels_init(&kernels, NULL, &chosen, &failure));
    while (moekit_isa_name(count)) count++;
    assert_string_equal(chosen, moekit_isa_name(count - 1));
    assert_string_not_equal(chosen, "amx");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_refusal_leaves_the_other_levels),
        TEST(the_default_is_listed_last_and_is_not_amx),
        TEST(a_token_has_the_same_bits_in_any_batch),
        TEST(a_host_and_the_kernels_keep_their_configurations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
