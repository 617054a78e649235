/* The object that computes the plug-in's share of one context's graphs. */
#ifndef BACKEND_H
#define BACKEND_H

#include "host.h"

/* NULL on failure. */
ggml_backend_t backend_create(ggml_backend_dev_t device);

/* llama.cpp calls this before each graph, with -t or -tb. */
void backend_set_threads(ggml_backend_t backend, int threads);

#endif
