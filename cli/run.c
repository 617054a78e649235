#include "base/numbers.h"
#include "job.h"
#include "outputs.h"
#include "progress.h"
#include <stdlib.h>

enum { CHUNK_TOKENS = 2048 };
enum { OUTPUT_Y, OUTPUT_IDS, OUTPUT_WEIGHTS };

/* The result replaces the input. */
static moekit_status run_chunk(const struct job *job, int64_t first, int64_t tokens,
                               const struct output *outputs, moekit_error *error) {
    int64_t slots = job->info.slots;
    float *x = (float *)job->x.data + first * job->width;
    const int32_t *token_ids = job->token_ids.data;
    int32_t *ids = (int32_t *)outputs[OUTPUT_IDS].array.data + first * slots;
    float *weights = (float *)outputs[OUTPUT_WEIGHTS].array.data + first * slots;
    MK_TRY(moekit_route(job->layer, job->workspace, x, token_ids ? token_ids + first : NULL, tokens,
                        ids, weights, error));
    return moekit_experts(job->layer, job->workspace, MOEKIT_ALL_EXPERTS, x, tokens, ids, weights,
                          slots, x, error);
}

static moekit_status run_job(struct job *job, const struct arguments *arguments,
                             struct output *outputs, moekit_error *error) {
    MK_TRY(job_open_layer(job, arguments, &arguments->options, error));
    MK_TRY(job_read_input(job, arguments, job->info.hidden, error));
    MK_TRY(check_outputs(outputs, error));
    outputs[OUTPUT_Y].array = job->x;
    for (int i = OUTPUT_IDS; i <= OUTPUT_WEIGHTS; i++) {
        outputs[i].array = (struct mk_npy){.kind = i == OUTPUT_IDS ? MK_NPY_INT32 : MK_NPY_FLOAT32,
                                           .rank = 2,
                                           .shape = {job->tokens, job->info.slots}};
        MK_TRY(allocate_array(&outputs[i].array, error));
    }
    for (int64_t done = 0; done < job->tokens; done += CHUNK_TOKENS) {
        progress_show("tokens", done, job->tokens);
        MK_TRY(run_chunk(job, done, mk_min(CHUNK_TOKENS, job->tokens - done), outputs, error));
    }
    progress_clear();
    return write_outputs(outputs, error);
}

static moekit_status run(const struct arguments *arguments, moekit_error *error) {
    struct output outputs[MAX_OUTPUTS] = {
        [OUTPUT_Y].path = arguments->flags[FLAG_OUTPUT],
        [OUTPUT_IDS].path = arguments->flags[FLAG_EXPERTS_OUT],
        [OUTPUT_WEIGHTS].path = arguments->flags[FLAG_WEIGHTS_OUT],
    };
    struct job job;
    moekit_status status = run_job(&job, arguments, outputs, error);
    free(outputs[OUTPUT_IDS].array.data);
    free(outputs[OUTPUT_WEIGHTS].array.data);
    job_close(&job);
    return status;
}

const struct command run_command = {
    .name = "run",
    .usage = "MODEL --layer N --input X.npy --output Y.npy [options]",
    .summary = "push activations through one MoE layer",
    .details =
        "Pushes activations through one MoE layer: router, experts, shared expert and their\n"
        "weighted sum. Only the experts that the input needs are read. A run that fails\n"
        "writes nothing.",
    .required = BIT(LAYER) | BIT(INPUT) | BIT(OUTPUT),
    .optional = BIT(EXPERTS_OUT) | BIT(WEIGHTS_OUT) | BIT(TOKEN_IDS) | ENGINE_FLAGS,
    .run = run,
};
