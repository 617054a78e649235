/* Times the gated residual's fused forms beside their separate steps, on qwen4_exp's shape at 512
 * tokens. Prints a Markdown table. */
#include "residual/residual.h"
#include "bench/synthetic.h"
#include "duel.h"
#include "threads/parallel.h"

#include <stdio.h>

enum {
    TOKENS = 512,
    STREAMS = 4,
    HIDDEN = 2560,
    WIDTH = STREAMS * HIDDEN,
    RANK = 320,
    TOP_K = 10,
    EXPERTS = 512
};
enum { REQUESTS = TOKENS * TOP_K, ALL_REQUESTS = TOP_K + 1 };

static moekit_workspace *workspace;
static moekit_residual *fused, *stepwise;
static uint64_t state;

/* The shared expert's rows follow the routed ones, so that the separate combine can take it as one
 * more slot and need no pass of its own. */
static struct {
    float streams[TOKENS * WIDTH], normed[TOKENS * WIDTH], next_weight[WIDTH];
    float x[TOKENS * HIDDEN], gates[TOKENS * STREAMS];
    float rows[(REQUESTS + TOKENS) * HIDDEN], weights[TOKENS * ALL_REQUESTS];
    int64_t positions[TOKENS * ALL_REQUESTS];
} data;

static void fresh_streams(void *unused) {
    (void)unused;
    fill_random(&state, 1, data.streams, MK_COUNT(data.streams));
}

static moekit_status read_step(void *residual, moekit_error *error) {
    return moekit_residual_read(residual, workspace, data.streams, NULL, TOKENS, data.x, data.gates,
                                error);
}

static moekit_status write_fused(void *residual, moekit_error *error) {
    moekit_expert_outputs outputs = {sizeof outputs, data.rows,      REQUESTS + TOKENS,
                                     ALL_REQUESTS,   data.positions, .weights = data.weights};
    return moekit_residual_combine(residual, workspace, &outputs, data.gates, TOKENS, data.streams,
                                   data.next_weight, data.normed, error);
}

/* moekit_combine() works on the calling thread, so an engine would share out its tokens. */
static moekit_status combine_tokens(const void *unused, struct mk_range tokens,
                                    moekit_error *error) {
    (void)unused;
    return moekit_combine(data.rows, REQUESTS + TOKENS, HIDDEN,
                          data.positions + tokens.begin * ALL_REQUESTS,
                          data.weights + tokens.begin * ALL_REQUESTS, tokens.end - tokens.begin,
                          ALL_REQUESTS, data.x + tokens.begin * HIDDEN, error);
}

static moekit_status write_stepwise(void *residual, moekit_error *error) {
    MK_TRY(mk_parallel_try(mk_default_threads(), TOKENS, combine_tokens, NULL, error));
    MK_TRY(moekit_residual_write(residual, data.x, data.gates, TOKENS, data.streams, error));
    return moekit_residual_norm(residual, data.streams, data.next_weight, TOKENS, data.normed,
                                error);
}

static moekit_status both(void *residual, moekit_error *error) {
    MK_TRY(read_step(residual, error));
    return (residual == fused ? write_fused : write_stepwise)(residual, error);
}

static moekit_status make_residuals(moekit_error *error) {
    static const int64_t shapes[4][2] = {
        {1, WIDTH}, {RANK, WIDTH}, {WIDTH, RANK}, {STREAMS, WIDTH}};
    moekit_matrix m[4] = {0};
    moekit_residual_spec spec = {sizeof spec, STREAMS, MOEKIT_RESIDUAL_GATED, 1e-6F, &m[0], &m[1],
                                 &m[2],       &m[3],   .norm_less_one = true};
    moekit_status status = MOEKIT_OK;
    for (int i = 0; i < 4 && status == MOEKIT_OK; i++)
        status = random_matrix(&(struct recipe){.weights = MOEKIT_BF16}, shapes[i][0], shapes[i][1],
                               &state, &m[i], error);
    if (status == MOEKIT_OK) status = moekit_residual_create(&spec, NULL, &fused, error);
    if (status == MOEKIT_OK) status = moekit_residual_create(&spec, NULL, &stepwise, error);
    if (status == MOEKIT_OK) stepwise->rule = &mk_gated_stepwise_rule;
    for (int i = 0; i < 4; i++) free_random_matrix(&m[i]);
    return status;
}

static moekit_status make_expert_outputs(moekit_error *error) {
    static int32_t ids[TOKENS * ALL_REQUESTS];
    static int64_t requests[TOKENS * ALL_REQUESTS];
    static int64_t offsets[EXPERTS + 2];
    for (int i = 0; i < MK_COUNT(ids); i++)
        ids[i] = i % ALL_REQUESTS == TOP_K ? EXPERTS : (int32_t)(mk_random_bits(&state) % EXPERTS);
    fill_random(&state, 1, data.rows, MK_COUNT(data.rows));
    fill_random(&state, 0.1F, data.weights, MK_COUNT(data.weights));
    fill_random(&state, 1, data.next_weight, WIDTH);
    return moekit_sort(ids, TOKENS, ALL_REQUESTS, EXPERTS + 1, offsets, requests, data.positions,
                       error);
}

typedef moekit_status step(void *residual, moekit_error *error);

static moekit_status compare(const char *name, step *fused_step, step *separate_step,
                             moekit_error *error) {
    struct timed_call calls[] = {{fused, fresh_streams, fused_step},
                                 {stepwise, fresh_streams, separate_step}};
    struct standing standings[2];
    MK_TRY(take_turns(calls, 2, MOST_ROUNDS, standings, error));
    printf("| %s | %s | %s | **%.2f** |\n", name, milliseconds(standings[1]).text,
           milliseconds(standings[0]).text, standings[1].ratio);
    return MOEKIT_OK;
}

static moekit_status run(moekit_error *error) {
    MK_TRY(moekit_workspace_create(&workspace, error));
    MK_TRY(make_residuals(error));
    MK_TRY(make_expert_outputs(error));
    printf("| step | separate, ms | fused, ms | ratio |\n|---|---|---|---|\n");
    MK_TRY(compare("read", read_step, read_step, error));
    MK_TRY(compare("combine, write and next norm", write_fused, write_stepwise, error));
    return compare("both", both, both, error);
}

int main(void) {
    moekit_error error;
    return finish(run(&error), &error);
}
