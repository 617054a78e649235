/* Questions about the nodes of a ggml graph. Shapes are in ggml's order here, fastest first. */
#ifndef NODES_H
#define NODES_H

#include "operations.h"

typedef const struct ggml_tensor *node_t;

/* One of the operation's own numbers, such as a clamp's bounds. */
float parameter(node_t node, int index);

/* Whether a node is floats of the model that a layer can point to. */
bool is_constant(node_t node);

bool is_view(node_t node);
bool has_float_rows(node_t node);

/* Whether a node multiplies by a stack of experts that the plug-in holds. */
bool is_expert_matmul(node_t node);

/* Whether a node is a step in looking up each slot's scale. */
bool is_scale_lookup(node_t node);

/* If a node adds up the first slots of a tensor, that tensor; or else NULL. A view of
 * the only slot counts, since other work may come between it and the copy that llama.cpp makes. */
node_t summed_tensor(node_t node, int64_t *terms);

enum { MAX_LISTED_NODES = 48 };

/* `count` goes on past the room, so that an overflow shows. */
struct node_list {
    node_t nodes[MAX_LISTED_NODES];
    int count;
};

/* Adds a node to the list, and steps to its first source. */
node_t take(struct node_list *list, node_t node);

bool is_listed(const struct node_list *list, node_t node);

#endif
