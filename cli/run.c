#include "base/numbers.h"
#include "caching.h"
#include "device.h"
#include "job.h"
#include "layer/layer.h"
#include "mlp.h"
#include "mlp/open.h"
#include "os/clock.h"
#include "os/process.h"
#include "outputs.h"
#include "progress.h"
#include "summary.h"
#include <moekit/residual.h>
#include <stdlib.h>

struct run {
    struct caching caching;
    struct job job;
    struct output outputs[MAX_OUTPUTS];
    moekit_residual *residual; /* with --residual; then also a chunk of: */
    struct mk_npy inputs, gates;
};

/* The result replaces the input. */
static moekit_status run_chunk(struct run *run, int64_t first, int64_t tokens,
                               moekit_error *error) {
    const struct job *job = &run->job;
    int64_t top_k = job->info.top_k;
    float *rows = (float *)job->x.data + first * job->input_size;
    float *x = run->residual ? run->inputs.data : rows;
    const int32_t *token_ids = job->token_ids.data;
    int32_t *ids = (int32_t *)run->outputs[OUTPUT_IDS].array.data + first * top_k;
    float *weights = (float *)run->outputs[OUTPUT_WEIGHTS].array.data + first * top_k;
    if (job->layer->offloaded) {
        moekit_device_call call =
            mk_host_call(rows, token_ids ? token_ids + first : NULL, tokens, rows);
        call.ids = mk_host_array(ids);
        call.weights = mk_host_array(weights);
        call.residual = run->residual;
        return caching_forward(&run->caching, job->layer, job->workspace, call,
                               job->tokens - first - tokens, error);
    }
    if (run->residual)
        MK_TRY(moekit_residual_read(run->residual, job->workspace, rows, NULL, tokens, x,
                                    run->gates.data, error));
    MK_TRY(caching_route(&run->caching, job->layer, job->workspace, x,
                         token_ids ? token_ids + first : NULL, tokens, job->tokens - first - tokens,
                         ids, weights, error));
    MK_TRY(run->caching.processes->experts(job->layer, job->workspace, MOEKIT_ALL_EXPERTS, x,
                                           tokens, ids, weights, top_k, x, error));
    if (!run->residual) return MOEKIT_OK;
    return moekit_residual_write(run->residual, x, run->gates.data, tokens, rows, error);
}

static moekit_status open_residual(struct run *run, const struct arguments *arguments,
                                   int64_t *columns, moekit_error *error) {
    moekit_options options = arguments->options;
    options.threads = run->job.layer->settings.threads; /* a rank's share of the CPUs */
    MK_TRY(
        moekit_model_residual(run->job.model, arguments->layer, &options, &run->residual, error));
    moekit_residual_info info = moekit_default_residual_info();
    moekit_residual_describe(run->residual, &info);
    *columns = info.streams * info.hidden;
    run->inputs = (struct mk_npy){.ndim = 2, .shape = {0, info.hidden}};
    run->gates = (struct mk_npy){.ndim = 2, .shape = {0, info.gates}};
    return MOEKIT_OK;
}

static moekit_status run_chunks(struct run *run, moekit_error *error) {
    const struct job *job = &run->job;
    int64_t most = mk_layer_chunk(job->layer, job->tokens, job->info.hidden);
    if (run->residual) {
        run->inputs.shape[0] = run->gates.shape[0] = most;
        MK_TRY(allocate_array(&run->inputs, error));
        MK_TRY(allocate_array(&run->gates, error));
    }
    /* To show progress on a terminal, chunks start small and grow while they are quick. Not with a
     * cache or a resident rule, where their size changes what is read, and so what is resident. */
    bool plain = !moekit_layer_cache(job->layer) && !caching_has_rule(&run->caching);
    plain &= !job->layer->offloaded; /* nor on a device, where it picks the kernels */
    int64_t chunk = plain && mk_is_terminal(stderr) ? 1 : most;
    for (int64_t done = 0; done < job->tokens;) {
        progress_show("tokens", done, job->tokens);
        double start = mk_seconds_now();
        MK_TRY(run_chunk(run, done, mk_min(chunk, job->tokens - done), error));
        MK_TRY(caching_call_finished(&run->caching, error));
        done += chunk;
        if (mk_seconds_now() - start < 2) chunk = mk_min(2 * chunk, most);
    }
    progress_clear();
    return MOEKIT_OK;
}

