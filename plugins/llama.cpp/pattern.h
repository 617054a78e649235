/* Recognises the experts' part of llama.cpp's graph, walking back from the sum over a token's top_k
 * slots. Shapes are in ggml's order here, fastest first. */
#ifndef PATTERN_H
#define PATTERN_H

#include "operations.h"
#include "weights.h"

enum { MAX_PATTERN_NODES = 40 };

struct pattern {
    struct block *block;
    struct form form;
    const struct ggml_tensor *x;       /* [hidden, 1, tokens] */
    const struct ggml_tensor *ids;     /* [top_k, tokens] */
    const struct ggml_tensor *weights; /* [1, top_k, tokens]; NULL if x is weighted already */
    const struct ggml_tensor *sum;     /* [hidden, tokens] */
    int64_t terms;                     /* the slots that `sum` has added so far */
    const struct ggml_tensor *nodes[MAX_PATTERN_NODES]; /* all before the sum, but views */
    int node_count;
};

bool is_view(const struct ggml_tensor *node);
bool has_float_rows(const struct ggml_tensor *node);

/* Whether a node multiplies by a stack of experts that the plug-in holds. */
bool is_expert_matmul(const struct ggml_tensor *node);

/* Whether a node is a step in looking up each slot's scale. */
bool is_scale_lookup(const struct ggml_tensor *node);

/* If a node adds up the first slots of a tensor, that tensor; or else NULL. */
const struct ggml_tensor *summed_tensor(const struct ggml_tensor *node, int64_t *terms);

/* Whether moekit can express all that leads to `sum`. */
bool pattern_match(const struct ggml_tensor *sum, struct pattern *pattern);

/* If the graph's nodes from `first` on are one whole pattern and nothing else, the index of its
 * last node; or else -1. */
int pattern_find(struct ggml_cgraph *graph, int first, struct pattern *pattern);

#endif
