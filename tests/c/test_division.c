/* Checks how a call's work is divided, by counting. The linker routes every region and parallel
 * loop through this file, which runs each thread's range in turn and counts the weights that the
 * kernels are given. */
#include "layer/layer.h"
#include "support.h"
#include "threads/team.h"
#include <stdio.h>

enum { THREADS = 64 };

static struct loop_count {
    int threads;
    int64_t units, weights, most_weights; /* in all, and of one thread */
} loops[16];
static int region_count, loop_count;
static int64_t weights_multiplied;

// NOLINTBEGIN(bugprone-reserved-identifier)
double __real_mk_team_run(struct mk_team_plan plan, mk_team_lead *lead, void *context);

double __wrap_mk_team_run(struct mk_team_plan plan, mk_team_lead *lead, void *context) {
    region_count++;
    return __real_mk_team_run(plan, lead, context);
}

void __wrap_mk_team_loop(struct mk_team *team, struct mk_parallel_loop loop) {
    struct loop_count count = {loop.threads, .units = loop.units};
    for (int thread = 0; thread < mk_min(loop.threads, loop.units); thread++) {
        int64_t before = weights_multiplied;
        loop.task(loop.context, mk_initial_range(loop.units, loop.threads, thread));
        count.weights += weights_multiplied - before;
        count.most_weights = mk_max(count.most_weights, weights_multiplied - before);
    }
    loops[loop_count++ % MK_COUNT(loops)] = count;
}
// NOLINTEND(bugprone-reserved-identifier)

static void count_panel(const struct mk_packed *w, int64_t panel, const void *const *x,
                        int64_t tokens, mk_panel_sums *sums) {
    weights_multiplied += w->kblocks * MK_KBLOCK * MK_PANEL * tokens;
    memset(sums, 0, tokens * sizeof *sums);
}

/* Its experts are zeros, which are quick to make. */
static moekit_layer *counting_layer(const struct preset *preset) {
    struct preset narrow = *preset;
    narrow.intermediate_size = MK_KBLOCK;
    narrow.shared_intermediate_size = preset->shared_intermediate_size ? MK_KBLOCK : 0;
    struct preset_weights *weights = weights_of(&narrow, "Q4_0");
    const void *zeros =
        take(preset->hidden * mk_max(preset->intermediate_size, preset->shared_intermediate_size));
    moekit_matrix *shared = TAKE(moekit_matrix, 3);
    for (int p = 0; p < 3; p++) {
        for (int64_t e = 0; e <= preset->experts; e++) {
            int64_t intermediate_size =
                e < preset->experts ? preset->intermediate_size : preset->shared_intermediate_size;
            *(e < preset->experts ? &weights->experts[p * preset->experts + e] : &shared[p]) =
                moekit_dense_matrix(MOEKIT_Q4_0,
                                    p == MOEKIT_DOWN ? preset->hidden : intermediate_size,
                                    p == MOEKIT_DOWN ? intermediate_size : preset->hidden, zeros);
        }
    }
    if (preset->shared_intermediate_size) {
        weights->spec.shared_gate = &shared[MOEKIT_GATE];
        weights->spec.shared_up = &shared[MOEKIT_UP];
        weights->spec.shared_down = &shared[MOEKIT_DOWN];
    }
    moekit_layer *layer =
        layer_of(&weights->spec, options_with(MOEKIT_PRECISION_FAST, THREADS, "portable"));
    layer->settings.kernels.floating.run = count_panel;
    for (int i = 0; i < MK_VARIANT_COUNT; i++) layer->settings.kernels.integer[i].run = count_panel;
    return layer;
}

static void count_forward(const moekit_layer *layer, int64_t tokens) {
    float *x = random_floats(tokens * layer->info.hidden, 1);
    OK(moekit_forward(layer, workspace, x, NULL, tokens, x, &failure)); /* loads the experts */
    region_count = loop_count = 0;
    weights_multiplied = 0;
    OK(moekit_forward(layer, workspace, x, NULL, tokens, x, &failure));
}

static void one_token_gives_64_threads_even_work(void **state) {
    const char *const names[] = {"qwen3-30b-a3b", "qwen3-next", "gpt-oss-20b", "deepseek-v4-flash"};
    for (int i = 0; i < MK_COUNT(names); i++) {
        const struct preset *preset = NULL;
        OK(find_preset(names[i], &preset, &failure));
        count_forward(counting_layer(preset), 1);
        assert_int_equal(region_count, 1);
        assert_int_equal(loop_count, 3 + preset->shared_router);
        int64_t shared_out = 0;
        for (const struct loop_count *loop = loops; loop < loops + loop_count; loop++) {
            double most = (double)loop->most_weights * THREADS / (double)loop->weights;
            printf("%s: %" PRId64 " units, and at most %.2f times an even share\n", names[i],
                   loop->units, most);
            assert_true(loop->units >= THREADS && most < 1.1);
            shared_out += loop->weights;
        }
        assert_int_equal(shared_out, weights_multiplied);
    }
}

