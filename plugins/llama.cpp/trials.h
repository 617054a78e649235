/* llama.cpp's loader tries each weight that is meant for the CPU on the plug-in first, in an
 * operation made for the purpose. So the trials tell what will lie in RAM before any of it is
 * allocated. A model is loaded by one thread, and each thread has its own record. */
#ifndef TRIALS_H
#define TRIALS_H

#include "host.h"

struct trials {
    int64_t stored_bytes, packed_bytes; /* of the experts that the plug-in takes */
    int64_t other_bytes;                /* of all other weights in RAM */
};

/* If a node is a trial, the weight that is being tried; or else NULL. */
const struct ggml_tensor *tried_weight(const struct ggml_tensor *node);

/* Records a node if it is a trial. */
void trials_note(const struct ggml_tensor *node);

/* Whether a tensor is a bias or scale of experts that the plug-in has just accepted. */
bool trials_want(const struct ggml_tensor *tensor);

struct trials trials_so_far(void);

/* The same, and starts afresh for the next model. */
struct trials trials_take(void);

#endif
