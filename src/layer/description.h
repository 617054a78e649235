/* A description says what a layer computes and where its matrices are stored. It has nothing left
 * of the model family or tensor names that it came from. */
#ifndef MK_LAYER_DESCRIPTION_H
#define MK_LAYER_DESCRIPTION_H

#include "base/owner.h"
#include "store/source.h"
#include <moekit/stages.h>

#define MK_GPT_OSS_SLOPE 1.702F /* within the sigmoid of MOEKIT_GPT_OSS_GLU */

struct mk_expert_sources {
    struct mk_source projections[MK_PROJECTIONS]; /* by moekit_projection */
};

/* The routed experts that one MPI rank holds: number `part` of `parts` nearly equal ranges. It is
 * all zeros for a whole layer. In a cluster, shares are unequal: see mk_shard_between(). */
struct mk_shard {
    int64_t part, parts;
    int64_t sharers; /* processes that share this machine's memory, this one among them */
    int64_t first, end;
};

enum { MK_UNEQUAL_PART = -1 };

/* Returns the shard of experts `first` to `end`, beside which there are others. */
static inline struct mk_shard mk_shard_between(int64_t first, int64_t end) {
    return (struct mk_shard){MK_UNEQUAL_PART, .parts = INT64_MAX, .first = first, .end = end};
}

/* Returns the first expert of a part. The last parts are the shortest. */
static inline int64_t mk_shard_start(int64_t experts, int64_t part, int64_t parts) {
    return mk_ceil_div(part * experts, parts);
}

static inline int64_t mk_shard_of(int64_t experts, int64_t expert, int64_t parts) {
    return expert * parts / experts;
}

/* `experts` leaves out the identity experts. Every shard holds those, and the shared expert. */
static inline bool mk_shard_holds(struct mk_shard shard, int64_t experts, int64_t expert) {
    if (!shard.parts || expert >= experts) return true;
    if (shard.part == MK_UNEQUAL_PART) return expert >= shard.first && expert < shard.end;
    return mk_shard_of(experts, expert, shard.parts) == shard.part;
}

/* Where a layer can have a norm. moekit_layer_spec has the formula. */
enum mk_norm_place {
    MK_ROUTER_NORM,
    MK_INPUT_NORM,
    MK_OUTPUT_NORM,
    MK_SHARED_OUTPUT_NORM,
    MK_SUM_NORM,
    MK_FINAL_NORM,
    MK_NORM_PLACES
};

/* As moekit_layer_spec names them. */
extern const char *const mk_norm_names[MK_NORM_PLACES];

/* A moekit_norm whose gain has not been read yet. */
struct mk_norm_source {
    bool present, gain_first;
    float epsilon, gain_offset;
    struct mk_source gain; /* floats; need not exist */
};

struct mk_description {
    int64_t index;
    struct mk_shard shard;  /* other shards' experts are described, but never read */
    moekit_routing routing; /* its table pointers are unused: see the sources below */
    moekit_activation activation;
    bool trainable; /* see moekit_layer_create_trainable() */
    bool gated;     /* is found from the first expert when the description is completed */
    bool limit_after_activation, weight_on_input;
    float limit, shared_limit, alpha, gate_cap, up_cap;
    int64_t identity_experts;               /* their entries in `experts` stay empty */
    struct mk_source latent_in, latent_out; /* [latent, hidden] and [hidden, latent] */
    struct mk_norm_source norms[MK_NORM_PLACES];
    struct mk_source router;          /* [experts, hidden] */
    struct mk_source correction_bias; /* floats [1, experts - fixed_experts] */
    struct mk_source token_experts;   /* I32 or I64 [vocabulary, top_k] */
    struct mk_source shared_router;   /* [1, hidden] */
    /* From calloc(): the routed experts, and then the shared one. */
    struct mk_expert_sources *experts;
};

static inline const moekit_matrix *mk_up_matrix(const struct mk_description *description,
                                                int64_t expert) {
    return &description->experts[expert].projections[MOEKIT_UP].matrix;
}

static inline int64_t mk_description_hidden(const struct mk_description *description) {
    return mk_source_exists(&description->latent_in) ? description->latent_in.matrix.columns
                                                     : mk_up_matrix(description, 0)->columns;
}

static inline int64_t mk_norm_width(const struct mk_description *description,
                                    enum mk_norm_place place) {
    bool latent = place == MK_INPUT_NORM || place == MK_OUTPUT_NORM || place == MK_SUM_NORM;
    return latent ? mk_up_matrix(description, 0)->columns : mk_description_hidden(description);
}

/* Checks a description against the limits and against itself, and fills in the defaults that zeros
 * stand for. It is then called completed. This reads no file. */
moekit_status mk_description_complete(struct mk_description *description, moekit_error *error);

/* Fills `info` from a completed description. `info` may have any release's size. */
void mk_description_summarize(const struct mk_description *description, moekit_quantize quantize,
                              moekit_layer_info *info);

/* Returns the memory that this shard's experts and all other matrices take once they are loaded. */
int64_t mk_description_held_bytes(const struct mk_description *description,
                                  moekit_quantize quantize);

/* Completes the description and makes a layer of it. Even on failure, it takes over the
 * description's `experts` and the reference `owner`, which keeps its files open. */
moekit_status mk_layer_create(struct mk_description *description, struct mk_owner owner,
                              const moekit_options *options, moekit_layer **layer,
                              moekit_error *error);

/* moekit_layer_create() with two settings that a spec does not have. */
moekit_status mk_spec_layer(const moekit_layer_spec *spec, struct mk_shard shard, bool trainable,
                            const moekit_options *options, moekit_layer **layer,
                            moekit_error *error);

bool mk_description_has_codebooks(const struct mk_description *description);

/* Chooses how the experts' codebook types are packed and counted. Until then they are expanded. */
void mk_description_set_indexed(struct mk_description *description, bool indexed);

#endif
