#include "command.h"
#include "format/quantize.h"
#include "json.h"
#include "mlp.h"
#include "mlp/open.h"
#include "model.h"
#include "packer/verify.h"
#include "progress.h"
#include "summary.h"
#include <stdlib.h>

struct survey {
    moekit_model *model;
    int64_t layers, moe_layers;
    moekit_layer_info *infos; /* by layer; all zero for a dense one */
    int64_t bytes, packed_bytes, bytes_per_token;
    moekit_packed_info packed; /* the one that --packed names, once all of it has been checked */
    bool compared;             /* with the model's bytes, since the stamps differ */
};

static moekit_status take_survey(struct survey *survey, const char *path, moekit_error *error) {
    MK_TRY(open_model(path, &survey->model, error));
    survey->layers = moekit_model_layer_count(survey->model);
    survey->infos = calloc(survey->layers + 1, sizeof *survey->infos);
    if (!survey->infos) return mk_fail_memory(error, "the list of layers");
    for (int64_t i = 0; i < survey->layers; i++) {
        if (!moekit_model_is_moe_layer(survey->model, i)) continue;
        progress_show("layers", i, survey->layers);
        moekit_layer_info *info = &survey->infos[i];
        info->size = sizeof *info;
        MK_TRY(moekit_model_describe_layer(survey->model, i, info, error));
        survey->moe_layers++;
        survey->bytes += info->bytes;
        survey->packed_bytes += info->packed_bytes;
        survey->bytes_per_token += info->bytes_per_token;
    }
    progress_clear();
    return MOEKIT_OK;
}

static moekit_status verify_packed(struct survey *survey, const moekit_options *options,
                                   moekit_error *error) {
    MK_TRY(moekit_model_find_packed(survey->model, options, &survey->packed, error));
    for (int64_t i = 0; survey->packed.path[0] && i < survey->layers; i++) {
        progress_show("checking layers", i, survey->layers);
        if (survey->infos[i].size)
            MK_TRY(mk_verify_packed_layer(survey->model, survey->packed.path, i, &survey->compared,
                                          error));
    }
    progress_clear();
    return MOEKIT_OK;
}

static bool alike(const moekit_layer_info *a, const moekit_layer_info *b) {
#define SAME(field) (a->field == b->field)
    return SAME(size) && SAME(bytes) && SAME(intermediate_size) && SAME(shared_intermediate_size) &&
           SAME(experts) && SAME(top_k) && SAME(vocabulary) && SAME(limit) && SAME(shared_limit) &&
           SAME(scale) && SAME(score) && SAME(groups) && SAME(groups_used) && SAME(renormalize) &&
           SAME(has_correction_bias) && SAME(temperature) && SAME(latent_size) &&
           SAME(identity_experts) && SAME(fixed_experts) && SAME(alpha) && SAME(gate_cap) &&
           SAME(up_cap) && SAME(logit_cap) && SAME(jitter) && SAME(has_sum_norm) &&
           SAME(router_format) && !memcmp(a->formats, b->formats, sizeof a->formats) &&
           !memcmp(a->shared_formats, b->shared_formats, sizeof a->shared_formats);
}

/* Prints the layers that are like `first`, as in "layers 0-5, 8", and takes them off the survey. */
static void print_alike(struct survey *survey, int64_t first) {
    moekit_layer_info info = survey->infos[first];
    int64_t count = 0;
    for (int64_t i = first; i < survey->layers; i++) count += alike(&info, &survey->infos[i]);
    printf("\n%s", count == 1 ? "layer" : "layers");
    for (int64_t i = first; i < survey->layers; i++) {
        int64_t start = i;
        for (; i < survey->layers && alike(&info, &survey->infos[i]); i++)
            survey->infos[i].size = 0;
        if (i > start) printf("%s %" PRId64, start == first ? "" : ",", start);
        if (i > start + 1) printf("-%" PRId64, i - 1);
    }
    putchar('\n');
    print_layer_summary(&info);
}

static void print_text(struct survey *survey) {
    printf("%s (%s): %" PRId64 " of %" PRId64 " layers are MoE layers\n",
           moekit_model_family(survey->model), moekit_model_container(survey->model),
           survey->moe_layers, survey->layers);
    printf("MoE weights: %s (%s in memory), of which a token reads %s\n",
           bytes_text(survey->bytes).text, bytes_text(survey->packed_bytes).text,
           bytes_text(survey->bytes_per_token).text);
    if (survey->packed.path[0])
        printf("The packed file is whole and current (quantize: %s%s).\n",
               mk_quantize_names[survey->packed.quantize],
               survey->packed.calibrated ? ", calibrated" : "");
    if (survey->compared)
        puts("The model was copied or touched after packing, so every start reads its experts to\n"
             "compare them. Packing again ends that.");
    for (int64_t i = 0; i < survey->layers; i++)
        if (survey->infos[i].size) print_alike(survey, i);
}

static json_object *expert_json(const moekit_layer_info *info, int64_t intermediate_size,
                                const moekit_format formats[3], float limit) {
    json_object *object = json_object_new_object();
    put_integer(object, "intermediate_size", intermediate_size);
    put_integer(object, "width", intermediate_size); /* its earlier name */
    put_real(object, "limit", limit > 0 ? limit : NAN);
    put_text(object, "gate", info->gated ? moekit_format_name(formats[0]) : NULL);
    put_text(object, "up", moekit_format_name(formats[1]));
    put_text(object, "down", moekit_format_name(formats[2]));
    return object;
}

