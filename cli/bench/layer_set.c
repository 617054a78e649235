#include "bench/layer_set.h"

#include "base/numbers.h"
#include "bench/ceilings.h"
#include "device.h"
#include "json.h"
#include "layer/layer.h"
#include "model.h"
#include "os/system.h"
#include "progress.h"
#include "summary.h"

moekit_status find_preset_and_recipe(const struct arguments *arguments,
                                     const struct preset **preset, struct recipe *recipe,
                                     moekit_error *error) {
    MK_TRY(find_preset(arguments->flags[FLAG_PRESET], preset, error));
    const char *format = arguments->flags[FLAG_FORMAT];
    return find_recipe(format ? format : (*preset)->format, recipe, error);
}

static moekit_status make_layer(const struct layer_set *set, const struct process_group *processes,
                                int64_t index, const moekit_options *options, moekit_layer **layer,
                                moekit_error *error) {
    if (set->model) return processes->model_layer(set->model, index, options, layer, error);
    moekit_layer_spec spec = set->preset.spec;
    spec.index = index;
    return processes->layer_create(&spec, options, layer, error);
}

moekit_status layer_set_first_layer(const struct layer_set *set, const moekit_options *options,
                                    moekit_layer **layer, moekit_error *error) {
    return make_layer(set, &single_process, set->first_index, options, layer, error);
}

static moekit_status add_layer(struct layer_set *set, int64_t index, const moekit_options *options,
                               moekit_error *error) {
    progress_show("loading, MB", layer_set_bytes_per_machine(set) / 1000000,
                  uncached_bytes() / 1000000);
    moekit_layer_info info = set->info;
    if (set->model && set->count)
        MK_TRY(moekit_model_describe_layer(set->model, index, &info, error));
    if (info.hidden != set->info.hidden || info.experts != set->info.experts ||
        info.intermediate_size != set->info.intermediate_size || info.top_k != set->info.top_k)
        return MOEKIT_OK; /* its time would be another shape's */
    moekit_layer *layer = NULL;
    MK_TRY(make_layer(set, set->processes, index, options, &layer, error));
    info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    if (set->count == 0) {
        set->info = info;
        set->first_index = index;
    }
    set->layers[set->count++] = layer;
    set->packed_bytes += info.packed_bytes;
    if (moekit_layer_cache(layer)) return MOEKIT_OK;
    int64_t memory = mk_total_memory();
    int64_t needed = info.packed_bytes / set->processes->machines;
    if (needed > memory / 10 * 9)
        return mk_fail(error, MOEKIT_ERR_MEMORY, "one layer needs %s, and this machine has %s",
                       bytes_text(needed).text, bytes_text(memory).text);
    return set->processes->layer_load(layer, error);
}

static bool wants_more(const struct layer_set *set) {
    bool streams = set->model && set->count && moekit_layer_cache(set->layers[0]);
    return set->count < MOST_LAYERS &&
           (streams || layer_set_bytes_per_machine(set) < uncached_bytes());
}

static moekit_status add_model_layers(struct layer_set *set, const struct arguments *arguments,
                                      const moekit_options *options, moekit_error *error) {
    if (arguments->flags[FLAG_LAYER]) return add_layer(set, arguments->layer, options, error);
    for (int64_t i = 0; i < moekit_model_layer_count(set->model) && wants_more(set); i++)
        if (moekit_model_is_moe_layer(set->model, i)) MK_TRY(add_layer(set, i, options, error));
    if (set->count) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s: no layer is an MoE layer", arguments->model);
}

moekit_status layer_set_open_source(struct layer_set *set, const struct arguments *arguments,
                                    moekit_error *error) {
    *set = (struct layer_set){.processes = arguments->processes};
    if (arguments->model) return open_model(arguments->model, &set->model, error);
    const struct preset *preset = NULL;
    struct recipe recipe;
    MK_TRY(find_preset_and_recipe(arguments, &preset, &recipe, error));
    return make_preset_weights(preset, &recipe, &set->preset, error);
}

moekit_status layer_set_open(struct layer_set *set, const struct arguments *arguments,
                             const moekit_options *options, moekit_error *error) {
    MK_TRY(layer_set_open_source(set, arguments, error));
    if (set->model) return add_model_layers(set, arguments, options, error);
    while (wants_more(set)) MK_TRY(add_layer(set, set->count, options, error));
    return MOEKIT_OK;
}

void layer_set_close(struct layer_set *set) {
    for (int64_t i = 0; i < set->count; i++) moekit_layer_free(set->layers[i]);
    moekit_model_close(set->model);
    free_preset_weights(&set->preset);
}

void print_layer_set(const struct layer_set *set, const struct arguments *arguments,
                     double verified_error) {
    const struct mk_settings *settings = &set->layers[0]->settings;
    progress_clear();
    printf("%s%s: %" PRId64 " layer%s in turn, precision %s, %s, %d thread%s\n",
           set->model ? moekit_model_family(set->model) : arguments->flags[FLAG_PRESET],
           set->model ? "" : " with random weights", set->count, set->count == 1 ? "" : "s",
           precision_name(settings->precision), settings->isa, settings->threads,
           settings->threads == 1 ? "" : "s");
    const struct process_group *processes = set->processes;
    if (processes->ranks > 1)
        printf("  ranks    %d on %d machine%s; rank 0 brings all tokens\n", processes->ranks,
               processes->machines, processes->machines == 1 ? "" : "s");
    if (settings->device) printf("  device   %s\n", device_info(settings->device).name);
    print_layer_summary(&set->info);
    if (!isnan(verified_error))
        printf("  verified the worst token differs from the scalar reference by %.2g%%\n",
               100 * verified_error);
}

json_object *layer_set_json_row(const struct layer_set *set, int64_t tokens, double milliseconds,
                                double verified_error) {
    const struct mk_settings *settings = &set->layers[0]->settings;
    json_object *object = json_object_new_object();
    put_integer(object, "tokens", tokens);
    put_real(object, "ms_per_layer", milliseconds);
    put_real(object, "error", verified_error);
    put_text(object, "precision", precision_name(settings->precision));
    put_text(object, "isa", settings->isa);
    put_text(object, "device", settings->device ? device_info(settings->device).name : "cpu");
    put_integer(object, "threads", settings->threads);
    put_integer(object, "layers", set->count);
    put_integer(object, "ranks", set->processes->ranks);
    return object;
}
