#include "bench/subject.h"

#include "base/numbers.h"
#include "bench/ceilings.h"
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

static moekit_status make_layer(const struct subject *subject, int64_t index,
                                const moekit_options *options, moekit_layer **layer,
                                moekit_error *error) {
    if (subject->model) return moekit_model_layer(subject->model, index, options, layer, error);
    moekit_layer_spec spec = subject->preset.spec;
    spec.index = index;
    return moekit_layer_create(&spec, options, layer, error);
}

moekit_status subject_first_layer(const struct subject *subject, const moekit_options *options,
                                  moekit_layer **layer, moekit_error *error) {
    return make_layer(subject, subject->first_index, options, layer, error);
}

static moekit_status add_layer(struct subject *subject, int64_t index,
                               const moekit_options *options, moekit_error *error) {
    progress_show("loading, MB", subject->packed_bytes / 1000000, uncached_bytes() / 1000000);
    moekit_layer *layer = NULL;
    MK_TRY(make_layer(subject, index, options, &layer, error));
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(layer, &info);
    if (subject->count == 0) {
        subject->info = info;
        subject->first_index = index;
    }
    if (info.hidden != subject->info.hidden || info.experts != subject->info.experts ||
        info.width != subject->info.width || info.slots != subject->info.slots) {
        moekit_layer_free(layer); /* its time would be another shape's */
        return MOEKIT_OK;
    }
    subject->layers[subject->count++] = layer;
    subject->packed_bytes += info.packed_bytes;
    if (moekit_layer_cache(layer)) return MOEKIT_OK;
    int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    if (info.packed_bytes > memory / 10 * 9)
        return mk_fail(error, MOEKIT_ERR_MEMORY, "one layer needs %s, and this machine has %s",
                       bytes_text(info.packed_bytes).text, bytes_text(memory).text);
    return moekit_layer_load(layer, error);
}

static bool wants_more(const struct subject *subject) {
    bool streams = subject->model && subject->count && moekit_layer_cache(subject->layers[0]);
    return subject->count < MOST_LAYERS && (streams || subject->packed_bytes < uncached_bytes());
}

static moekit_status open_model(struct subject *subject, const struct arguments *arguments,
                                const moekit_options *options, moekit_error *error) {
    MK_TRY(moekit_model_open(arguments->model, &subject->model, error));
    if (arguments->flags[FLAG_LAYER]) return add_layer(subject, arguments->layer, options, error);
    for (int64_t i = 0; i < moekit_model_layer_count(subject->model) && wants_more(subject); i++)
        if (moekit_model_is_moe_layer(subject->model, i))
            MK_TRY(add_layer(subject, i, options, error));
    if (subject->count) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s: no layer is an MoE layer", arguments->model);
}

moekit_status subject_open(struct subject *subject, const struct arguments *arguments,
                           const moekit_options *options, moekit_error *error) {
    *subject = (struct subject){0};
    if (arguments->model) return open_model(subject, arguments, options, error);
    const struct preset *preset = NULL;
    struct recipe recipe;
    MK_TRY(find_preset_and_recipe(arguments, &preset, &recipe, error));
    MK_TRY(make_preset_weights(preset, &recipe, &subject->preset, error));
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
    const struct mk_engine *engine = &subject->layers[0]->engine;
    progress_clear();
    printf("%s%s: %" PRId64 " layer%s in turn, precision %s, %s, %d thread%s\n",
           subject->model ? moekit_model_family(subject->model) : arguments->flags[FLAG_PRESET],
           subject->model ? "" : " with random weights", subject->count,
           subject->count == 1 ? "" : "s", precision_name(engine->precision), engine->isa,
           engine->threads, engine->threads == 1 ? "" : "s");
    print_layer_summary(&subject->info);
    if (!isnan(verified_error))
        printf("  verified the worst token differs from the scalar reference by %.2g%%\n",
               100 * verified_error);
}

json_object *subject_json_row(const struct subject *subject, int64_t tokens, double milliseconds,
                              double verified_error) {
    const struct mk_engine *engine = &subject->layers[0]->engine;
    json_object *object = json_object_new_object();
    put_integer(object, "tokens", tokens);
    put_real(object, "ms_per_layer", milliseconds);
    put_real(object, "error", verified_error);
    put_text(object, "precision", precision_name(engine->precision));
    put_text(object, "isa", engine->isa);
    put_integer(object, "threads", engine->threads);
    put_integer(object, "layers", subject->count);
    return object;
}
