/* Which of a model's tensors the plug-in takes, and what it keeps about them. */
#ifndef WEIGHTS_H
#define WEIGHTS_H

#include "origin.h"
#include <moekit/moekit.h>
#include <moekit/ops.h>
#include <pthread.h>
#include <stdatomic.h>

enum { PROJECTIONS = MOEKIT_DOWN + 1 };

enum role {
    ROLE_GATE = MOEKIT_GATE,
    ROLE_UP = MOEKIT_UP,
    ROLE_DOWN = MOEKIT_DOWN,
    ROLE_GATE_UP, /* each expert's gate rows, and then its up rows */
    ROLE_DENSE,   /* one plain matrix */
    ROLE_NONE,    /* the host's */
};

/* The fields of moekit_layer_spec that say which activation it has. */
struct activation {
    moekit_activation kind;
    float limit, alpha, gate_cap, up_cap;
    bool limit_after_activation;
};

/* The form of a block's experts: what its graph does around their matmuls. A moekit layer has all
 * of it built in. */
struct form {
    struct activation activation;
    const struct ggml_tensor *scales[PROJECTIONS]; /* [experts] or NULL */
    const struct ggml_tensor *biases[PROJECTIONS]; /* [experts, rows] or NULL; after the scale */
    const struct ggml_tensor *output_gain; /* [hidden] or NULL; before the norm of each output */
    float output_epsilon;
};

/* The experts of one blk.N. */
struct block {
    struct block *next;
    int64_t number;
    struct weights *stacks[PROJECTIONS]; /* NULL where the host has it, or there is none */
    int64_t top_k; /* the fewest experts a token that a graph has asked for; 0 before any has */
    bool has_form;
    struct form form;
    moekit_layer *layer;
};

/* A tensor in the plug-in's buffer. That of a projection of all experts is called a stack. The
 * tensor's `extra` points here. */
struct weights {
    struct weights *next;
    struct model *model;
    struct ggml_tensor *tensor;
    void *room; /* its place in the buffer */
    enum role role;
    moekit_format format;
    struct origin origin; /* without one, the bytes are in `room` */
    struct block *block;  /* NULL for a dense matrix */

    /* For a dense matrix, and for a stack whose block lacks the others that make a layer. */
    moekit_linear **linears;
    int64_t linear_count;
};

/* Which forms of a model's experts are in memory: see holding.h. */
enum holding { HOLD_PACKED, HOLD_BOTH, HOLD_STORED };

struct model {
    struct weights *weights;
    struct block *blocks;
    struct gguf_file *files;
    enum holding holding;
    int64_t other_bytes; /* of the other weights in RAM, as far as the loader has tried them */
    _Atomic double break_even; /* tokens an expert from which the GPU is faster; 0 until measured */
    atomic_bool measured;
    bool expands;              /* its codebook types are expanded, because there was room */
    bool streams;              /* its remaining layers have turned out not to fit */
    moekit_packed_info packed; /* zeros until it has been looked for */
    pthread_mutex_t lock;      /* for forms, top_k and packing: contexts share a model */
};

/* Whether moekit has the tensor's type, and which format that is. */
bool find_format(const struct ggml_tensor *tensor, moekit_format *format);

/* What follows "blk.N." in a tensor's name, or NULL. */
const char *name_in_block(const struct ggml_tensor *tensor, int64_t *number);

/* Unless the user says, dense matrices stay with a host that has faster code for them. */
bool takes_dense(void);

/* From the name, type and shape alone, so it can be asked before a tensor has data. */
enum role role_of(const struct ggml_tensor *tensor);

static inline bool is_stack(enum role role) { return role <= ROLE_GATE_UP; }

/* Where one projection lies among an expert's rows in its stack. */
static inline int64_t projection_rows(const struct weights *stack) {
    return stack->tensor->ne[1] / (stack->role == ROLE_GATE_UP ? 2 : 1);
}

static inline int64_t projection_first_row(const struct weights *stack,
                                           moekit_projection projection) {
    return projection == MOEKIT_UP ? stack->tensor->ne[1] - projection_rows(stack) : 0;
}

static inline const uint8_t *stored_bytes(const struct weights *weights) {
    return weights->origin.data ? weights->origin.data : weights->room;
}

/* Registers a tensor that has a role. Returns false when out of memory. */
bool model_add(struct model *model, struct ggml_tensor *tensor);

/* Frees all that was registered or packed, without reading the tensors, which may be gone. */
void model_clear(struct model *model);

/* Frees what was packed from these weights. */
void weights_unpack(struct weights *weights);

/* Whether any loaded model has experts here. */
bool holds_experts(void);

#endif
