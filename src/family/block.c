#include "family/block.h"

#include "base/numbers.h"
#include <stdlib.h>

struct mk_name mk_ffn_stem(const char *block, const char *pattern, int64_t expert) {
    const char *mark = strchr(pattern, '#');
    if (!mark) return mk_name("%s%s", block, pattern);
    return mk_name("%s%.*s%" PRId64 "%s", block, (int)(mark - pattern), pattern, expert, mark + 1);
}

/* Experts whose matrices lie in the same tensors. */
struct run {
    const struct mk_ffn *ffn;
    moekit_activation activation;
    int64_t first;
    int64_t stacked; /* 0 for one expert with tensors of its own */
};

static struct mk_stack read_stack(struct mk_scope *scope, const struct run *run,
                                  const char *pattern, int64_t rows, int64_t columns) {
    struct mk_name stem = mk_ffn_stem(run->ffn->block, pattern, run->first);
    struct mk_stack stack = mk_stack_start(stem, run->stacked, rows, columns);
    stack.transposed = run->ffn->transposed;
    scope->catalog->dialect->read_matrix(scope, &stack);
    if (run->activation == MOEKIT_GPT_OSS_GLU && !stack.first.places[MK_BIAS].file)
        mk_require(scope, stem.text, mk_peek(scope, stem.text, ".weight") ? ".bias" : "_bias");
    return stack;
}

static void read_run(struct mk_scope *scope, const struct run *run,
                     struct mk_expert_sources *experts) {
    const struct mk_ffn *ffn = run->ffn;
    const struct mk_ffn_names *names = ffn->names;
    struct mk_stack stacks[MK_PROJECTIONS] = {0};
    if (names->fused) {
        struct mk_stack both =
            read_stack(scope, run, names->up, 2 * ffn->intermediate_size, ffn->hidden);
        stacks[MOEKIT_GATE] = mk_stack_half(scope, &both, 0, ffn->interleaved);
        stacks[MOEKIT_UP] = mk_stack_half(scope, &both, 1, ffn->interleaved);
    } else {
        if (run->activation != MOEKIT_RELU_SQUARED)
            stacks[MOEKIT_GATE] =
                read_stack(scope, run, names->gate, ffn->intermediate_size, ffn->hidden);
        stacks[MOEKIT_UP] = read_stack(scope, run, names->up, ffn->intermediate_size, ffn->hidden);
    }
    stacks[MOEKIT_DOWN] = read_stack(scope, run, names->down, ffn->hidden, ffn->intermediate_size);
    for (int64_t i = 0; i < mk_max(run->stacked, 1) && mk_scope_ok(scope); i++)
        for (int projection = 0; projection < MK_PROJECTIONS; projection++)
            experts[run->first + i].projections[projection] =
                mk_stack_matrix(&stacks[projection], i);
}

void mk_read_experts(struct mk_scope *scope, const struct mk_ffn *ffn,
                     struct mk_description *description) {
    if (!mk_scope_ok(scope)) return;
    int64_t count = description->routing.experts;
    description->experts = calloc(count + 1, sizeof *description->experts);
    if (!description->experts) {
        mk_refuse(scope, MOEKIT_ERR_MEMORY, "out of memory for a layer's description");
        return;
    }
    struct run run = {ffn, description->activation, 0, strchr(ffn->names->up, '#') ? 0 : count};
    for (; run.first < count && mk_scope_ok(scope); run.first += mk_max(run.stacked, 1))
        read_run(scope, &run, description->experts);
}

void mk_read_shared_expert(struct mk_scope *scope, const struct mk_ffn *ffn,
                           struct mk_description *description) {
    struct run run = {ffn, description->activation, description->routing.experts, 0};
    if (mk_scope_ok(scope)) read_run(scope, &run, description->experts);
}

void mk_read_counts(struct mk_keys keys, const char *experts_key, const char *top_k_key,
                    moekit_routing *routing) {
    routing->experts = mk_key_size(keys, experts_key, MOEKIT_MAX_EXPERTS);
    routing->top_k = mk_key_size(keys, top_k_key, MOEKIT_MAX_TOP_K);
    if (routing->top_k > routing->experts)
        mk_refuse(keys.scope, MOEKIT_ERR_FORMAT,
                  "key '%s%s' asks for %" PRId64 " experts per token, but there are only %" PRId64,
                  keys.prefix, top_k_key, routing->top_k, routing->experts);
}

void mk_read_groups(struct mk_keys keys, const char *count_key, int64_t default_count,
                    const char *used_key, int64_t default_used, moekit_routing *routing) {
    int64_t count = mk_key_integer(keys, count_key, default_count, 0, MOEKIT_MAX_EXPERTS);
    if (count <= 1) return;
    int64_t used = mk_key_integer(keys, used_key, default_used, 1, count);
    if (routing->experts % count != 0)
        mk_refuse(keys.scope, MOEKIT_ERR_FORMAT,
                  "key '%s%s' is %" PRId64 ", which does not divide %" PRId64
                  " experts into equal groups",
                  keys.prefix, count_key, count, routing->experts);
    if (used > count || routing->experts / count * used < routing->top_k)
        mk_refuse(keys.scope, MOEKIT_ERR_FORMAT,
                  "key '%s%s' keeps %" PRId64 " of %" PRId64 " groups, which cannot give %" PRId64
                  " experts per token",
                  keys.prefix, used_key, used, count, routing->top_k);
    routing->groups = count;
    routing->groups_used = used;
}

void mk_read_token_experts(struct mk_scope *scope, const struct mk_tensor *table,
                           struct mk_description *description) {
    if (!table) return;
    int64_t top_k = description->routing.top_k;
    int64_t vocabulary = mk_max(table->ndim == 2 ? table->shape[0] : table->elements / top_k, 1);
    struct mk_stack stack = mk_stack_start(mk_name("%s", table->name), 0, vocabulary, top_k);
    mk_check_type(scope, table, "I32 or I64");
    mk_attach(scope, &stack, MK_WEIGHTS, table, (moekit_format)table->format, vocabulary, top_k);
    description->token_experts = stack.first;
    description->routing.vocabulary = vocabulary;
}

void mk_refuse_latent_experts(struct mk_keys keys) {
    if (mk_key_integer(keys, "moe_latent_size", 0, 0, INT32_MAX) > 0)
        mk_refuse(
            keys.scope, MOEKIT_ERR_UNSUPPORTED,
            "key '%smoe_latent_size' is set: experts with a latent hidden size are not supported",
            keys.prefix);
}
