/* Times moekit beside other engines on one file, in one process and on the same threads.
 *
 *     versus [OPTION=VALUE...] SCRATCH.gguf PRESET TYPE TOKENS,... SKEW,... [ENGINE...]
 *
 * The options are moekit's, as in choices.h. An engine is a shared library, or one more option,
 * which stands for moekit with that option changed. Three more options are for calls that take
 * seconds: rounds=N; layers=N, the most to rotate over; and variant=N, which times only that
 * variant of each library.
 *
 * Prints a line of JSON for each skew and token count. An engine's time is its fastest variant's.
 */
#include "base/numbers.h"
#include "bench/ceilings.h"
#include "choices.h"
#include "difference.h"
#include "duel.h"
#include "ggml_peer.h"
#include "json.h"
#include "random_gguf.h"
#include "threads/parallel.h"
#include <dlfcn.h>
#include <moekit/moekit.h>
#include <stdlib.h>

enum { MOST_TOKENS = 512, COMPARED_TOKENS = 32 };
enum { MOST_SETUPS = 6, MOST_ENGINES = (MOST_CONTENDERS - MOST_SETUPS - 1) / PEER_MOST_VARIANTS };

/* moekit with one set of options. All are compared with the first. */
struct setup {
    const char *name;
    moekit_options options;
    moekit_layer *layers[PEER_MOST_LAYERS];
    double error;
};

struct rival {
    const struct peer_engine *engine;
    struct peer *peer;
    int first_variant, variant_count; /* those that are timed */
    double error;
};

struct match {
    const char *path;
    const struct preset *preset;
    struct recipe recipe;
    struct rival rivals[MOST_ENGINES];
    int rival_count;
    struct setup setups[MOST_SETUPS];
    int setup_count, layer_count;
    int rounds, most_layers;
    int only_variant; /* -1 for all */
    moekit_workspace *workspace;
    struct mk_pages memory; /* to measure the bandwidth on */
    double skew;
    int64_t tokens;
    uint64_t random;
    float *x, *y, *exact;
};

struct contender {
    struct match *match;
    const struct rival *rival; /* NULL for moekit, whose variants are its setups */
    int variant, layer;
};

static float *input_of(const struct contender *c) {
    return c->rival ? c->rival->engine->input(c->rival->peer, c->variant, c->layer) : c->match->x;
}

static void next_call(void *context) {
    struct contender *c = context;
    struct match *match = c->match;
    c->layer = (c->layer + 1) % match->layer_count;
    fill_tokens(&match->random, match->skew, input_of(c), match->tokens, match->preset->hidden);
}

static moekit_status forward(void *context, moekit_error *error) {
    const struct contender *c = context;
    const struct match *match = c->match;
    if (c->rival) return c->rival->engine->forward(c->rival->peer, c->variant, c->layer, error);
    return moekit_forward(match->setups[c->variant].layers[c->layer], match->workspace, match->x,
                          NULL, match->tokens, match->y, error);
}

static moekit_status only_read(void *context, moekit_error *error) {
    (void)error;
    read_probe_memory(mk_default_threads(), &((const struct contender *)context)->match->memory);
    return MOEKIT_OK;
}

static moekit_status set_tokens(struct match *match, int64_t tokens, moekit_error *error) {
    MK_TRY(mk_check_range("tokens", tokens, 1, MOST_TOKENS, error));
    match->tokens = tokens;
    for (struct rival *r = match->rivals; r < match->rivals + match->rival_count; r++)
        MK_TRY(r->engine->set_tokens(r->peer, tokens, error));
    return MOEKIT_OK;
}

static json_object *rival_json(const struct rival *rival, const struct standing *variants) {
    int best = 0;
    for (int i = 1; i < rival->variant_count; i++)
        if (variants[i].ratio < variants[best].ratio) best = i;
    char build[256];
    rival->engine->describe(build, sizeof build);
    json_object *object = json_object_new_object();
    put_text(object, "name", rival->engine->name);
    put_text(object, "build", build);
    put_real(object, "ms", variants[best].seconds * 1e3);
    put_real(object, "ratio", variants[best].ratio);
    put_bool(object, "repacked", rival->first_variant + best > 0);
    put_real(object, "error", rival->error);
    return object;
}

