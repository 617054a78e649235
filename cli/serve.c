#include "caching.h"
#include "cluster/server.h"
#include "model.h"
#include "summary.h"

/* MPI starts first. Not every launcher ends the other ranks for one that fails before that. */
static moekit_status serve(const struct arguments *arguments, struct mk_link **link,
                           moekit_model **model, moekit_error *error) {
    moekit_cache_options cache;
    MK_TRY(read_cache_options(arguments, &cache, error));
    moekit_cluster_options options = moekit_default_cluster_options();
    options.memory = cache.memory;
    options.unequal_bits = arguments->flags[FLAG_UNEQUAL_BITS];
    MK_TRY(mk_link_open(&options, link, error));
    MK_TRY(open_model(arguments->model, model, error));
    moekit_cache_counters counters;
    MK_TRY(mk_serve(*link, *model, &options, &arguments->options, &counters, error));
    if (!arguments->flags[FLAG_COUNTERS]) return MOEKIT_OK;
    fprintf(stderr, "rank %d: ", mk_link_endpoint(*link)->rank);
    print_counters(stderr, &counters);
    return MOEKIT_OK;
}

static moekit_status execute(const struct arguments *arguments, moekit_error *error) {
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ); /* or the launcher mixes the ranks' lines */
    struct mk_link *link = NULL;
    moekit_model *model = NULL;
    moekit_status status = serve(arguments, &link, &model, error);
    if (status != MOEKIT_OK && link) mk_add_context(error, "rank %d", mk_link_endpoint(link)->rank);
    moekit_model_close(model);
    mk_link_free(link);
    return status;
}

static moekit_status check_usage(const struct arguments *arguments, moekit_error *error) {
    MK_TRY(check_caching_flags(arguments, error));
    if (moekit_launched_ranks() > 1) return MOEKIT_OK;
    return fail_usage(error, "serve runs under mpirun, beside a leader: mpirun -n 1 with-moekit "
                             "llama-server -m MODEL : -n 3 moekit serve MODEL");
}

const struct command serve_command = {
    .name = "serve",
    .usage = "MODEL [options]",
    .summary = "hold a share of a model's experts for another machine, under mpirun",
    .details =
        "Holds a share of every layer's experts, in proportion to its memory, and computes them\n"
        "for the leader on rank 0. That is llama.cpp, Python, 'moekit run' or 'moekit bench':\n\n"
        "    mpirun --bind-to none -n 1 with-moekit llama-server -m MODEL : -n 3 moekit serve "
        "MODEL\n\n"
        "The leader chooses the precision and the quantisation, and serving ends with it.\n"
        "MPI has no authentication or encryption: use it only on a network that you trust.",
    .optional = BIT(MEMORY) | BIT(COUNTERS) | BIT(CODEBOOKS) | BIT(PACKED) | BIT(THREADS) |
                BIT(ISA) | BIT(UNEQUAL_BITS),
    .own_help = {[FLAG_MEMORY] = {"8G", "the experts' budget (default: most of what is free)"},
                 [FLAG_ISA] = {"NAME", "instruction set (default: the leader's); see --version"}},
    .check = check_usage,
    .run = execute,
};
