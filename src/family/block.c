#include "family/block.h"

#include "base/numbers.h"
#include <stdlib.h>

struct mk_name mk_in_block(const char *block, const char *name) {
    return strncmp(name, "../", 3) == 0 ? mk_name("%s", name + 3) : mk_name("%s%s", block, name);
}

struct mk_name mk_ffn_stem(const char *block, const char *pattern, int64_t expert) {
    const char *mark = strchr(pattern, '#');
    if (!mark) return mk_name("%s%s", block, pattern);
    return mk_name("%s%.*s%" PRId64 "%s", block, (int)(mark - pattern), pattern, expert, mark + 1);
}

/* Experts whose matrices lie in the same tensors. */
struct run {
    const struct mk_ffn *ffn;
    int64_t first;
    int64_t stacked; /* 0 for one expert with tensors of its own */
};

static struct mk_stack read_stack(struct mk_scope *scope, const struct run *run,
                                  moekit_projection projection) {
    const struct mk_ffn *ffn = run->ffn;
    const struct mk_ffn_names *names = &ffn->names;
    const char *patterns[MK_PROJECTIONS] = {names->gate, names->up, names->down};
    bool down = projection == MOEKIT_DOWN;
    int64_t rows = down ? ffn->hidden : (names->fused ? 2 : 1) * ffn->intermediate_size;
    int64_t columns = down ? ffn->intermediate_size : ffn->hidden;
    struct mk_name stem = mk_ffn_stem(ffn->block, patterns[projection], run->first);
    struct mk_stack stack = mk_stack_start(stem, run->stacked, rows, columns);
    stack.transposed = down ? names->down_transposed : names->up_transposed;
    stack.flattened = names->flattened;
    scope->catalog->dialect->read_matrix(scope, &stack);
    if (scope->catalog->family->expert_biases && !stack.first.places[MK_BIAS].file)
        mk_require(scope, stem.text, mk_peek(scope, stem.text, ".weight") ? ".bias" : "_bias");
    return stack;
}

static void read_run(struct mk_scope *scope, const struct run *run,
                     struct mk_expert_sources *experts) {
    const struct mk_ffn_names *names = &run->ffn->names;
    struct mk_stack stacks[MK_PROJECTIONS] = {0};
    if (names->fused) {
        struct mk_stack both = read_stack(scope, run, MOEKIT_UP);
        stacks[MOEKIT_GATE] = mk_stack_half(scope, &both, 0, names->interleaved);
        stacks[MOEKIT_UP] = mk_stack_half(scope, &both, 1, names->interleaved);
    } else {
        if (!scope->catalog->family->ungated)
            stacks[MOEKIT_GATE] = read_stack(scope, run, MOEKIT_GATE);
        stacks[MOEKIT_UP] = read_stack(scope, run, MOEKIT_UP);
    }
    stacks[MOEKIT_DOWN] = read_stack(scope, run, MOEKIT_DOWN);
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
    count -= description->routing.fixed_experts + description->identity_experts;
    struct run run = {ffn, 0, strchr(ffn->names.up, '#') ? 0 : count};
    for (; run.first < count && mk_scope_ok(scope); run.first += mk_max(run.stacked, 1))
        read_run(scope, &run, description->experts);
}

void mk_read_fixed_experts(struct mk_scope *scope, const struct mk_ffn *ffn,
                           struct mk_description *description) {
    const moekit_routing *routing = &description->routing;
    struct run run = {ffn, routing->experts - routing->fixed_experts, routing->fixed_experts};
    if (mk_scope_ok(scope)) read_run(scope, &run, description->experts);
}

void mk_read_shared_expert(struct mk_scope *scope, const struct mk_ffn *ffn,
                           struct mk_description *description) {
    struct run run = {ffn, description->routing.experts, 0};
    if (mk_scope_ok(scope)) read_run(scope, &run, description->experts);
}

void mk_read_counts(struct mk_keys keys, const char *experts_key, const char *top_k_key,
                    int64_t identity_experts, moekit_routing *routing) {
    routing->experts = mk_key_size(keys, experts_key, MOEKIT_MAX_EXPERTS) + identity_experts;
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

bool mk_read_renormalize(struct mk_keys keys, const char *key, enum mk_renormalize rule,
                         int64_t top_k) {
    if (rule == MK_ALWAYS || rule == MK_NEVER) return rule == MK_ALWAYS;
    /* The models' code tests the value itself, so a null is false and not the default. */
    if (mk_key_is_null(keys, key)) return false;
    bool wanted = mk_key_flag(keys, key, rule != MK_BY_KEY_ELSE_NO);
    return wanted && (rule != MK_BY_KEY_UNLESS_TOP_1 || top_k > 1);
}

void mk_check_router_bias(struct mk_scope *scope, const char *stem,
                          const struct mk_source *router) {
    if (scope->catalog->family->router_bias && !router->places[MK_BIAS].file)
        mk_require(scope, stem, ".bias");
}
