/* What the two loops of the fused pass share. */
#ifndef MK_EXPERTS_FUSED_SCRATCH_H
#define MK_EXPERTS_FUSED_SCRATCH_H

#include "experts/fused.h"

/* What a batch passes from the first loop to the second. */
struct mk_handover {
    _Alignas(MK_CACHE_LINE) _Atomic int64_t kblocks_left;
    struct mk_operand down;
};

/* A branch is an input, the experts that read it, and the sums of their outputs. A wrapped layer
 * has one for each kind of expert. In any other, both kinds are in the routed experts' branch. */
struct mk_branch {
    struct mk_activations x;
    int64_t panels;
    float *starts;         /* [sums]: the value that each sum starts from */
    mk_panel_sums *totals; /* [panels, sums] */

    /* An output norm needs each request's whole output, so the outputs are then stored. */
    mk_panel_sums *outputs; /* [panels, requests] */
    float *output_rows;     /* one for each thread */

    /* Of the current chunk. A branch with no sums takes no part. */
    int64_t sums, first_batch, end_batch;
};

struct mk_fused_scratch {
    struct mk_branch branches[MK_EXPERT_KINDS];
    struct mk_activations h[MK_EXPERT_KINDS];
    struct mk_lease lease;
    int64_t *first_batches;        /* the first batch of each demand, and the end of the last */
    int64_t *arrived;              /* the batches whose experts came in this wave */
    struct mk_handover *handovers; /* one for each batch */
    uint8_t *input_buffer;         /* for reordered or gathered rows of x: two batches per thread */
    uint8_t *h_buffer;             /* for reordered columns of h: one row per request */
    int64_t input_bytes, h_bytes;  /* of one row in those two buffers */
};

static inline const struct mk_packed *
mk_batch_weights(const struct mk_pass *pass, const struct mk_batch *batch, int projection) {
    return &mk_expert_weights(pass->layer, batch->expert, projection)->packed;
}

static inline const struct mk_expert_kind *mk_kind_of_batch(const struct mk_pass *pass,
                                                            const struct mk_batch *batch) {
    return &pass->layer->kinds[mk_batch_kind(pass, batch)];
}

/* Returns a batch's first position among the requests of its kind. */
static inline int64_t mk_first_in_kind(const struct mk_pass *pass, const struct mk_batch *batch) {
    return batch->first - (mk_batch_kind(pass, batch) == MK_SHARED ? pass->routed_requests : 0);
}

/* Where a request's routing weight is multiplied in. */
enum mk_weighing { MK_WEIGH_INPUT, MK_WEIGH_H, MK_WEIGH_OUTPUT };

/* bf16 precision applies the weight before the down projection, unless a bias or a norm follows
 * that. */
static inline enum mk_weighing mk_weighing_of(const struct mk_pass *pass,
                                              const struct mk_batch *batch) {
    const struct mk_expert_kind *kind = mk_kind_of_batch(pass, batch);
    if (kind->weight_on_input) return MK_WEIGH_INPUT;
    bool early = pass->layer->settings.precision == MOEKIT_PRECISION_BF16 && !kind->output_norm &&
                 !mk_batch_weights(pass, batch, MOEKIT_DOWN)->bias;
    return early ? MK_WEIGH_H : MK_WEIGH_OUTPUT;
}

/* Runs the second loop for batches `begin` to `end`. After the last batch it writes the results. */
void mk_fused_down(const struct mk_pass *pass, int64_t begin, int64_t end);

#endif
