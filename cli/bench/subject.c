#include "bench/subject.h"

#include "base/numbers.h"
#include "bench/ceilings.h"
#include "device.h"
#include "json.h"
#include "layer/layer.h"
#include "progress.h"
#include "summary.h"
#include <unistd.h>

moekit_status find_preset_and_recipe(const struct arguments *arguments,
                                     const struct preset **preset, struct recipe *recipe,
                                     moekit_error *error) {
    MK_TRY(find_preset(arguments->flags[FLAG_PRESET], preset, error));
    const char *format = arguments->flags[FLAG_FORMAT];
    return find_recipe(format ? format : (*preset)->format, recipe, error);
}

static moekit_status make_layer(const struct subject *subject, const struct team *team,
                                int64_t index, const moekit_options *options, moekit_layer **layer,
                                moekit_error *error) {
    if (subject->model) return team->model_layer(subject->model, index, options, layer, error);
    moekit_layer_spec spec = subject->preset.spec;
    spec.index = index;
    return team->layer_create(&spec, options, layer, error);
}

moekit_status subject_first_layer(const struct subject *subject, const moekit_options *options,
                                  moekit_layer **layer, moekit_error *error) {
    return make_layer(subject, &alone, subject->first_index, options, layer, error);
}

static moekit_status add_layer(struct subject *subject, int64_t index,
                               const moekit_options *options, moekit_error *error) {
    progress_show("loading, MB", subject_bytes_per_machine(subject) / 1000000,
                  uncached_bytes() / 1000000);
    moekit_layer_info info = subject->info;
    if (subject->model && subject->count)
        MK_TRY(moekit_model_describe_layer(subject->model, index, &info, error));
    if (info.hidden != subject->info.hidden || info.experts != subject->info.experts ||
        info.width != subject->info.width || info.top_k != subject->info.top_k)
        return MOEKIT_OK; /* its time would be another shape's */
    moekit_layer *layer = NULL;
    MK_TRY(make_layer(subject, subject->team, index, options, &layer, error));
    info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    if (subject->count == 0) {
        subject->info = info;
        subject->first_index = index;
    }
    subject->layers[subject->count++] = layer;
    subject->packed_bytes += info.packed_bytes;
    if (moekit_layer_cache(layer)) return MOEKIT_OK;
    int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    int64_t needed = info.packed_bytes / subject->team->machines;
    if (needed > memory / 10 * 9)
        return mk_fail(error, MOEKIT_ERR_MEMORY, "one layer needs %s, and this machine has %s",
                       bytes_text(needed).text, bytes_text(memory).text);
    return subject->team->layer_load(layer, error);
}

static bool wants_more(const struct subject *subject) {
    bool streams = subject->model && subject->count && moekit_layer_cache(subject->layers[0]);
    return subject->count < MOST_LAYERS &&
           (streams || subject_bytes_per_machine(subject) < uncached_bytes());
}

static moekit_status add_model_layers(struct subject *subject, const struct arguments *arguments,
                                      const moekit_options *options, moekit_error *error) {
    if (arguments->flags[FLAG_LAYER]) return add_layer(subject, arguments->layer, options, error);
    for (int64_t i = 0; i < moekit_model_layer_count(subject->model) && wants_more(subject); i++)
        if (moekit_model_is_moe_layer(subject->model, i))
            MK_TRY(add_layer(subject, i, options, error));
    if (subject->count) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s: no layer is an MoE layer", arguments->model);
}

moekit_status subject_open_source(struct subject *subject, const struct arguments *arguments,
                                  moekit_error *error) {
    *subject = (struct subject){.team = arguments->team};
    if (arguments->model) return moekit_model_open(arguments->model, &subject->model, error);
    const struct preset *preset = NULL;
    struct recipe recipe;
    MK_TRY(find_preset_and_recipe(arguments, &preset, &recipe, error));
    return make_preset_weights(preset, &recipe, &subject->preset, error);
}

moekit_status subject_open(struct subject *subject, const struct arguments *arguments,
                           const moekit_options *options, moekit_error *error) {
    MK_TRY(subject_open_source(subject, arguments, error));
    if (subject->model) return add_model_layers(subject, arguments, options, error);
    while (wants_more(subject)) MK_TRY(add_layer(subject, subject->count, options, error));
    return MOEKIT_OK;
}

void subject_close(struct subject *subject) {
    for (int64_t i = 0; i < subject->count; i++) moekit_layer_free(subject->layers[i]);
    moekit_model_close(subject->model);
    free_preset_weights(&subject->preset);
}

void print_subject(const struct subject *subject, const struct arguments *arguments,
                   double verified_error) {
    const struct mk_settings *settings = &subject->layers[0]->settings;
    progress_clear();
    printf("%s%s: %" PRId64 " layer%s in turn, precision %s, %s, %d thread%s\n",
           subject->model ? moekit_model_family(subject->model) : arguments->flags[FLAG_PRESET],
           subject->model ? "" : " with random weights", subject->count,
           subject->count == 1 ? "" : "s", precision_name(settings->precision), settings->isa,
           settings->threads, settings->threads == 1 ? "" : "s");
    const struct team *team = subject->team;
    if (team->ranks > 1)
        printf("  ranks    %d on %d machine%s; rank 0 brings all tokens\n", team->ranks,
               team->machines, team->machines == 1 ? "" : "s");
    if (settings->device) printf("  device   %s\n", device_info(settings->device).name);
    print_layer_summary(&subject->info);
    if (!isnan(verified_error))
        printf("  verified the worst token differs from the scalar reference by %.2g%%\n",
               100 * verified_error);
}

json_object *subject_json_row(const struct subject *subject, int64_t tokens, double milliseconds,
                              double verified_error) {
    const struct mk_settings *settings = &subject->layers[0]->settings;
    json_object *object = json_object_new_object();
    put_integer(object, "tokens", tokens);
    put_real(object, "ms_per_layer", milliseconds);
    put_real(object, "error", verified_error);
    put_text(object, "precision", precision_name(settings->precision));
    put_text(object, "isa", settings->isa);
    put_text(object, "device", settings->device ? device_info(settings->device).name : "cpu");
    put_integer(object, "threads", settings->threads);
    put_integer(object, "layers", subject->count);
    put_integer(object, "ranks", subject->team->ranks);
    return object;
}
