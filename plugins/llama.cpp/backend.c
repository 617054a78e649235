#include "backend.h"

#include "compute.h"
#include "host_cpu.h"
#include "log.h"
#include "packing.h"
#include "resident.h"
#include "settings.h"
#include "supported_ops.h"
#include "trials.h"
#include <omp.h>
#include <stdlib.h>

struct state {
    struct ggml_backend backend; /* first, so that a pointer to it is one to the state */
    struct worker worker;
    const struct model *model; /* the context's, once it has run any experts */

    /* The plug-in accepts the nodes between the experts' matmuls, in order to fuse them. Where it
     * cannot, the host's own CPU back end runs them, as graphs of one node. */
    struct cpu_backend cpu;
    struct ggml_context *arena;
    struct ggml_cgraph *single;
};

static enum ggml_status compute_on_cpu(struct state *state, struct ggml_tensor *node) {
    ggml_graph_clear(state->single);
    ggml_graph_add_node(state->single, node);
    return ggml_backend_graph_compute(state->cpu.backend, state->single);
}

/* Returns the index of the pattern's last node, or -1. */
static int find_pattern(struct ggml_cgraph *graph, int first, struct pattern *pattern) {
    int last = pattern_find_misses(graph, first, pattern);
    if (last < 0) return pattern_find(graph, first, pattern);
    pattern->form.biases[MOEKIT_DOWN] = pattern->block->form.biases[MOEKIT_DOWN];
    return last;
}

static enum ggml_status rank_experts(struct state *state, struct ggml_tensor *node) {
    enum ggml_status status = compute_on_cpu(state, node);
    const struct block *block = state->model ? state->model->blocks : NULL;
    while (block && block->number != ranked_block(node)) block = block->next;
    moekit_error error;
    if (status != GGML_STATUS_SUCCESS || !block || apply_bonus(block, node, &error) == MOEKIT_OK)
        return status;
    log_line("%s: %s", node->name, error.message);
    return GGML_STATUS_FAILED;
}

/* Computes the node at `index`, or a whole layer from there; `index` is left at the last done. */
static enum ggml_status compute_next(struct state *state, struct ggml_cgraph *graph, int *index) {
    struct ggml_tensor *node = ggml_graph_node(graph, *index);
    if (is_view(node) || ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE))
        return GGML_STATUS_SUCCESS;
    moekit_error error;
    moekit_status status;
    if (is_expert_matmul(node)) {
        note_top_k(node); /* for a host that has no scheduler */
        state->model = ((const struct weights *)node->src[0]->extra)->model;
        struct pattern pattern;
        int last = find_pattern(graph, *index, &pattern);
        if (last >= 0 && offer_form(pattern.block, &pattern.form)) {
            status = compute_fused(&state->worker, &pattern, &error);
            *index = last;
        } else {
            status = compute_expert_matmul(&state->worker, node, &error);
        }
    } else if (is_dense_matmul(node)) {
        status = compute_dense_matmul(&state->worker, node, &error);
    } else {
        return takes_bonus(node) ? rank_experts(state, node) : compute_on_cpu(state, node);
    }
    if (status == MOEKIT_OK) return GGML_STATUS_SUCCESS;
    log_line("%s: %s", node->src[0]->name, error.message);
    return status == MOEKIT_ERR_MEMORY ? GGML_STATUS_ALLOC_FAILED : GGML_STATUS_FAILED;
}

static enum ggml_status graph_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int i = 0; status == GGML_STATUS_SUCCESS && i < ggml_graph_n_nodes(graph); i++)
        status = compute_next((struct state *)backend, graph, &i);
    return status;
}

static void announce(void) {
    if (settings.stands_aside)
        LOG_ONCE("not in use: it has only portable kernels for this CPU, which are slower than "
                 "llama.cpp's. MOEKIT_ISA=portable uses them all the same");
    else if (holds_experts())
        LOG_ONCE("active: version %s, %s kernels, precision %s, quantize %s, %s", moekit_version(),
                 settings.options.isa, settings.precision, settings.quantize,
                 takes_dense() ? "experts and dense matrices" : "experts only");
    else
        LOG_ONCE("no experts to run: the model has none, they are of a type that moekit lacks, or "
                 "they are on a GPU (see --cpu-moe)%s",
                 takes_dense() ? ". Dense matrices on the CPU still run in moekit" : "");
}

void backend_set_threads(ggml_backend_t backend, int threads) {
    struct state *state = (struct state *)backend;
    announce(); /* the first call that is sure to come after loading, even if no node is ours */
    if (threads < 1) threads = GGML_DEFAULT_N_THREADS;
    if (threads > MOEKIT_MAX_THREADS) threads = MOEKIT_MAX_THREADS;
    state->worker.threads = threads;
    moekit_workspace_set_threads(state->worker.workspace, threads, NULL);
    omp_set_num_threads(threads); /* or moekit could shrink the pool that ggml shares */
    cpu_backend_set_threads(&state->cpu, threads);
}

static const char *get_name(ggml_backend_t backend) {
    (void)backend;
    return "moekit";
}

static void free_backend(ggml_backend_t backend) {
    struct state *state = (struct state *)backend;
    worker_clear(&state->worker);
    cpu_backend_close(&state->cpu);
    trials_take(); /* the graphs of an estimate can look like trials */
    ggml_free(state->arena);
    free(state);
}

static bool open_cpu(struct state *state) {
    state->arena =
        ggml_init((struct ggml_init_params){.mem_size = ggml_graph_overhead_custom(1, false)});
    state->single = ggml_new_graph_custom(state->arena, 1, false);
    return cpu_backend_open(&state->cpu);
}

ggml_backend_t backend_create(ggml_backend_dev_t device) {
    static ggml_guid guid = "moekit back end";
    static const struct backend_table table = {
        .get_name = get_name, .free = free_backend, .graph_compute = graph_compute};
    trials_take(); /* its model has loaded, even if none of it came here */
    struct state *state = malloc(sizeof *state);
    if (!state) return NULL;
    *state = (struct state){.worker.threads = GGML_DEFAULT_N_THREADS};
    host_make_backend(&state->backend, &table, &guid, device);
    if (moekit_workspace_create(&state->worker.workspace, NULL) == MOEKIT_OK && open_cpu(state))
        return &state->backend;
    free_backend(&state->backend);
    return NULL;
}
