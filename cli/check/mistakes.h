/* The usual mistakes in an MoE layer, each made on purpose on a sample of tokens. */
#ifndef MK_CLI_CHECK_MISTAKES_H
#define MK_CLI_CHECK_MISTAKES_H

#include "check/sample.h"
#include "family/model.h"
#include <stdio.h>

struct trial {
    bool made;      /* false if this layer has no room for the mistake */
    char text[160]; /* starts as the mistake's, and may be made more precise */
};

struct mistake {
    const char *key, *text;

    /* Sets the sample's `y`, which starts as the right output, to what this mistake gives. */
    moekit_status (*make)(const struct mistake *mistake, const struct sample *sample,
                          struct trial *trial, moekit_error *error);

    /* For `make`, which uses what it needs. An edit returns whether it has changed anything. */
    bool (*edit_routing)(moekit_routing *routing);
    mk_edit *edit_layer;
    void (*edit_gate_up)(const float *gate_up, int64_t size, float *edited);
    moekit_experts_part part;

    bool last_resort; /* it fits whenever a more telling mistake does */
};

/* Three entries of a list: engines often run the shared expert through other code than the routed
 * ones. The arguments after `text` start with `make`. */
// clang-format off
#define IN_EACH_PART(key, text, ...)                                                               \
    {key, text, __VA_ARGS__, .part = MOEKIT_ALL_EXPERTS},                                          \
    {key, text ", in the routed experts", __VA_ARGS__, .part = MOEKIT_ROUTED_EXPERTS},             \
    {key, text ", in the shared expert", __VA_ARGS__, .part = MOEKIT_SHARED_EXPERT}
// clang-format on

/* The sample's layer with an edit. `*layer` is NULL if that changes nothing. */
static inline moekit_status edited_layer(const struct sample *sample, mk_edit *edit,
                                         moekit_layer **layer, moekit_error *error) {
    const struct comparison *c = sample->comparison;
    return mk_model_layer_edited(c->job.model, c->arguments->layer, &sample->options, edit, layer,
                                 error);
}

/* Each list ends with a NULL key, and has the broader form of a mistake before the narrower. */
extern const struct mistake routing_mistakes[], expert_mistakes[], activation_mistakes[],
    sum_mistakes[];

#endif
