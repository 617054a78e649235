/* Who holds the experts for `run` and `bench`: this process alone, or the ranks that it leads. */
#ifndef MK_CLI_PROCESS_GROUP_H
#define MK_CLI_PROCESS_GROUP_H

#include <moekit/moekit.h>

/* Summed over the processes. */
struct summed_counters {
    moekit_cache_counters cache; /* all zero if there is none */
    int64_t tokens, bytes_sent;  /* between ranks */
};

/* Each function takes the arguments of the library's call of the same name. */
struct process_group {
    int ranks, machines;
    __typeof__(moekit_cache_create) *cache_create;
    __typeof__(moekit_model_layer) *model_layer;
    __typeof__(moekit_layer_create) *layer_create;
    __typeof__(moekit_layer_load) *layer_load;
    __typeof__(moekit_layer_resident) *layer_resident;
    __typeof__(moekit_experts) *experts;
    struct summed_counters (*count)(const moekit_layer *layer);
};

extern const struct process_group single_process;

/* All of the command, from its arguments to its exit status. */
typedef int main_function(const struct process_group *processes, int argc, char **argv);

#endif
