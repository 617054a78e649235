/* Prints the experts that plain llama.cpp picks for random tokens: a line for each layer.
 * usage: routing MODEL TOKENS */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* llama_batch is shorter to use than its successor. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

static bool print_ids(struct ggml_tensor *node, bool asking, void *unused) {
    (void)unused;
    if (asking) return strncmp(node->name, "ffn_moe_topk-", 13) == 0;
    for (int64_t token = 0; token < node->ne[1]; token++)
        for (int64_t slot = 0; slot < node->ne[0]; slot++)
            printf("%d ", ((int32_t *)((char *)node->data + token * node->nb[1]))[slot]);
    putchar('\n');
    return true;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    int count = (int)strtol(argv[2], NULL, 10);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = count;
    parameters.cb_eval = print_ids;
    struct llama_context *context = llama_init_from_model(model, parameters);
    if (!context) return 1;

    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        /* The tokens that llama-bench draws. */
        batch.token[i] = rand() % llama_vocab_n_tokens(llama_model_get_vocab(model));
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = true;
    }
    return llama_decode(context, batch) != 0;
}
