/* Times moekit beside ggml on one file, in one process and on the same threads.
 *
 *     versus_ggml SCRATCH.gguf PRESET SKEW TYPE...
 *
 * Prints a Markdown table. ggml's time is that of its fastest buffer type. */
#include "base/numbers.h"
#include "base/threads.h"
#include "bench/ceilings.h"
#include "difference.h"
#include "duel.h"
#include "ggml_peer.h"
#include "random_gguf.h"
#include <moekit/moekit.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_TOKENS = 512, COMPARED_TOKENS = 32 };
static const int64_t token_counts[] = {1, COMPARED_TOKENS, MOST_TOKENS};

struct match {
    const char *path;
    const struct preset *preset;
    double skew;
    struct peer *peer;
    moekit_layer *layers[PEER_MOST_LAYERS], *exact;
    int layer_count;
    moekit_workspace *workspace;
    int64_t tokens;
    uint64_t random;
    float *x, *y;
};

struct contender {
    struct match *match;
    int variant; /* ggml's, or -1 for moekit */
    int layer;
};

static float *input_of(const struct contender *c) {
    return c->variant < 0 ? c->match->x : peer_input(c->match->peer, c->variant, c->layer);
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
    if (c->variant >= 0) return peer_forward(match->peer, c->variant, c->layer, error);
    return moekit_forward(match->layers[c->layer], match->workspace, match->x, NULL, match->tokens,
                          match->y, error);
}

static moekit_status set_tokens(struct match *match, int64_t tokens, moekit_error *error) {
    match->tokens = tokens;
    return peer_set_tokens(match->peer, tokens, error);
}

static moekit_status time_count(struct match *match, int64_t tokens, moekit_error *error) {
    MK_TRY(set_tokens(match, tokens, error));
    int count = 1 + peer_variant_count(match->peer);
    struct contender contenders[MOST_CONTENDERS];
    struct timed_call calls[MOST_CONTENDERS];
    struct standing standings[MOST_CONTENDERS];
    for (int i = 0; i < count; i++) {
        contenders[i] = (struct contender){match, i - 1, 0};
        calls[i] = (struct timed_call){&contenders[i], next_call, forward};
    }
    MK_TRY(take_turns(calls, count, USUAL_ROUNDS, standings, error));
    int best = 1;
    for (int i = 2; i < count; i++) best = standings[i].ratio < standings[best].ratio ? i : best;
    printf(" %s%s / %s = **%.2f** |", milliseconds(standings[best]).text, best > 1 ? "r" : "",
           milliseconds(standings[0]).text, standings[best].ratio);
    fflush(stdout);
    return MOEKIT_OK;
}

/* The median token's error against moekit's f32 precision. It also shows that both sides compute
 * the same layer. */
static moekit_status compare(struct match *match, int variant, moekit_error *error) {
    struct contender contender = {match, variant, 0};
    int64_t hidden = match->preset->hidden;
    fill_tokens(&(uint64_t){0}, 0, input_of(&contender), COMPARED_TOKENS, hidden);
    MK_TRY(forward(&contender, error));
    const float *got = variant < 0 ? match->y : peer_output(match->peer, variant, 0);
    fill_tokens(&(uint64_t){0}, 0, match->x, COMPARED_TOKENS, hidden);
    MK_TRY(moekit_forward(match->exact, match->workspace, match->x, NULL, COMPARED_TOKENS, match->x,
                          error));
    double errors[COMPARED_TOKENS];
    for (int64_t t = 0; t < COMPARED_TOKENS; t++)
        errors[t] = relative_error(got + t * hidden, match->x + t * hidden, hidden);
    double typical = median(errors, COMPARED_TOKENS);
    printf(" %.1f%% %s", 100 * typical, variant < 0 ? "|\n" : "/");
    return typical < 0.1 ? MOEKIT_OK : mk_fail(error, MOEKIT_ERR_FORMAT, "the outputs disagree");
}

static moekit_status open_layers(struct match *match, moekit_model *model, moekit_error *error) {
    for (int i = 0; i < match->layer_count; i++) {
        MK_TRY(moekit_model_layer(model, i, NULL, &match->layers[i], error));
        MK_TRY(moekit_layer_load(match->layers[i], error));
    }
    moekit_options exact = moekit_default_options();
    exact.precision = MOEKIT_PRECISION_F32;
    return moekit_model_layer(model, 0, &exact, &match->exact, error);
}

static moekit_status play(struct match *match, const char *type, moekit_error *error) {
    const struct preset *preset = match->preset;
    struct recipe recipe;
    MK_TRY(find_recipe(type, &recipe, error));
    int64_t bytes =
        3 * preset->experts * preset->width * moekit_row_bytes(recipe.weights, preset->hidden);
    match->layer_count =
        (int)mk_min(PEER_MOST_LAYERS, mk_ceil_div(uncached_bytes(), mk_max(bytes, 1)));
    MK_TRY(write_random_gguf(match->path, preset, &recipe, match->layer_count, error));
    moekit_model *model = NULL;
    MK_TRY(moekit_model_open(match->path, &model, error));
    moekit_status status = open_layers(match, model, error);
    moekit_model_close(model);
    MK_TRY(status);
    MK_TRY(peer_open(match->path, mk_default_threads(), &match->peer, error));

    printf("| %s |", recipe.name);
    for (int i = 0; i < MK_COUNT(token_counts); i++)
        MK_TRY(time_count(match, token_counts[i], error));
    MK_TRY(set_tokens(match, COMPARED_TOKENS, error));
    MK_TRY(compare(match, 0, error));
    return compare(match, -1, error);
}

static moekit_status play_all(struct match *shared, char **types, moekit_error *error) {
    MK_TRY(moekit_workspace_create(&shared->workspace, error));
    shared->x = malloc(shared->preset->hidden * 2 * MOST_TOKENS * sizeof(float));
    if (!shared->x) return mk_fail_memory(error, "activations");
    shared->y = shared->x + MOST_TOKENS * shared->preset->hidden;
    peer_print_build();
    printf("%s's routed experts, %d threads, skew %g\n"
           "ms a layer, ggml / moekit = the median ratio of the rounds; r: ggml repacked\n\n"
           "| type | 1 token | 32 | 512 | error |\n|---|---|---|---|---|\n",
           shared->preset->name, mk_default_threads(), shared->skew);
    for (; *types; types++) {
        struct match match = *shared;
        moekit_status status = play(&match, *types, error);
        peer_close(match.peer);
        moekit_layer_free(match.exact);
        for (int i = 0; i < match.layer_count; i++) moekit_layer_free(match.layers[i]);
        remove(match.path);
        MK_TRY(status);
    }
    return MOEKIT_OK;
}

int main(int argc, char **argv) {
    moekit_error error;
    if (argc < 5)
        return finish(mk_fail(&error, MOEKIT_ERR_ARGUMENT,
                              "usage: versus_ggml SCRATCH.gguf PRESET SKEW TYPE..."),
                      &error);
    struct match match = {.path = argv[1], .skew = fmin(fmax(strtod(argv[3], NULL), 0), 1)};
    moekit_status status = find_preset(argv[2], &match.preset, &error);
    if (status == MOEKIT_OK) status = play_all(&match, argv + 4, &error);
    moekit_workspace_free(match.workspace);
    free(match.x);
    return finish(status, &error);
}
