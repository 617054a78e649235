#include "random_gguf.h"

#include <errno.h>
#include <ggml.h>
#include <gguf.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

enum { MATRICES = 4 };

static enum ggml_type ggml_type_of(moekit_format format) {
    enum ggml_type type = 0;
    while (type < GGML_TYPE_COUNT &&
           !(ggml_type_name(type) && !strcasecmp(ggml_type_name(type), moekit_format_name(format))))
        type++;
    return type;
}

static bool write_header(const char *path, const moekit_matrix *const *matrices,
                         const struct preset *preset, int layers) {
    static const char *const names[] = {"gate_inp", "gate_exps", "up_exps", "down_exps"};
    struct gguf_context *gguf = gguf_init_empty();
    gguf_set_val_str(gguf, "general.architecture", "qwen3moe");
    gguf_set_val_u32(gguf, "qwen3moe.block_count", layers);
    gguf_set_val_u32(gguf, "qwen3moe.embedding_length", (uint32_t)preset->hidden);
    gguf_set_val_u32(gguf, "qwen3moe.expert_count", (uint32_t)preset->experts);
    gguf_set_val_u32(gguf, "qwen3moe.expert_used_count", (uint32_t)preset->top_k);
    struct ggml_context *context = ggml_init((struct ggml_init_params){
        .mem_size = ggml_tensor_overhead() * layers * MATRICES, .no_alloc = true});
    for (int i = 0; i < layers * MATRICES; i++) {
        const moekit_matrix *m = matrices[i % MATRICES];
        struct ggml_tensor *tensor =
            ggml_new_tensor_3d(context, ggml_type_of(m->weights.format), m->columns, m->rows,
                               i % MATRICES ? preset->experts : 1);
        gguf_add_tensor(gguf, ggml_format_name(tensor, "blk.%d.ffn_%s.weight", i / MATRICES,
                                               names[i % MATRICES]));
    }
    bool written = gguf_write_to_file(gguf, path, true);
    ggml_free(context);
    gguf_free(gguf);
    return written;
}

/* The presets' tensors are multiples of GGUF's alignment, so none needs padding. */
static bool append_data(const char *path, const moekit_matrix *const *matrices, int64_t experts,
                        int layers) {
    FILE *file = fopen(path, "ab");
    if (!file) return false;
    bool written = true;
    for (int i = 0; i < layers * MATRICES; i++)
        for (int64_t e = 0; written && e < (i % MATRICES ? experts : 1); e++) {
            const moekit_matrix *m = &matrices[i % MATRICES][e];
            written = fwrite(m->weights.data, m->rows * m->weights.row_stride, 1, file) == 1;
        }
    /* Writing back must not go on beside the timing. */
    written = written && fflush(file) == 0 && fsync(fileno(file)) == 0;
    return fclose(file) == 0 && written;
}

moekit_status write_random_gguf(const char *path, const struct preset *preset,
                                const struct recipe *recipe, int layers, moekit_error *error) {
    struct preset_weights weights;
    moekit_status status = make_preset_weights(preset, recipe, &weights, error);
    const moekit_layer_spec *spec = &weights.spec;
    const moekit_matrix *matrices[] = {spec->router, spec->gate, spec->up, spec->down};
    for (int i = 0; status == MOEKIT_OK && i < MATRICES; i++)
        if (ggml_type_of(matrices[i]->weights.format) == GGML_TYPE_COUNT)
            status = mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "%s is no GGUF type", recipe->name);
    if (status == MOEKIT_OK && !(write_header(path, matrices, preset, layers) &&
                                 append_data(path, matrices, preset->experts, layers)))
        status = mk_fail(error, MOEKIT_ERR_IO, "cannot write %s: %s", path, strerror(errno));
    free_preset_weights(&weights);
    return status;
}
