/* Asks llama.cpp about a model of any architecture.
 *
 *     probe tensors KEYS.gguf         prints the tensors that a model with these keys can have
 *     probe load MODEL                fails if llama.cpp cannot load it
 *     probe run MODEL OUTPUT          writes the model's results for fixed tokens
 *     probe run MODEL OUTPUT VALUES   also prints every node, and appends its floats to VALUES
 *
 * The lines are JSON, and shapes are in NumPy's order. */
#include <gguf.h>
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* llama_batch */

enum { PROMPT = 16 };

static void require(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "could not %s\n", what);
    exit(1);
}

static void print_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static void print_name_and_shape(const struct ggml_tensor *tensor) {
    printf("\"name\": \"%s\", \"shape\": [", tensor->name);
    for (int i = ggml_n_dims(tensor) - 1; i >= 0; i--)
        printf("%lld%s", (long long)tensor->ne[i], i ? ", " : "]");
}

static void print_tensor(struct ggml_tensor *tensor, void *unused) {
    (void)unused;
    printf("{");
    print_name_and_shape(tensor);
    printf("}\n");
}

static void list_tensors(const char *path) {
    struct gguf_context *keys =
        gguf_init_from_file(path, (struct gguf_init_params){.no_alloc = true});
    require(keys, "read the keys");
    struct llama_model *model =
        llama_model_init_from_user(keys, print_tensor, NULL, llama_model_default_params());
    require(model, "make a model");
    llama_model_free(model);
    gguf_free(keys);
}

/* A source that is no node is a weight or an input, and goes by its name. */
static void print_sources(const struct ggml_tensor *node) {
    printf("\"sources\": [");
    for (int i = 0, printed = 0; i < GGML_MAX_SRC; i++) {
        const struct ggml_tensor *source = node->src[i];
        if (!source) continue;
        printf(printed++ ? ", " : "");
        if (source->op == GGML_OP_NONE) printf("\"%s\"", source->name);
        else printf("%zu", (size_t)source);
    }
    printf("]");
}

static bool print_node(struct ggml_tensor *node, bool asking, void *values) {
    if (asking) return true;
    printf("{\"address\": %zu, \"op\": \"%s\", ", (size_t)node, ggml_op_desc(node));
    if (node->type == GGML_TYPE_F32 && ggml_is_contiguous(node)) {
        printf("\"offset\": %ld, ", ftell(values));
        fwrite(node->data, 1, ggml_nbytes(node), values);
    }
    print_name_and_shape(node);
    printf(", ");
    print_sources(node);
    printf("}\n");
    return true;
}

/* BERT's results are embeddings, and all others' are logits. */
static bool has_logits(const struct llama_model *model) {
    char architecture[64] = "";
    llama_model_meta_val_str(model, "general.architecture", architecture, sizeof architecture);
    return !strstr(architecture, "bert");
}

static void decode(struct llama_context *context, int first, int count, FILE *output) {
    const struct llama_model *model = llama_get_model(context);
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.pos[i] = first + i;
        batch.token[i] = (3 + 7 * batch.pos[i]) % vocabulary;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    require(llama_decode(context, batch) == 0, "decode");
    for (int i = 0; i < count; i++) {
        const float *row = has_logits(model) ? llama_get_logits_ith(context, i)
                                             : llama_get_embeddings_ith(context, i);
        require(row, "get a token's results");
        fwrite(row, sizeof *row, has_logits(model) ? vocabulary : llama_model_n_embd(model),
               output);
    }
    llama_batch_free(batch);
}

static struct llama_model *load(const char *path) {
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    require(model, "load the model");
    return model;
}

static void run(const char *path, const char *output_path, const char *values_path) {
    struct llama_model *model = load(path);
    FILE *output = fopen(output_path, "wb"),
         *values = values_path ? fopen(values_path, "wb") : NULL;
    require(output && (values || !values_path), "open the outputs");
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = 256;
    parameters.n_batch = parameters.n_ubatch = PROMPT;
    parameters.n_threads = parameters.n_threads_batch = 1;
    parameters.embeddings = !has_logits(model);
    parameters.pooling_type = LLAMA_POOLING_TYPE_NONE;
    /* Attention in f32, so that it does not magnify the last digits. */
    parameters.type_k = parameters.type_v = GGML_TYPE_F32;
    parameters.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (values) parameters.cb_eval = print_node;
    parameters.cb_eval_user_data = values;
    struct llama_context *context = llama_init_from_model(model, parameters);
    require(context, "make a context");
    decode(context, 0, PROMPT, output);
    decode(context, PROMPT, 1, output);
    require(fclose(output) == 0 && (!values || fclose(values) == 0), "write the outputs");
    llama_free(context);
    llama_model_free(model);
}

int main(int argc, char **argv) {
    llama_log_set(print_errors, NULL);
    ggml_backend_load_all();
    llama_backend_init();
    if (argc == 3 && strcmp(argv[1], "tensors") == 0) list_tensors(argv[2]);
    else if (argc == 3 && strcmp(argv[1], "load") == 0) llama_model_free(load(argv[2]));
    else if (argc >= 4 && strcmp(argv[1], "run") == 0) run(argv[2], argv[3], argv[4]);
    else return 2;
    return 0;
}