static moekit_layer_info describe(const struct setup *setup) {
    moekit_layer_info info = moekit_default_layer_info();
    moekit_layer_describe(setup->layers[0], &info);
    return info;
}

static void put_setup(json_object *object, const struct setup *setup, struct standing standing) {
    moekit_layer_info info = describe(setup);
    put_real(object, "ms", standing.seconds * 1e3);
    put_real(object, "error", setup->error);
    put_real(object, "memory_over_file", (double)info.packed_bytes / (double)info.bytes);
}

static json_object *setup_json(const struct setup *setup, struct standing standing) {
    json_object *object = json_object_new_object();
    put_text(object, "name", setup->name);
    put_text(object, "build", "of this moekit");
    put_real(object, "ratio", standing.ratio);
    put_bool(object, "repacked", false);
    put_setup(object, setup, standing);
    return object;
}

/* The standings are the first setup's, every rival's variants', the other setups', and at one token
 * the bare reading's. */
static void print_result(const struct match *match, const struct standing *standings) {
    json_object *result = json_object_new_object();
    json_object *peers = json_object_new_array();
    put_text(result, "preset", match->preset->name);
    put_text(result, "type", match->recipe.name);
    put_integer(result, "threads", mk_default_threads());
    put_real(result, "skew", match->skew);
    put_integer(result, "tokens", match->tokens);
    put_setup(result, match->setups, *standings++);
    for (const struct rival *r = match->rivals; r < match->rivals + match->rival_count; r++) {
        json_object_array_add(peers, rival_json(r, standings));
        standings += r->variant_count;
    }
    for (int i = 1; i < match->setup_count; i++)
        json_object_array_add(peers, setup_json(&match->setups[i], *standings++));
    json_object_object_add(result, "peers", peers);
    if (match->tokens == 1) {
        moekit_layer_info info = describe(match->setups);
        double read = (double)match->memory.bytes;
        put_real(result, "bandwidth", read / standings->seconds);
        put_real(result, "bandwidth_share",
                 (double)info.packed_bytes_per_token / read * standings->ratio);
    }
    print_json(result);
    fflush(stdout);
}

static moekit_status time_count(struct match *match, int64_t tokens, moekit_error *error) {
    MK_TRY(set_tokens(match, tokens, error));
    struct contender contenders[MOST_CONTENDERS] = {{.match = match}};
    struct timed_call calls[MOST_CONTENDERS];
    struct standing standings[MOST_CONTENDERS];
    int count = 1;
    for (const struct rival *r = match->rivals; r < match->rivals + match->rival_count; r++)
        for (int i = 0; i < r->variant_count; i++)
            contenders[count++] = (struct contender){match, r, r->first_variant + i, 0};
    for (int i = 1; i < match->setup_count; i++)
        contenders[count++] = (struct contender){match, NULL, i, 0};
    for (int i = 0; i < count; i++)
        calls[i] = (struct timed_call){&contenders[i], next_call, forward};
    if (tokens == 1) calls[count++] = (struct timed_call){contenders, next_call, only_read};
    MK_TRY(take_turns(calls, count, match->rounds, standings, error));
    print_result(match, standings);
    return MOEKIT_OK;
}

static void fill_compared_tokens(const struct match *match, float *x) {
    fill_tokens(&(uint64_t){0}, 0, x, COMPARED_TOKENS, match->preset->hidden);
}

static moekit_status compute_exact(struct match *match, moekit_model *model, moekit_error *error) {
    moekit_options options = moekit_default_options();
    options.precision = MOEKIT_PRECISION_F32;
    moekit_layer *layer = NULL;
    MK_TRY(moekit_model_layer(model, 0, &options, &layer, error));
    fill_compared_tokens(match, match->x);
    moekit_status status = moekit_forward(layer, match->workspace, match->x, NULL, COMPARED_TOKENS,
                                          match->exact, error);
    moekit_layer_free(layer);
    return status;
}

/* The median token's error against moekit's f32 precision. It also shows that all compute the same
 * layer. */
