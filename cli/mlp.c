#include "mlp.h"

#include "family/catalog.h"
#include "json.h"
#include "mlp/open.h"
#include "outputs.h"
#include "progress.h"
#include "summary.h"
#include <stdlib.h>

static bool is_accepted(const struct arguments *arguments, enum flag flag) {
    const uint64_t taken = BIT(LAYER) | BIT(INPUT) | BIT(OUTPUT) | BIT(EXPERTS_OUT) |
                           BIT(WEIGHTS_OUT) | BIT(PRECISION) | BIT(THREADS) | BIT(ISA) |
                           BIT(TOKEN_IDS); /* which any layer may be given, and most ignore */
    const char *text = arguments->flags[flag];
    return !text || taken >> flag & 1 || (flag == FLAG_DEVICE && !strcmp(text, "cpu")) ||
           (flag == FLAG_QUANTIZE && !arguments->options.quantize);
}

moekit_status check_mlp_flags(const struct arguments *arguments, moekit_error *error) {
    if (arguments->processes->ranks > 1)
        return fail_usage(error,
                          "%s is an MLP model, which runs in one process, not over MPI ranks",
                          arguments->model);
    for (enum flag flag = 0; flag < FLAG_COUNT; flag++)
        if (!is_accepted(arguments, flag))
            return fail_usage(error,
                              "%s is an MLP model, which takes no --%s: it runs alone, on the CPU, "
                              "with all its weights in memory as f32",
                              arguments->model, flag_name(flag));
    return MOEKIT_OK;
}

struct mlp_run {
    moekit_mlp *mlp;
    moekit_mlp_spec spec;
    moekit_workspace *workspace;
    struct mk_npy x;
    struct output outputs[MAX_OUTPUTS];
};

static moekit_status run_chunks(const struct mlp_run *run, int64_t tokens, moekit_error *error) {
    enum { CHUNK = 2048 };
    const moekit_mlp_spec *spec = &run->spec;
    const struct output *outputs = run->outputs;
    for (int64_t first = 0; first < tokens; first += CHUNK) {
        progress_show("tokens", first, tokens);
        int64_t count = mk_min(CHUNK, tokens - first);
        const float *x = (const float *)run->x.data + first * spec->input;
        float *y = (float *)outputs[OUTPUT_Y].array.data + first * spec->output;
        int32_t *ids = (int32_t *)outputs[OUTPUT_IDS].array.data + first * spec->top_k;
        float *weights = (float *)outputs[OUTPUT_WEIGHTS].array.data + first * spec->top_k;
        MK_TRY(moekit_mlp_forward(run->mlp, run->workspace, x, count, y, NULL, error));
        if (outputs[OUTPUT_IDS].path || outputs[OUTPUT_WEIGHTS].path)
            MK_TRY(moekit_mlp_route(run->mlp, run->workspace, x, count, ids, weights, error));
    }
    progress_clear();
    return MOEKIT_OK;
}

static moekit_status run_model(struct mlp_run *run, const struct arguments *arguments,
                               moekit_error *error) {
    if (arguments->layer != 0)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "%s: layer %" PRId64 " is out of range: an MLP model has only layer 0",
                       arguments->model, arguments->layer);
    MK_TRY(moekit_mlp_open(arguments->model, &arguments->options, &run->mlp, error));
    moekit_mlp_describe(run->mlp, &run->spec);
    MK_TRY(moekit_workspace_create(&run->workspace, error));
    MK_TRY(read_rows(arguments->flags[FLAG_INPUT], MK_NPY_FLOAT32, run->spec.input,
                     "the model's input_size", &run->x, error));
    MK_TRY(check_outputs(run->outputs, error));
    int64_t tokens = run->x.count / run->spec.input;
    struct mk_npy *y = &run->outputs[OUTPUT_Y].array;
    *y = run->x;
    y->shape[y->ndim - 1] = run->spec.output;
    MK_TRY(allocate_array(y, error));
    MK_TRY(allocate_routing(run->outputs, tokens, run->spec.top_k, error));
    MK_TRY(run_chunks(run, tokens, error));
    return write_outputs(run->outputs, NULL, error);
}

moekit_status run_mlp(const struct arguments *arguments, moekit_error *error) {
    struct mlp_run run = {.spec = moekit_default_mlp_spec()};
    name_outputs(run.outputs, arguments);
    moekit_status status = run_model(&run, arguments, error);
    for (int i = 0; i < MAX_OUTPUTS; i++) free(run.outputs[i].array.data);
    free(run.x.data);
    moekit_workspace_free(run.workspace);
    moekit_mlp_free(run.mlp);
    return status;
}

static int64_t floats_per_token(const moekit_mlp_spec *spec) {
    return mk_mlp_floats(spec) - (spec->experts - spec->top_k) * mk_mlp_expert_floats(spec);
}

static void print_text(const moekit_mlp_spec *spec, int64_t bytes) {
    printf(MK_MLP_MODEL_TYPE " (safetensors): an MLP model, which 'run' takes as layer 0\n");
    printf("  routing  %" PRId64 " of %" PRId64 " by softmax%s\n", spec->top_k, spec->experts,
           spec->renormalize ? ", renormalised" : "");
    printf("  experts  %" PRId64 " inputs, %" PRId64 " x (linear to %" PRId64
           ", LayerNorm, GELU), linear to %" PRId64 "\n",
           spec->input, mk_mlp_last(spec), spec->hidden, spec->output);
    printf("  weights  %" PRId64 " parameters in %s, of which a token uses %" PRId64 "\n",
           mk_mlp_floats(spec), bytes_text(bytes).text, floats_per_token(spec));
}

static void print_as_json(const moekit_mlp_spec *spec, int64_t bytes) {
    json_object *object = json_object_new_object();
    put_text(object, "family", MK_MLP_MODEL_TYPE);
    put_text(object, "container", "safetensors");
    put_integer(object, "layer_count", 1);
    put_integer(object, "bytes", bytes);
    put_integer(object, "parameters", mk_mlp_floats(spec));
    put_integer(object, "parameters_per_token", floats_per_token(spec));
    put_integer(object, "input", spec->input);
    put_integer(object, "hidden", spec->hidden);
    put_integer(object, "output", spec->output);
    put_integer(object, "hidden_layers", spec->hidden_layers);
    put_integer(object, "experts", spec->experts);
    put_integer(object, "experts_per_token", spec->top_k);
    put_bool(object, "renormalize", spec->renormalize);
    put_real(object, "epsilon", spec->epsilon);
    print_json(object);
}

moekit_status inspect_mlp(const struct arguments *arguments, moekit_error *error) {
    moekit_mlp_spec spec;
    int64_t bytes = 0;
    MK_TRY(mk_mlp_survey(arguments->model, &spec, &bytes, error));
    if (arguments->flags[FLAG_JSON]) print_as_json(&spec, bytes);
    else print_text(&spec, bytes);
    return MOEKIT_OK;
}
