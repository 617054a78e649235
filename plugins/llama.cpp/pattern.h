/* Recognises the experts' part of llama.cpp's graph, walking back from the sum over a token's top_k
 * slots. Shapes are in ggml's order here, fastest first. */
#ifndef PATTERN_H
#define PATTERN_H

#include "nodes.h"
#include "weights.h"

struct pattern {
    struct block *block;
    struct form form;
    const struct ggml_tensor *x;       /* [hidden, 1, tokens], or with a row for each slot */
    const struct ggml_tensor *ids;     /* [top_k, tokens] */
    const struct ggml_tensor *weights; /* [1, top_k, tokens]; NULL if x is weighted already */
    const struct ggml_tensor *sum;     /* [hidden, tokens] */
    int64_t terms;                     /* the slots that `sum` has added so far */
    bool misses; /* `sum` is not one, but [hidden, top_k, tokens]: see pattern_find_misses() */
    struct node_list taken; /* all nodes before the sum, but views */
};

/* Whether moekit can express all that leads to `sum`. */
bool pattern_match(const struct ggml_tensor *sum, struct pattern *pattern);

/* If the graph's nodes from `first` on are one whole pattern and nothing else, the index of its
 * last node; or else -1. */
int pattern_find(struct ggml_cgraph *graph, int first, struct pattern *pattern);

/* With --moe-cache-mib, the GPU computes the experts that it holds and the CPU the others. Each
 * side has an id of -1 for the other's slots. Their outputs are added slot by slot, and only then
 * get the down bias and the weights. This is pattern_find() for the CPU's side, whose form lacks
 * that bias. */
int pattern_find_misses(struct ggml_cgraph *graph, int first, struct pattern *pattern);

/* Whether a node adds the down bias to both sides' outputs. The form then has it. */
bool pattern_match_merged_misses(const struct ggml_tensor *node, struct pattern *pattern);

#endif