static void print_run_counters(const struct run *run) {
    const struct process_group *processes = run->caching.processes;
    struct summed_counters totals = processes->count(run->job.layer);
    print_counters(stderr, &totals.cache);
    if (processes->ranks > 1)
        fprintf(stderr, "ranks: %d, which sent %" PRId64 " bytes for %" PRId64 " tokens\n",
                processes->ranks, totals.bytes_sent, totals.tokens);
    print_device_counters(stderr, run->caching.options.device);
    print_device_cache_counters(stderr, run->caching.options.device_cache);
    if (caching_has_rule(&run->caching)) print_routing_stats(stderr, &run->caching.routing_stats);
}

static moekit_status run_job(struct run *run, const struct arguments *arguments,
                             moekit_error *error) {
    struct job *job = &run->job;
    struct output *outputs = run->outputs;
    MK_TRY(caching_open(&run->caching, arguments, error));
    MK_TRY(job_open_layer(job, arguments->processes, arguments, &run->caching.options, error));
    MK_TRY(caching_read_resident(&run->caching, arguments, job->info.experts, error));
    int64_t columns = job->info.hidden;
    if (arguments->flags[FLAG_RESIDUAL]) MK_TRY(open_residual(run, arguments, &columns, error));
    MK_TRY(job_read_input(job, arguments, columns, error));
    MK_TRY(check_outputs(outputs, error));
    outputs[OUTPUT_Y].array = job->x;
    MK_TRY(allocate_routing(outputs, job->tokens, job->info.top_k, error));
    MK_TRY(run_chunks(run, error));
    if (arguments->flags[FLAG_COUNTERS]) print_run_counters(run);
    return write_outputs(outputs, run->caching.options.cache, error);
}

static moekit_status execute(const struct arguments *arguments, moekit_error *error) {
    if (mk_mlp_is_at(arguments->model)) return run_mlp(arguments, error);
    struct run run = {0};
    name_outputs(run.outputs, arguments);
    moekit_status status = run_job(&run, arguments, error);
    free(run.outputs[OUTPUT_IDS].array.data);
    free(run.outputs[OUTPUT_WEIGHTS].array.data);
    free(run.inputs.data);
    free(run.gates.data);
    moekit_residual_free(run.residual);
    job_close(&run.job);
    caching_close(&run.caching);
    return status;
}

static moekit_status check_usage(const struct arguments *arguments, moekit_error *error) {
    if (mk_mlp_is_at(arguments->model)) return check_mlp_flags(arguments, error);
    return check_caching_flags(arguments, error);
}

const struct command run_command = {
    .name = "run",
    .usage = "MODEL --layer N --input X.npy --output Y.npy [options]",
    .summary = "push activations through one MoE layer",
    .details =
        "Pushes activations through one MoE layer: router, experts, shared expert and their\n"
        "weighted sum. Only the experts that the input needs are read. A run that fails\n"
        "writes nothing. Under mpirun the experts are spread over the ranks.\n"
        "A saved MLP model is layer 0, and gives an output of its own size.",
    .required = BIT(LAYER) | BIT(INPUT) | BIT(OUTPUT),
    .optional = BIT(EXPERTS_OUT) | BIT(WEIGHTS_OUT) | BIT(TOKEN_IDS) | BIT(RESIDUAL) |
                BIT(COUNTERS) | CACHE_FLAGS | RULE_FLAGS | COMPUTE_FLAGS,
    .check = check_usage,
    .run = execute,
};