static moekit_status compare(struct contender c, double *typical, moekit_error *error) {
    int64_t hidden = c.match->preset->hidden;
    fill_compared_tokens(c.match, input_of(&c));
    MK_TRY(forward(&c, error));
    const float *got = c.rival ? c.rival->engine->output(c.rival->peer, c.variant, 0) : c.match->y;
    double errors[COMPARED_TOKENS];
    for (int64_t t = 0; t < COMPARED_TOKENS; t++)
        errors[t] = relative_error(got + t * hidden, c.match->exact + t * hidden, hidden);
    *typical = median(errors, COMPARED_TOKENS);
    if (*typical < 0.1) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_FORMAT, "%s computes another layer",
                   c.rival ? c.rival->engine->name : "moekit");
}

/* An engine's error is that of its last comparison: of the weights as they are in the file. */
static moekit_status compare_all(struct match *match, moekit_error *error) {
    MK_TRY(set_tokens(match, COMPARED_TOKENS, error));
    for (struct rival *r = match->rivals; r < match->rivals + match->rival_count; r++)
        for (int variant = r->engine->variant_count(r->peer) - 1; variant >= 0; variant--)
            MK_TRY(compare((struct contender){match, r, variant, 0}, &r->error, error));
    for (int i = 0; i < match->setup_count; i++)
        MK_TRY(compare((struct contender){match, NULL, i, 0}, &match->setups[i].error, error));
    return MOEKIT_OK;
}

static moekit_status open_layers(struct match *match, moekit_model *model, moekit_error *error) {
    MK_TRY(compute_exact(match, model, error));
    for (struct setup *s = match->setups; s < match->setups + match->setup_count; s++)
        for (int i = 0; i < match->layer_count; i++) {
            MK_TRY(moekit_model_layer(model, i, &s->options, &s->layers[i], error));
            MK_TRY(moekit_layer_load(s->layers[i], error));
        }
    return MOEKIT_OK;
}

static moekit_status open_all(struct match *match, moekit_error *error) {
    const struct preset *preset = match->preset;
    MK_TRY(moekit_workspace_create(&match->workspace, error));
    MK_TRY(make_probe_memory(mk_default_threads(), &match->memory, error));
    match->x = malloc(preset->hidden * 3 * MOST_TOKENS * sizeof(float));
    if (!match->x) return mk_fail_memory(error, "activations");
    match->y = match->x + MOST_TOKENS * preset->hidden;
    match->exact = match->y + MOST_TOKENS * preset->hidden;

    int64_t row_bytes = moekit_row_bytes(match->recipe.weights, expert_hidden(preset));
    int64_t bytes = mk_max(1, 3 * preset->experts * preset->intermediate_size * row_bytes);
    match->layer_count = (int)mk_min(match->most_layers, mk_ceil_div(uncached_bytes(), bytes));
    MK_TRY(write_random_gguf(match->path, preset, &match->recipe, match->layer_count, error));
    moekit_model *model = NULL;
    MK_TRY(moekit_model_open(match->path, &model, error));
    moekit_status status = open_layers(match, model, error);
    moekit_model_close(model);
    MK_TRY(status);
    for (struct rival *r = match->rivals; r < match->rivals + match->rival_count; r++)
        MK_TRY(r->engine->open(match->path, mk_default_threads(), &r->peer, error));
    return MOEKIT_OK;
}

/* A fork of ggml has ggml's symbols, and must find its own. */
static moekit_status add_engine(struct match *match, const char *path, moekit_error *error) {
    MK_TRY(mk_check_range("engines", match->rival_count + 1, 1, MOST_ENGINES, error));
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
    const struct peer_engine *engine = library ? dlsym(library, "peer_engine") : NULL;
    if (!engine) return mk_fail(error, MOEKIT_ERR_IO, "%s", dlerror());
    match->rivals[match->rival_count++].engine = engine;
    return MOEKIT_OK;
}

static moekit_status add_setup(struct match *match, const char *option, moekit_error *error) {
    MK_TRY(mk_check_range("setups", match->setup_count + 1, 1, MOST_SETUPS, error));
    struct setup *setup = &match->setups[match->setup_count++];
    setup->name = option;
    setup->options = match->setups[0].options;
    return choose_option(option, &setup->options, error);
}