static json_object *routing_json(const moekit_layer_info *info) {
    json_object *object = json_object_new_object();
    put_text(object, "score", score_name(info->score));
    put_real(object, "temperature", info->temperature);
    put_bool(object, "correction_bias", info->has_correction_bias);
    put_integer(object, "groups", info->groups);
    put_integer(object, "groups_used", info->groups_used);
    const char *group_score = info->group_score == MOEKIT_GROUP_BEST ? "best" : "best-two";
    put_text(object, "group_score", info->groups ? group_score : NULL);
    put_text(object, "group_rank", info->groups ? group_score : NULL); /* its earlier name */
    put_bool(object, "by_token_id", info->vocabulary > 0);
    put_bool(object, "renormalize", info->renormalize);
    put_real(object, "renormalize_epsilon", info->renormalize_epsilon);
    put_real(object, "scale", info->scale);
    put_bool(object, "bias_on_logits", info->bias_on_logits);
    put_real(object, "logit_cap", info->logit_cap > 0 ? info->logit_cap : NAN);
    put_real(object, "jitter", info->score == MOEKIT_SCORE_SPARSEMIXER ? info->jitter : NAN);
    put_bool(object, "weight_on_input", info->weight_on_input);
    put_integer(object, "fixed_experts", info->fixed_experts);
    put_integer(object, "identity_experts", info->identity_experts);
    put_text(object, "format", moekit_format_name(info->router_format));
    return object;
}

static json_object *norms_json(const moekit_layer_info *info) {
    const char *names[MAX_NORMS];
    json_object *list = json_object_new_array();
    for (int i = 0, count = list_norms(info, names); i < count; i++)
        json_object_array_add(list, json_object_new_string(names[i]));
    return list;
}

static json_object *layer_json(int64_t index, const moekit_layer_info *info) {
    json_object *object = json_object_new_object();
    put_integer(object, "layer", index);
    put_integer(object, "hidden", info->hidden);
    put_integer(object, "experts", info->experts);
    put_integer(object, "experts_per_token", info->top_k);
    put_text(object, "activation", activation_name(info->activation));
    put_real(object, "alpha", info->activation == MOEKIT_GPT_OSS_GLU ? info->alpha : NAN);
    put_real(object, "gate_cap", info->gate_cap > 0 ? info->gate_cap : NAN);
    put_real(object, "up_cap", info->up_cap > 0 ? info->up_cap : NAN);
    put_bool(object, "limit_after_activation", info->limit_after_activation);
    put_integer(object, "latent_size", info->latent_size);
    json_object_object_add(object, "norms", norms_json(info));
    json_object_object_add(object, "routing", routing_json(info));
    json_object_object_add(object, "routed",
                           expert_json(info, info->intermediate_size, info->formats, info->limit));
    json_object *shared = NULL;
    if (info->shared_intermediate_size) {
        shared = expert_json(info, info->shared_intermediate_size, info->shared_formats,
                             info->shared_limit);
        put_bool(shared, "gated", info->has_shared_router);
    }
    json_object_object_add(object, "shared", shared);
    put_integer(object, "bytes", info->bytes);
    put_integer(object, "packed_bytes", info->packed_bytes);
    put_integer(object, "bytes_per_token", info->bytes_per_token);
    return object;
}

static void print_as_json(const struct survey *survey) {
    json_object *object = json_object_new_object();
    put_text(object, "family", moekit_model_family(survey->model));
    put_text(object, "container", moekit_model_container(survey->model));
    put_integer(object, "layer_count", survey->layers);
    put_integer(object, "bytes", survey->bytes);
    put_integer(object, "packed_bytes", survey->packed_bytes);
    put_integer(object, "bytes_per_token", survey->bytes_per_token);
    if (survey->packed.path[0]) {
        json_object *packed = json_object_new_object();
        put_text(packed, "quantize", mk_quantize_names[survey->packed.quantize]);
        put_bool(packed, "calibrated", survey->packed.calibrated);
        put_bool(packed, "source_touched", survey->compared);
        json_object_object_add(object, "packed_file", packed);
    }
    json_object *layers = json_object_new_array();
    for (int64_t i = 0; i < survey->layers; i++)
        if (survey->infos[i].size) json_object_array_add(layers, layer_json(i, &survey->infos[i]));
    json_object_object_add(object, "moe_layers", layers);
    print_json(object);
}

static moekit_status inspect(const struct arguments *arguments, moekit_error *error) {
    if (mk_mlp_is_at(arguments->model)) return inspect_mlp(arguments, error);
    struct survey survey = {0};
    moekit_status status = take_survey(&survey, arguments->model, error);
    if (status == MOEKIT_OK && arguments->options.packed)
        status = verify_packed(&survey, &arguments->options, error);
    if (status == MOEKIT_OK && arguments->flags[FLAG_JSON]) print_as_json(&survey);
    else if (status == MOEKIT_OK) print_text(&survey);
    free(survey.infos);
    moekit_model_close(survey.model);
    return status;
}

const struct command inspect_command = {
    .name = "inspect",
    .usage = "MODEL [--json] [--packed FILE]",
    .summary = "list the MoE layers: shapes, routing, formats and bytes",
    .details = "Lists a model's MoE layers from its headers alone: their shapes, routing rule and\n"
               "formats, and their bytes in all and for one token.",
    .optional = BIT(JSON) | BIT(PACKED),
    .own_help = {[FLAG_PACKED] = {"FILE", "also read all of this packed file, and check it"}},
    .run = inspect,
};
