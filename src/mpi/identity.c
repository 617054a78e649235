/* Each rank describes its layer as a list of facts, and compares them with rank 0's. */
#include "mpi/identity.h"

#include "cluster/checksum.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_FACTS = 14, FACT_BYTES = 160 };

struct facts {
    int count;
    const char *names[MOST_FACTS];
    char values[MOST_FACTS][FACT_BYTES];
};

MK_PRINTF(3) static void add(struct facts *facts, const char *name, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(facts->values[facts->count], FACT_BYTES, format, arguments);
    va_end(arguments);
    facts->names[facts->count++] = name;
}

/* The router is the only matrix that tells two models of one shape apart and that every rank reads.
 * Its logits for one fixed token are hashed in its place. */
static moekit_status hash_router(const moekit_layer *layer, uint64_t *hash, moekit_error *error) {
    const moekit_layer_info *info = &layer->info;
    *hash = mk_add_to_checksum(1, layer->routing.correction_bias,
                               info->experts * (int64_t)sizeof(float));
    if (!mk_source_exists(&mk_router_weights(layer, MK_ROUTED)->source)) return MOEKIT_OK;
    float *x = malloc((info->hidden + info->experts) * sizeof *x);
    if (!x) return mk_fail_memory(error, "a token");
    float *logits = x + info->hidden;
    for (int64_t i = 0; i < info->hidden; i++) x[i] = (float)(i % 251 + 1) / 256;
    moekit_workspace *workspace = NULL;
    moekit_status status = moekit_workspace_create(&workspace, error);
    if (status == MOEKIT_OK) status = moekit_logits(layer, workspace, x, 1, logits, error);
    if (status == MOEKIT_OK)
        *hash = mk_add_to_checksum(*hash, logits, info->experts * (int64_t)sizeof *x);
    moekit_workspace_free(workspace);
    free(x);
    return status;
}

static uint64_t hash_norms(const moekit_layer *layer) {
    uint64_t hash = 1;
    for (const struct mk_norm *norm = layer->norms; norm < layer->norms + MK_NORM_PLACES; norm++) {
        const double facts[] = {(double)norm->width, norm->epsilon, norm->gain_offset,
                                norm->gain_first};
        hash = mk_add_to_checksum(hash, facts, sizeof facts);
        hash = mk_add_to_checksum(hash, norm->decoded,
                                  norm->gain_rows * norm->width * (int64_t)sizeof(float));
    }
    return hash;
}

/* Only the first difference is reported, so a setting is listed before the facts that follow from
 * it. */
static moekit_status describe(const moekit_layer *layer, struct facts *facts, moekit_error *error) {
    const moekit_layer_info *info = &layer->info;
    const struct mk_routed_traits *routed = &layer->routed;
    uint64_t hash = 0;
    MK_TRY(hash_router(layer, &hash, error));
    add(facts, "moekit", "%s", moekit_version());
    add(facts, "layer", "number %" PRId64, layer->index);
    add(facts, "precision", "%s", mk_precision_names[layer->settings.precision]);
    add(facts, "instruction set", "%s", layer->settings.isa);
    add(facts, "quantize option", "%s", mk_quantize_names[layer->settings.quantize]);
    add(facts, "importance matrix", "%016" PRIx64,
        layer->packed_file ? layer->packed_file->header.imatrix : 0);
    add(facts, "layer's shape",
        "%" PRId64 " of %" PRId64 " experts of %" PRId64 " x %" PRId64
        ", shared intermediate size %" PRId64,
        info->top_k, info->experts, info->hidden, info->intermediate_size,
        info->shared_intermediate_size);
    add(facts, "activation", "number %d with limits %g and %g", info->activation, info->limit,
        info->shared_limit);
    add(facts, "routing rule",
        "score %d, temperature %g, scale %g, renormalize %d, %" PRId64 " of %" PRId64
        " groups by rank %d, vocabulary %" PRId64,
        info->score, info->temperature, info->scale, info->renormalize, info->groups_used,
        info->groups, info->group_score, info->vocabulary);
    add(facts, "activation's constants", "alpha %g, caps %g and %g, gated %d, limit after it %d",
        info->alpha, info->gate_cap, info->up_cap, info->gated, info->limit_after_activation);
    add(facts, "routing rule's constants",
        "%" PRId64 " fixed experts, logit cap %g, jitter %g, epsilon %g, bias on logits %d",
        info->fixed_experts, info->logit_cap, info->jitter, info->renormalize_epsilon,
        info->bias_on_logits);
    add(facts, "layer's other steps",
        "latent size %" PRId64 ", %" PRId64
        " identity experts, weight on input %d, norms' checksum %016" PRIx64,
        info->latent_size, info->identity_experts, info->weight_on_input, hash_norms(layer));
    add(facts, "experts' storage", "%" PRId64 " bytes of %s, %s and %s (traits %d%u%d)",
        info->bytes, moekit_format_name(info->formats[0]), moekit_format_name(info->formats[1]),
        moekit_format_name(info->formats[2]), routed->reads_floats, routed->input_needs.forms,
        routed->weight_after_down);
    add(facts, "router's checksum", "%016" PRIx64, hash);
    return MOEKIT_OK;
}

static moekit_status compare(const struct facts *own, const struct facts *first,
                             moekit_error *error) {
    for (int i = 0; i < own->count; i++)
        if (strcmp(own->values[i], first->values[i]) != 0)
            return mk_fail(error, MOEKIT_ERR_ARGUMENT, "its %s is %s, but rank 0's is %s",
                           own->names[i], own->values[i], first->values[i]);
    return MOEKIT_OK;
}

moekit_status mk_check_same_layer(moekit_mpi *mpi, const moekit_layer *layer, moekit_error *error) {
    struct facts own = {0};
    moekit_status status = describe(layer, &own, error);
    struct facts first = own;
    MK_TRY(mk_mpi_broadcast(mpi, first.values, sizeof first.values, 0, error));
    return moekit_mpi_agree(mpi, status == MOEKIT_OK ? compare(&own, &first, error) : status,
                            error);
}
