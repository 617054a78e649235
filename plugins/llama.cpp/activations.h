/* Recognises the nodes with which llama.cpp spells each of moekit's activations. */
#ifndef ACTIVATIONS_H
#define ACTIVATIONS_H

#include "nodes.h"
#include "weights.h"

struct activation_match {
    struct node_list *taken; /* gets the activation's nodes */
    struct activation activation;
    node_t gate, up; /* its inputs; `gate` is NULL if it has only one */
};

/* Whether `node` ends an activation. `found` must be zero but for `taken`. */
bool match_activation(node_t node, struct activation_match *found);

#endif
