#include "family/residual.h"

#include "base/numbers.h"
#include "family/keys.h"
#include "family/stack.h"

struct residual_keys {
    const char *streams, *rank, *epsilon, *iterations, *sinkhorn_epsilon;
};

static const struct residual_keys gguf_keys = {
    "hyper_connection.count", "hyper_connection.low_rank", "attention.layer_norm_rms_epsilon",
    "hyper_connection.sinkhorn_iterations", "hyper_connection.epsilon"};
static const struct residual_keys qwen_keys = {"hc_count", "hc_lowrank", .epsilon = "rms_norm_eps"};
static const struct residual_keys deepseek_keys = {"hc_mult", NULL, "rms_norm_eps",
                                                   "hc_sinkhorn_iters", "hc_eps"};

struct residual_family {
    const char *name;
    moekit_residual_kind kind;
    const struct residual_keys *keys;
    const char *stems[MK_RESIDUAL_PARTS];
    bool norm_less_one, needs_pre;
    const char *const *renamed; /* the stems that transformers 5 has in memory, if they differ */
};

#define QWEN "mlp_hyper_connection."
#define SINKHORN_STEMS                                                                             \
    { [MK_RESIDUAL_MIX] = "hc_ffn_fn", "ffn_norm", "hc_ffn_base", "hc_ffn_scale" }

static const char *const new_sinkhorn_stems[MK_RESIDUAL_PARTS] = {
    [MK_RESIDUAL_MIX] = "ffn_hc.fn", "post_attention_layernorm", "ffn_hc.base", "ffn_hc.scale"};

static const struct residual_family families[] = {
    {"qwen4_exp",
     MOEKIT_RESIDUAL_GATED,
     &qwen_keys,
     {QWEN "input_mix_weight_down", QWEN "block_inject_weight",
      QWEN "input_mix_weight_up", [MK_RESIDUAL_NORM] = QWEN "hc_norm"},
     .norm_less_one = true},
    {"qwen4exp", MOEKIT_RESIDUAL_GATED, &gguf_keys,
     .stems = {"hc_ffn_down", "hc_ffn_inject", "hc_ffn_up", [MK_RESIDUAL_NORM] = "hc_ffn_norm"}},
    {"deepseek_v4", MOEKIT_RESIDUAL_SINKHORN, &deepseek_keys, .stems = SINKHORN_STEMS,
     .renamed = new_sinkhorn_stems},
    {"deepseek_v41", MOEKIT_RESIDUAL_SINKHORN, &deepseek_keys, SINKHORN_STEMS, .needs_pre = true,
     .renamed = new_sinkhorn_stems},
    {"deepseek4", MOEKIT_RESIDUAL_SINKHORN, &gguf_keys, .stems = SINKHORN_STEMS},
};

/* Some of these tensors have no ".weight", and a norm may have a row for each stream. */
static struct mk_source read_part(struct mk_scope *scope, const char *stem, const int64_t shape[2],
                                  int64_t streams) {
    bool bare = mk_peek(scope, stem, "") != NULL;
    if (!bare && shape[0] > 1)
        return mk_read_matrix(scope, mk_name("%s", stem), shape[0], shape[1]);
    const struct mk_tensor *tensor = mk_require(scope, stem, bare ? "" : ".weight");
    if (!tensor) return (struct mk_source){0};
    if (shape[0] > 1 || shape[1] % streams ||
        !mk_has_shape(tensor, MK_AXES(streams, shape[1] / streams)))
        mk_check_shape(scope, tensor, MK_AXES(shape[0], shape[1]));
    struct mk_stack stack = mk_stack_start(mk_name("%s", stem), 0, shape[0], shape[1]);
    mk_set_part(&stack, MK_WEIGHTS, tensor, mk_float_format(scope, tensor), shape[0]);
    return mk_stack_matrix(&stack, 0);
}

static const char *find_stem(const struct mk_scope *scope, const struct residual_family *family,
                             int part) {
    const char *renamed = family->renamed ? family->renamed[part] : NULL;
    bool found = renamed && (mk_peek(scope, renamed, "") || mk_peek(scope, renamed, ".weight"));
    return found ? renamed : family->stems[part];
}

static void describe(struct mk_scope *scope, const struct residual_family *family, int64_t hidden,
                     struct mk_residual_description *description) {
    struct mk_keys keys = mk_keys_of(scope);
    const struct residual_keys *names = family->keys;
    moekit_residual_spec *spec = &description->spec;
    *spec = (moekit_residual_spec){
        .streams = mk_key_integer(keys, names->streams, 4, 1, MOEKIT_MAX_STREAMS),
        .kind = family->kind,
        .epsilon = mk_key_nonnegative(keys, names->epsilon, 1e-6F),
        .needs_pre = family->needs_pre,
        .norm_less_one = family->norm_less_one,
    };
    mk_refuse_adapted(
        scope, MK_CHOICES(QWEN, "ffn_hc.", "hc_ffn_", "ffn_norm.", "post_attention_layernorm."));
    int64_t rank = 0;
    if (family->kind == MOEKIT_RESIDUAL_GATED) {
        rank = mk_key_integer(keys, names->rank, 320, 1, MOEKIT_MAX_DIMENSION);
    } else {
        spec->iterations = mk_key_integer(keys, names->iterations, 20, 1, INT32_MAX);
        spec->sinkhorn_epsilon = mk_key_nonnegative(keys, names->sinkhorn_epsilon, 1e-6F);
    }
    for (int part = 0; part < MK_RESIDUAL_PARTS; part++) {
        int64_t shape[2];
        if (mk_residual_shape(spec, hidden, rank, part, shape))
            description->parts[part] =
                read_part(scope, find_stem(scope, family, part), shape, spec->streams);
    }
}

moekit_status mk_describe_residual(const struct mk_catalog *catalog, int64_t layer, int64_t hidden,
                                   struct mk_residual_description *description,
                                   moekit_error *error) {
    *description = (struct mk_residual_description){0};
    for (int i = 0; i < MK_COUNT(families); i++) {
        if (strcmp(families[i].name, catalog->family_name) != 0) continue;
        struct mk_scope scope;
        MK_TRY(mk_scope_open(&scope, catalog, layer, error));
        describe(&scope, &families[i], hidden, description);
        return mk_scope_close(&scope);
    }
    return mk_fail(error, MOEKIT_ERR_UNSUPPORTED, "moekit knows no residual streams in %s models",
                   catalog->family_name);
}
