/* The other ranks. Each takes the model and the options from its own arguments, since machines may
 * differ in their paths, memory and CPUs. A collective call's failure reaches rank 0, which prints
 * it. */
#include "bench/layer_set.h"
#include "caching.h"
#include "mpi/rpc.h"
#include <stdio.h>
#include <stdlib.h>

struct follower {
    moekit_mpi *mpi;
    int argc;
    char **argv;
    struct process_group processes; /* for checking flags against */
    bool prepared;
    struct arguments arguments;
    moekit_cache_options cache_options;
    struct layer_set set; /* its layers are in the order in which they were made */
    moekit_workspace *workspace;
};

static moekit_status prepare(struct follower *self, moekit_error *error) {
    struct arguments *arguments = &self->arguments;
    if (self->prepared) return MOEKIT_OK;
    self->prepared = true;
    const char *name = self->argc > 1 ? self->argv[1] : "";
    const struct command *command = strcmp(name, run_command.name) ? &bench_command : &run_command;
    bool help = strcmp(name, command->name) != 0;
    if (!help)
        MK_TRY(parse_arguments(command, &self->processes, self->argc - 1, self->argv + 1, arguments,
                               &help, error));
    if (help) return fail_usage(error, "it was given neither run nor bench to do");
    MK_TRY(read_cache_options(arguments, &self->cache_options, error));
    MK_TRY(layer_set_open_source(&self->set, arguments, error));
    return moekit_workspace_create(&self->workspace, error);
}

static moekit_status make_cache(struct follower *self, moekit_error *error) {
    MK_TRY(moekit_mpi_agree(self->mpi, prepare(self, error), error));
    return moekit_mpi_cache_create(self->mpi, &self->cache_options, &self->arguments.options.cache,
                                   error);
}

/* A rank's own --memory applies even if rank 0 has none. */
static moekit_status prepare_layer(struct follower *self, moekit_error *error) {
    MK_TRY(prepare(self, error));
    moekit_cache **cache = &self->arguments.options.cache;
    if (*cache || !self->cache_options.memory) return MOEKIT_OK;
    return moekit_cache_create(&self->cache_options, cache, error);
}

static moekit_status add_layer(struct follower *self, int64_t index, moekit_error *error) {
    MK_TRY(moekit_mpi_agree(self->mpi, prepare_layer(self, error), error));
    const struct arguments *arguments = &self->arguments;
    struct layer_set *set = &self->set;
    moekit_layer **layer = &set->layers[set->count];
    moekit_layer_spec spec = set->preset.spec;
    spec.index = arguments->flags[FLAG_LAYER] ? arguments->layer : index;
    MK_TRY(set->model
               ? moekit_mpi_model_layer(self->mpi, set->model, spec.index, &arguments->options,
                                        layer, error)
               : moekit_mpi_layer_create(self->mpi, &spec, &arguments->options, layer, error));
    set->count++;
    return MOEKIT_OK;
}

static void serve_rpc(struct follower *self, struct rpc rpc) {
    static bool resident[MOEKIT_MAX_EXPERTS];
    moekit_mpi *mpi = self->mpi;
    const moekit_layer *layer = rpc.serial ? self->set.layers[rpc.serial - 1] : NULL;
    moekit_error error;
    switch (rpc.kind) {
    case RPC_CACHE: make_cache(self, &error); break;
    case RPC_LAYER: add_layer(self, rpc.argument, &error); break;
    case RPC_LOAD: load_on_all_ranks(mpi, layer, &error); break;
    case RPC_RESIDENT: moekit_mpi_resident(mpi, layer, resident, &error); break;
    case RPC_COUNT: count_on_all_ranks(mpi, layer); break;
    default:
        moekit_mpi_experts(mpi, layer, self->workspace, MOEKIT_ALL_EXPERTS, NULL, 0, NULL, NULL,
                           rpc.argument, NULL, &error);
    }
}

int follow(moekit_mpi *mpi, int argc, char **argv) {
    struct follower self = {mpi, argc, argv, .processes = {.ranks = mpi->ranks}};
    struct rpc rpc = {0};
    moekit_error error;
    moekit_status status = MOEKIT_OK;
    while ((status = broadcast_rpc(mpi, &rpc, &error)) == MOEKIT_OK && rpc.kind != RPC_EXIT)
        serve_rpc(&self, rpc);
    moekit_workspace_free(self.workspace);
    layer_set_close(&self.set);
    moekit_cache_free(self.arguments.options.cache);
    if (status == MOEKIT_OK) return rpc.argument;
    fprintf(stderr, "moekit: rank %d: %s\n", mpi->rank, error.message);
    return EXIT_FAILURE;
}
