/* Who holds the experts for `run` and `bench`: this process alone, or the ranks that it leads. */
#ifndef MK_CLI_TEAM_H
#define MK_CLI_TEAM_H

#include <moekit/moekit.h>

/* Summed over the team. */
struct totals {
    moekit_cache_counters cache; /* all zero if there is none */
    int64_t tokens, bytes_sent;  /* between ranks */
};

/* Each function takes the arguments of the library's call of a like name. */
struct team {
    int ranks, machines;
    __typeof__(moekit_cache_create) *cache_create;
    __typeof__(moekit_model_layer) *model_layer;
    __typeof__(moekit_layer_create) *layer_create;
    __typeof__(moekit_layer_load) *layer_load;
    __typeof__(moekit_layer_resident) *layer_resident;
    __typeof__(moekit_experts) *experts;
    struct totals (*count)(const moekit_layer *layer);
};

extern const struct team alone;

/* All of the command, from its arguments to its exit status. */
typedef int program(const struct team *team, int argc, char **argv);

#endif