static bool is_option(const char *argument) {
    return strchr(argument, '=') && !strchr(argument, '/');
}

static moekit_status read_number(const char *option, int least, int most, int *value,
                                 moekit_error *error) {
    const char *text = strchr(option, '=') + 1;
    char *end = NULL;
    long number = strtol(text, &end, 10);
    *value = (int)number;
    if (end != text && !*end && number >= least && number <= most) return MOEKIT_OK;
    return mk_fail(error, MOEKIT_ERR_ARGUMENT, "%s: give a number from %d to %d", option, least,
                   most);
}

static moekit_status read_option(struct match *match, const char *option, moekit_error *error) {
    if (strstr(option, "rounds=") == option)
        return read_number(option, 1, MOST_ROUNDS, &match->rounds, error);
    if (strstr(option, "layers=") == option)
        return read_number(option, 1, PEER_MOST_LAYERS, &match->most_layers, error);
    if (strstr(option, "variant=") == option)
        return read_number(option, 0, PEER_MOST_VARIANTS - 1, &match->only_variant, error);
    return choose_option(option, &match->setups[0].options, error);
}

static moekit_status choose_variants(struct match *match, moekit_error *error) {
    bool all = match->only_variant < 0;
    for (struct rival *r = match->rivals; r < match->rivals + match->rival_count; r++) {
        int count = r->engine->variant_count(r->peer);
        r->first_variant = all ? 0 : match->only_variant;
        r->variant_count = all ? count : 1;
        MK_TRY(mk_check_range("the variant", r->first_variant, 0, count - 1, error));
    }
    return MOEKIT_OK;
}

static moekit_status play(struct match *match, int count, char **arguments, moekit_error *error) {
    /* The peers hold codebook types at the size of their files, so moekit does too. */
    moekit_options *options = &match->setups[0].options;
    *options = moekit_default_options();
    options->codebooks = MOEKIT_CODEBOOKS_INDICES;
    match->rounds = USUAL_ROUNDS;
    match->most_layers = PEER_MOST_LAYERS;
    match->only_variant = -1;
    for (; count > 0 && is_option(*arguments); count--)
        MK_TRY(read_option(match, *arguments++, error));
    if (count < 5)
        return mk_fail(
            error, MOEKIT_ERR_ARGUMENT,
            "usage: versus [OPTION=VALUE...] SCRATCH.gguf PRESET TYPE TOKENS SKEWS [ENGINE...]");
    match->path = arguments[0];
    MK_TRY(find_preset(arguments[1], &match->preset, error));
    MK_TRY(find_recipe(arguments[2], &match->recipe, error));
    for (char **engine = arguments + 5; *engine; engine++)
        MK_TRY((is_option(*engine) ? add_setup : add_engine)(match, *engine, error));
    MK_TRY(open_all(match, error));
    MK_TRY(choose_variants(match, error));
    MK_TRY(compare_all(match, error));
    for (const char *skew = arguments[4]; skew; skew = next_item(skew)) {
        match->skew = fmin(fmax(strtod(skew, NULL), 0), 1);
        for (const char *tokens = arguments[3]; tokens; tokens = next_item(tokens))
            MK_TRY(time_count(match, strtoll(tokens, NULL, 10), error));
    }
    return MOEKIT_OK;
}

int main(int argc, char **argv) {
    moekit_error error;
    struct match match = {.rivals = {{.engine = &ggml_engine}}, .rival_count = 1, .setup_count = 1};
    moekit_status status = play(&match, argc - 1, argv + 1, &error);
    for (int i = 0; i < match.rival_count; i++) match.rivals[i].engine->close(match.rivals[i].peer);
    for (int s = 0; s < match.setup_count; s++)
        for (int i = 0; i < match.layer_count; i++) moekit_layer_free(match.setups[s].layers[i]);
    if (match.layer_count) remove(match.path);
    mk_pages_free(&match.memory);
    moekit_workspace_free(match.workspace);
    free(match.x);
    return finish(status, &error);
}
