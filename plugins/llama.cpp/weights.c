#include "weights.h"

#include "gpus.h"
#include "host_cpu.h"
#include "log.h"
#include "settings.h"
#include <stdlib.h>
#include <strings.h>

static atomic_int live_blocks;

/* moekit's GGUF formats have ggml's names, but for FP8. */
bool find_format(const struct ggml_tensor *tensor, moekit_format *format) {
    for (*format = MOEKIT_F32; moekit_format_name(*format); ++*format) {
        if (*format == MOEKIT_I32 || *format == MOEKIT_I64) continue; /* no weights */
        if (*format == MOEKIT_Q1_0) continue; /* packing would nearly double its bytes */
        const char *name = *format == MOEKIT_FP8_E4M3 ? "F8_E4M3" : moekit_format_name(*format);
        if (strcasecmp(name, ggml_type_name(tensor->type)) == 0)
            return moekit_row_bytes(*format, tensor->ne[0]) == (int64_t)tensor->nb[1];
    }
    return false;
}

const char *name_in_block(const struct ggml_tensor *tensor, int64_t *number) {
    if (strncmp(tensor->name, "blk.", 4) != 0) return NULL;
    char *rest;
    *number = strtol(tensor->name + 4, &rest, 10);
    return *rest == '.' ? rest + 1 : NULL;
}

static enum role named_role(const struct ggml_tensor *tensor) {
    static const char *const stacks[] = {[ROLE_GATE] = "ffn_gate_exps.weight",
                                         [ROLE_UP] = "ffn_up_exps.weight",
                                         [ROLE_DOWN] = "ffn_down_exps.weight",
                                         [ROLE_GATE_UP] = "ffn_gate_up_exps.weight"};
    int64_t number;
    const char *name = name_in_block(tensor, &number);
    /* Where the embedding is also the output matrix, the host loads it once for each use. */
    if (strcmp(tensor->name, "token_embd.weight") == 0) return ROLE_DENSE;
    if (!name) return strcmp(tensor->name, "output.weight") == 0 ? ROLE_DENSE : ROLE_NONE;
    for (enum role role = ROLE_GATE; is_stack(role); role++)
        if (strcmp(name, stacks[role]) == 0) return role;
    const char *suffix = strrchr(name, '.');
    bool router = strncmp(name, "ffn_gate_inp", 12) == 0; /* the host's routing stays its own */
    return suffix && strcmp(suffix, ".weight") == 0 && !router ? ROLE_DENSE : ROLE_NONE;
}

bool takes_dense(void) {
    if (settings.dense != DENSE_AUTO) return settings.dense == DENSE_ALWAYS;
    return !has_gpu() && !host_has_amx() && strcmp(settings.options.isa, "portable") != 0;
}

enum role role_of(const struct ggml_tensor *tensor) {
    enum role role = named_role(tensor);
    if (role == ROLE_NONE || tensor->view_src || settings.stands_aside) return ROLE_NONE;
    moekit_format format;
    bool fits = find_format(tensor, &format) && ggml_is_contiguous(tensor) &&
                !ggml_is_empty(tensor) && tensor->ne[0] <= MOEKIT_MAX_DIMENSION &&
                tensor->ne[1] <= MOEKIT_MAX_DIMENSION && tensor->ne[2] <= MOEKIT_MAX_EXPERTS &&
                tensor->ne[3] == 1 && (role != ROLE_GATE_UP || tensor->ne[1] % 2 == 0);
    if (role == ROLE_DENSE)
        fits = fits && takes_dense() && ggml_is_quantized(tensor->type) && tensor->ne[2] == 1;
    else if (!fits)
        LOG_ONCE("%s (%s) and its like stay with llama.cpp: moekit lacks that type or size",
                 tensor->name, ggml_type_name(tensor->type));
    return fits ? role : ROLE_NONE;
}

static struct block *block_of(struct model *model, const struct ggml_tensor *tensor) {
    int64_t number = 0;
    name_in_block(tensor, &number);
    struct block *block = model->blocks;
    while (block && block->number != number) block = block->next;
    if (block) return block;
    block = malloc(sizeof *block);
    if (!block) return NULL;
    *block = (struct block){.next = model->blocks, .number = number};
    model->blocks = block;
    live_blocks++;
    return block;
}

bool model_add(struct model *model, struct ggml_tensor *tensor) {
    struct weights *weights = malloc(sizeof *weights);
    if (!weights) return false;
    *weights = (struct weights){.next = model->weights,
                                .model = model,
                                .tensor = tensor,
                                .room = tensor->data,
                                .role = role_of(tensor)};
    find_format(tensor, &weights->format);
    tensor->extra = model->weights = weights;
    if (!is_stack(weights->role)) return true;

    struct block *block = weights->block = block_of(model, tensor);
    if (!block) return false;
    if (weights->role == ROLE_GATE_UP)
        block->stacks[MOEKIT_GATE] = block->stacks[MOEKIT_UP] = weights;
    else block->stacks[weights->role] = weights;
    return true;
}

void weights_unpack(struct weights *weights) {
    while (weights->linear_count) moekit_linear_free(weights->linears[--weights->linear_count]);
    free(weights->linears);
    weights->linears = NULL;
    struct block *block = weights->block;
    if (!block) return;
    moekit_layer_free(block->layer);
    block->layer = NULL;
}

void model_clear(struct model *model) {
    for (struct weights *next; model->weights; model->weights = next) {
        next = model->weights->next;
        weights_unpack(model->weights);
        free(model->weights);
    }
    for (struct block *next; model->blocks; model->blocks = next) {
        next = model->blocks->next;
        free(model->blocks);
        live_blocks--;
    }
}

bool holds_experts(void) { return live_blocks > 0; }
