#include "random_gguf.h"

#include "ggml_layer.h"
#include <errno.h>
#include <ggml.h>
#include <gguf.h>
#include <math.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

/* A tensor is `count` matrices, each followed by its `second` if there are such. Without matrices,
 * it is `count` floats of one value. */
struct source {
    int64_t count; /* 0 if the file lacks the tensor */
    const moekit_matrix *matrices, *second;
    float value;
};

static void find_sources(const struct preset *preset, const moekit_layer_spec *spec,
                         struct source sources[WEIGHTS]) {
    int64_t experts = preset->experts;
    sources[ROUTER] = (struct source){1, .matrices = spec->router};
    sources[DOWN] = (struct source){experts, .matrices = spec->down};
    if (preset->input_norms) { /* Gemma 4, whose gate and up the converter keeps merged */
        sources[GATE_UP] = (struct source){experts, spec->gate, .second = spec->up};
        sources[ROUTER_GAIN] =
            (struct source){preset->hidden, .value = sqrtf((float)preset->hidden)};
        sources[INPUT_GAIN] = (struct source){preset->hidden, .value = 1};
        sources[DOWN_SCALES] = (struct source){experts, .value = 1};
    } else {
        sources[GATE] = (struct source){experts, .matrices = spec->gate};
        sources[UP] = (struct source){experts, .matrices = spec->up};
    }
    if (!preset->latent_size) return;
    sources[LATENT_IN] = (struct source){1, .matrices = spec->latent_in}; /* Kimi K3 */
    sources[LATENT_OUT] = (struct source){1, .matrices = spec->latent_out};
    sources[SUM_GAIN] = (struct source){preset->latent_size, .value = 1};
    sources[CORRECTION_BIAS] = (struct source){experts, .value = 0};
    sources[SHARED_GATE] = (struct source){1, .matrices = spec->shared_gate};
    sources[SHARED_UP] = (struct source){1, .matrices = spec->shared_up};
    sources[SHARED_DOWN] = (struct source){1, .matrices = spec->shared_down};
}

static enum ggml_type ggml_type_of(moekit_format format) {
    enum ggml_type type = 0;
    while (type < GGML_TYPE_COUNT &&
           !(ggml_type_name(type) && !strcasecmp(ggml_type_name(type), moekit_format_name(format))))
        type++;
    return type;
}

static void set_keys(struct gguf_context *gguf, const struct preset *preset, int layers) {
    gguf_set_val_str(gguf, "general.architecture",
                     preset->architecture ? preset->architecture : "qwen3moe");
    gguf_set_val_u32(gguf, key_of(gguf, "block_count").text, layers);
    gguf_set_val_u32(gguf, key_of(gguf, "embedding_length").text, (uint32_t)preset->hidden);
    gguf_set_val_u32(gguf, key_of(gguf, "expert_count").text, (uint32_t)preset->experts);
    gguf_set_val_u32(gguf, key_of(gguf, "expert_used_count").text, (uint32_t)preset->top_k);
    gguf_set_val_f32(gguf, key_of(gguf, "attention.layer_norm_rms_epsilon").text, 1e-6F);
    if (!preset->latent_size) return;
    gguf_set_val_u32(gguf, key_of(gguf, "expert_latent_length").text,
                     (uint32_t)preset->latent_size);
    gguf_set_val_u32(gguf, key_of(gguf, "expert_gating_func").text, GATING_SIGMOID);
    gguf_set_val_bool(gguf, key_of(gguf, "expert_weights_norm").text, true);
    gguf_set_val_f32(gguf, key_of(gguf, "activation.situ_beta").text, preset->gate_cap);
    gguf_set_val_f32(gguf, key_of(gguf, "activation.situ_linear_beta").text, preset->up_cap);
}

static bool write_header(const char *path, const struct source *sources,
                         const struct preset *preset, int layers) {
    struct gguf_context *gguf = gguf_init_empty();
    set_keys(gguf, preset, layers);
    struct ggml_context *context = ggml_init((struct ggml_init_params){
        .mem_size = ggml_tensor_overhead() * layers * WEIGHTS, .no_alloc = true});
    for (int i = 0; i < layers * WEIGHTS; i++) {
        const struct source *source = &sources[i % WEIGHTS];
        if (!source->count) continue;
        const moekit_matrix *m = source->matrices;
        struct ggml_tensor *tensor =
            m ? ggml_new_tensor_3d(context, ggml_type_of(m->weights.format), m->columns,
                                   m->rows * (source->second ? 2 : 1), source->count)
              : ggml_new_tensor_1d(context, GGML_TYPE_F32, source->count);
        gguf_add_tensor(
            gguf, ggml_format_name(tensor, "blk.%d.%s", i / WEIGHTS, weights_names[i % WEIGHTS]));
    }
    bool written = gguf_write_to_file(gguf, path, true);
    ggml_free(context);
    gguf_free(gguf);
    return written;
}

static bool write_matrix(const moekit_matrix *m, FILE *file) {
    return fwrite(m->weights.data, m->rows * m->weights.row_stride, 1, file) == 1;
}

static bool write_item(const struct source *source, int64_t i, FILE *file) {
    if (!source->matrices) return fwrite(&source->value, sizeof source->value, 1, file) == 1;
    return write_matrix(&source->matrices[i], file) &&
           (!source->second || write_matrix(&source->second[i], file));
}

/* The presets' tensors are multiples of GGUF's alignment, so none needs padding. */
static bool append_data(const char *path, const struct source *sources, int layers) {
    FILE *file = fopen(path, "ab");
    if (!file) return false;
    bool written = true;
    for (int i = 0; i < layers * WEIGHTS; i++)
        for (int64_t item = 0; written && item < sources[i % WEIGHTS].count; item++)
            written = write_item(&sources[i % WEIGHTS], item, file);
    /* Writing back must not go on beside the timing. */
    written = written && fflush(file) == 0 && fsync(fileno(file)) == 0;
    return fclose(file) == 0 && written;
}

moekit_status write_random_gguf(const char *path, const struct preset *preset,
                                const struct recipe *recipe, int layers, moekit_error *error) {
    struct preset_weights weights;
    moekit_status status = make_preset_weights(preset, recipe, &weights, error);
    struct source sources[WEIGHTS] = {0};
    if (status == MOEKIT_OK) find_sources(preset, &weights.spec, sources);
    for (const struct source *source = sources; source < sources + WEIGHTS; source++)
        if (source->matrices && ggml_type_of(source->matrices->weights.format) == GGML_TYPE_COUNT)
            status = mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s is no GGUF type", recipe->name);
    if (status == MOEKIT_OK &&
        !(write_header(path, sources, preset, layers) && append_data(path, sources, layers)))
        status = mk_fail(error, MOEKIT_ERR_IO, "cannot write %s: %s", path, strerror(errno));
    free_preset_weights(&weights);
    return status;
}
