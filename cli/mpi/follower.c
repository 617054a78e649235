/* The other ranks. Each takes the model and the options from its own arguments, since machines may
 * differ in their paths, memory and CPUs. A step's failure reaches rank 0, which tells of it. */
#include "bench/subject.h"
#include "caching.h"
#include "mpi/orders.h"
#include <stdio.h>
#include <stdlib.h>

struct follower {
    moekit_mpi *mpi;
    int argc;
    char **argv;
    struct team team; /* for checking flags against */
    bool prepared;
    struct arguments arguments;
    moekit_cache_options cache_options;
    struct subject subject; /* its layers are in the order of their serials */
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
        MK_TRY(parse_arguments(command, &self->team, self->argc - 1, self->argv + 1, arguments,
                               &help, error));
    if (help) return fail_usage(error, "it was given neither run nor bench to do");
    MK_TRY(read_cache_options(arguments, &self->cache_options, error));
    MK_TRY(subject_open_source(&self->subject, arguments, error));
    return moekit_workspace_create(&self->workspace, error);
}

static moekit_status make_cache(struct follower *self, moekit_error *error) {
    MK_TRY(moekit_mpi_agree(self->mpi, prepare(self, error), error));
    return moekit_mpi_cache_create(self->mpi, &self->cache_options, &self->arguments.options.cache,
                                   error);
}

/* A budget of its own holds even if rank 0 has none. */
static moekit_status prepare_layer(struct follower *self, moekit_error *error) {
    MK_TRY(prepare(self, error));
    moekit_cache **cache = &self->arguments.options.cache;
    if (*cache || !self->cache_options.memory) return MOEKIT_OK;
    return moekit_cache_create(&self->cache_options, cache, error);
}

static moekit_status add_layer(struct follower *self, int64_t index, moekit_error *error) {
    MK_TRY(moekit_mpi_agree(self->mpi, prepare_layer(self, error), error));
    const struct arguments *arguments = &self->arguments;
    struct subject *subject = &self->subject;
    moekit_layer **layer = &subject->layers[subject->count];
    moekit_layer_spec spec = subject->preset.spec;
    spec.index = arguments->flags[FLAG_LAYER] ? arguments->layer : index;
    MK_TRY(subject->model
               ? moekit_mpi_model_layer(self->mpi, subject->model, spec.index, &arguments->options,
                                        layer, error)
               : moekit_mpi_layer_create(self->mpi, &spec, &arguments->options, layer, error));
    subject->count++;
    return MOEKIT_OK;
}

static void obey(struct follower *self, struct order order) {
    static bool resident[MOEKIT_MAX_EXPERTS];
    moekit_mpi *mpi = self->mpi;
    const moekit_layer *layer = order.serial ? self->subject.layers[order.serial - 1] : NULL;
    moekit_error error;
    switch (order.kind) {
    case ORDER_CACHE: make_cache(self, &error); break;
    case ORDER_LAYER: add_layer(self, order.number, &error); break;
    case ORDER_LOAD: load_together(mpi, layer, &error); break;
    case ORDER_RESIDENT: moekit_mpi_resident(mpi, layer, resident, &error); break;
    case ORDER_COUNT: count_together(mpi, layer); break;
    default:
        moekit_mpi_experts(mpi, layer, self->workspace, MOEKIT_ALL_EXPERTS, NULL, 0, NULL, NULL,
                           order.number, NULL, &error);
    }
}

int follow(moekit_mpi *mpi, int argc, char **argv) {
    struct follower self = {mpi, argc, argv, .team = {.ranks = mpi->ranks}};
    struct order order = {0};
    moekit_error error;
    moekit_status status = MOEKIT_OK;
    while ((status = pass_order(mpi, &order, &error)) == MOEKIT_OK && order.kind != ORDER_EXIT)
        obey(&self, order);
    moekit_workspace_free(self.workspace);
    subject_close(&self.subject);
    moekit_cache_free(self.arguments.options.cache);
    if (status == MOEKIT_OK) return order.number;
    fprintf(stderr, "moekit: rank %d: %s\n", mpi->rank, error.message);
    return EXIT_FAILURE;
}
