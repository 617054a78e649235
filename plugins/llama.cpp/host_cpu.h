/* The host's CPU back end. llama.cpp asks it by name for the functions that make thread pools and
 * that decide how a file is read. The plug-in answers some of those questions first. */
#ifndef HOST_CPU_H
#define HOST_CPU_H

#include "host.h"

/* Call it once, as the plug-in loads. */
void host_cpu_attach(void);

bool host_has_amx(void);

/* Whether the host has just mapped a model without reading it, at the plug-in's request. */
bool host_skipped_reading(void);

/* A CPU back end of the plug-in's own, for one of the host's contexts. */
struct cpu_backend {
    ggml_backend_t backend;
    void (*set_threads)(ggml_backend_t, int);
    struct ggml_threadpool *pool; /* only for a host without OpenMP that has made none */
    int pool_threads;
};

bool cpu_backend_open(struct cpu_backend *cpu);
void cpu_backend_close(struct cpu_backend *cpu);

/* Call it before each graph, on the thread that computes. */
void cpu_backend_set_threads(struct cpu_backend *cpu, int threads);

#endif
