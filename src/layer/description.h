/* What a layer is, with nothing left of the model, file or tensor names that it came from. */
#ifndef MK_LAYER_DESCRIPTION_H
#define MK_LAYER_DESCRIPTION_H

#include "base/owner.h"
#include "store/source.h"
#include <moekit/stages.h>

#define MK_GPT_OSS_SLOPE 1.702F /* within the sigmoid of MOEKIT_GPT_OSS_GLU */

struct mk_expert_sources {
    struct mk_source projections[MK_PROJECTIONS]; /* by moekit_projection */
};

/* One of `parts` nearly equal runs of the routed experts. All zero for a whole layer. */
struct mk_shard {
    int64_t part, parts;
    int64_t sharers; /* processes that share this machine's memory, this one among them */
};

/* The first expert of a part. The last parts are the shortest. */
static inline int64_t mk_shard_start(int64_t experts, int64_t part, int64_t parts) {
    return mk_ceil_div(part * experts, parts);
}

static inline int64_t mk_shard_of(int64_t experts, int64_t expert, int64_t parts) {
    return expert * parts / experts;
}

static inline bool mk_shard_holds(struct mk_shard shard, int64_t experts, int64_t expert) {
    return !shard.parts || expert == experts ||
           mk_shard_of(experts, expert, shard.parts) == shard.part;
}

struct mk_description {
    int64_t index;
    struct mk_shard shard;  /* the other experts are described, but never read */
    moekit_routing routing; /* its two tables are the sources below, not its pointers */
    moekit_activation activation;
    bool trainable; /* see moekit_layer_create_trainable() */
    float limit, shared_limit;
    struct mk_source router;          /* [experts, hidden] */
    struct mk_source correction_bias; /* floats [1, experts] */
    struct mk_source token_experts;   /* I32 or I64 [vocabulary, top_k] */
    struct mk_source shared_router;   /* [1, hidden] */
    struct mk_expert_sources
        *experts; /* from calloc: routing.experts of them, then the shared one */
};

/* Refuses a description that is past a limit or at odds with itself, and fills in the defaults that
 * zeros stand for. Reads no file. */
moekit_status mk_description_complete(struct mk_description *description, moekit_error *error);

/* For a completed description. `info` may be of any release's size. */
void mk_description_summarize(const struct mk_description *description, moekit_quantize quantize,
                              moekit_layer_info *info);

/* The memory that all it holds takes once loaded. */
int64_t mk_description_held_bytes(const struct mk_description *description,
                                  moekit_quantize quantize);

/* Completes the description. Takes over its `experts` and one release of `owner`, which keeps its
 * files open, on failure too. */
moekit_status mk_layer_create(struct mk_description *description, struct mk_owner owner,
                              const moekit_options *options, moekit_layer **layer,
                              moekit_error *error);

/* moekit_layer_create() with what a spec cannot say. */
moekit_status mk_spec_layer(const moekit_layer_spec *spec, struct mk_shard shard, bool trainable,
                            const moekit_options *options, moekit_layer **layer,
                            moekit_error *error);

#endif