static const struct preset small = {.hidden = 256,
                                    .intermediate_size = 256,
                                    .experts = 32,
                                    .top_k = 2,
                                    .shared_intermediate_size = 256};

static void a_call_is_one_region_of_a_few_loops(void **state) {
    const moekit_layer *layer =
        layer_of(&weights_of(&small, "Q4_K")->spec, options_with(MOEKIT_PRECISION_FAST, 3, NULL));
    const int64_t tokens[] = {1, 4, 5, 100};
    const int wanted[] = {3, 3, 6, 6};
    for (int i = 0; i < MK_COUNT(tokens); i++) {
        OK(moekit_layer_load(layer, &failure));
        count_forward(layer, tokens[i]);
        assert_int_equal(region_count, 1);
        assert_int_equal(loop_count, wanted[i]);
    }
}

static int begun, ended;
static void begin_kernel(void) { assert_int_equal(begun++, ended); }
static void end_kernel(void) { assert_int_equal(begun, ++ended); }

static void run_when_set_up(const struct mk_packed *w, int64_t panel, const void *const *x,
                            int64_t tokens, mk_panel_sums *sums) {
    assert_int_equal(begun, ended + 1);
    count_panel(w, panel, x, tokens, sums);
}

static void a_kernel_is_set_up_once_for_a_task(void **state) {
    enum { FEW_THREADS = 3, EXPERT_LOOPS = 2 };
    moekit_layer *layer = layer_of(&weights_of(&small, "Q4_K")->spec,
                                   options_with(MOEKIT_PRECISION_FAST, FEW_THREADS, NULL));
    struct mk_cpu_kernel *kernel = &layer->settings.kernels.integer[mk_variant_sub_u4_32];
    *kernel = (struct mk_cpu_kernel){run_when_set_up, kernel->tile, kernel->form,
                                     .begin = begin_kernel, .end = end_kernel};
    float *x = random_floats(small.hidden, 1);
    OK(moekit_forward(layer, workspace, x, NULL, 1, x, &failure));
    assert_int_equal(begun, FEW_THREADS * EXPERT_LOOPS);
    assert_int_equal(ended, begun);
}

static void a_workspace_can_change_the_thread_count(void **state) {
    enum { TOKENS = 8, STREAMS = 2, RANK = 32, KEYS = 200 };
    int64_t intermediate_size = STREAMS * small.hidden;
    moekit_options options = options_with(MOEKIT_PRECISION_FAST, 2, NULL);
    const moekit_layer *layer = layer_of(&weights_of(&small, "Q8_0")->spec, options);
    moekit_residual_spec spec = {sizeof spec,
                                 STREAMS,
                                 MOEKIT_RESIDUAL_GATED,
                                 1e-6F,
                                 matrix_of("F32", 1, intermediate_size),
                                 matrix_of("F32", RANK, intermediate_size),
                                 matrix_of("F32", intermediate_size, RANK),
                                 matrix_of("F32", STREAMS, intermediate_size),
                                 .norm_less_one = true};
    moekit_residual *residual = residual_of(&spec, options);
    float *streams = random_floats(TOKENS * intermediate_size, 1);
    float *gates = random_floats((int64_t)TOKENS * STREAMS, 1);
    moekit_expert_outputs none = moekit_default_expert_outputs();
    moekit_dsa_query query = {sizeof query, random_floats(RANK, 1), 1,
                              RANK,         random_floats(1, 1),    1};
    float *keys = random_floats((int64_t)KEYS * RANK, 1);
    const int counts[] = {3, 0};
    for (int i = 0; i < MK_COUNT(counts); i++) {
        OK(moekit_workspace_set_threads(workspace, counts[i], &failure));
        loop_count = 0;
        OK(moekit_residual_forward(residual, layer, workspace, streams, NULL, TOKENS, &failure));
        OK(moekit_residual_combine(residual, workspace, &none, gates, TOKENS, streams, NULL, NULL,
                                   &failure));
        OK(moekit_dsa_scores(&options, workspace, &query, keys, KEYS, RANK, TAKE(float, KEYS),
                             &failure));
        assert_in_range(loop_count, 1, MK_COUNT(loops));
        for (int k = 0; k < loop_count; k++)
            assert_int_equal(loops[k].threads, counts[i] ? counts[i] : options.threads);
    }
    REFUSED(moekit_workspace_set_threads(workspace, -1, &failure), "threads");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(one_token_gives_64_threads_even_work),
        TEST(a_call_is_one_region_of_a_few_loops),
        TEST(a_kernel_is_set_up_once_for_a_task),
        TEST(a_workspace_can_change_the_thread_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
