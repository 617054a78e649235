/* Times each safetensors format, and quantising at load, beside the GGUF type nearest in bits.
 * Prints a Markdown table. Arguments, if any, choose rows by name. */
#include "base/numbers.h"
#include "bench/ceilings.h"
#include "bench/presets.h"
#include "duel.h"
#include <stdio.h>
#include <stdlib.h>

enum { MOST_LAYERS = 16, MOST_TOKENS = 512 };
static const int64_t token_counts[] = {1, 32, MOST_TOKENS};

static const struct pairing {
    const char *name, *recipe, *nearest;
    moekit_quantize quantize;
} pairings[] = {
    {"fp8-block", .nearest = "BF16"},
    {"fp8-channel", .nearest = "BF16"},
    {"fp4-e8m0", .nearest = "MXFP4"},
    {"fp4-e4m3", .nearest = "NVFP4"},
    {"int4-g32", .nearest = "Q4_0"},
    {"int4-g64", .nearest = "Q4_0"},
    {"int4-row", .nearest = "Q4_0"},
    {"int4-zero-point", .nearest = "Q4_0"},
    {"gptq", .nearest = "Q4_0"},
    {"gptq-act-order", .nearest = "Q4_0"},
    {"awq", .nearest = "Q4_0"},
    {"mlx-4bit", .nearest = "Q4_0"},
    {"int8-row", .nearest = "Q8_0"},
    {"mlx-8bit", .nearest = "Q8_0"},
    {"quantize-int8", "BF16", "Q8_0", MOEKIT_QUANTIZE_INT8},
    {"quantize-int4", "BF16", "Q4_K", MOEKIT_QUANTIZE_INT4},
};

static const struct preset *preset;
static moekit_workspace *workspace;
static int64_t tokens;
static float *x;

struct contender {
    moekit_layer *layers[MOST_LAYERS];
    int count, turn;
};

static moekit_status add_layers(struct contender *c, const moekit_layer_spec *spec,
                                moekit_quantize quantize, moekit_error *error) {
    moekit_options options = moekit_default_options();
    options.quantize = quantize;
    moekit_layer_info info = moekit_default_layer_info();
    while (c->count < MOST_LAYERS && c->count * info.packed_bytes < uncached_bytes()) {
        MK_TRY(moekit_layer_create(spec, &options, &c->layers[c->count], error));
        moekit_layer_describe(c->layers[c->count], &info);
        MK_TRY(moekit_layer_load(c->layers[c->count++], error));
    }
    return MOEKIT_OK;
}

static moekit_status load(struct contender *c, const char *format, moekit_quantize quantize,
                          moekit_error *error) {
    struct recipe recipe;
    MK_TRY(find_recipe(format, &recipe, error));
    struct preset_weights weights;
    moekit_status status = make_preset_weights(preset, &recipe, &weights, error);
    if (status == MOEKIT_OK) status = add_layers(c, &weights.spec, quantize, error);
    free_preset_weights(&weights);
    return status;
}

static void next_call(void *context) {
    static uint64_t state;
    ((struct contender *)context)->turn++;
    fill_tokens(&state, 0, x, tokens, preset->hidden);
}

static moekit_status forward(void *context, moekit_error *error) {
    const struct contender *c = context;
    return moekit_forward(c->layers[c->turn % c->count], workspace, x, NULL, tokens, x, error);
}

static moekit_status play(const struct pairing *pairing, struct contender pair[2],
                          moekit_error *error) {
    MK_TRY(load(&pair[0], pairing->nearest, MOEKIT_QUANTIZE_NONE, error));
    MK_TRY(load(&pair[1], pairing->recipe ? pairing->recipe : pairing->name, pairing->quantize,
                error));
    struct timed_call calls[] = {{&pair[0], next_call, forward}, {&pair[1], next_call, forward}};
    printf("| %s | %s |", pairing->name, pairing->nearest);
    for (int i = 0; i < MK_COUNT(token_counts); i++) {
        struct standing standings[2];
        tokens = token_counts[i];
        MK_TRY(take_turns(calls, 2, USUAL_ROUNDS, standings, error));
        printf(" %.2f |", standings[1].ratio);
    }
    putchar('\n');
    fflush(stdout);
    return MOEKIT_OK;
}

static moekit_status play_all(char **names, moekit_error *error) {
    MK_TRY(find_preset("qwen3-30b-a3b", &preset, error));
    MK_TRY(moekit_workspace_create(&workspace, error));
    x = malloc(MOST_TOKENS * preset->hidden * sizeof *x);
    if (!x) return mk_fail_memory(error, "activations");
    printf("%s's shape; a format's time over that of the GGUF type\n\n"
           "| format | GGUF type | 1 token | 32 | 512 |\n|---|---|---|---|---|\n",
           preset->name);
    for (int i = 0; i < MK_COUNT(pairings); i++) {
        bool chosen = !*names;
        for (char **name = names; *name; name++) chosen |= !strcmp(*name, pairings[i].name);
        struct contender pair[2] = {0};
        moekit_status status = chosen ? play(&pairings[i], pair, error) : MOEKIT_OK;
        for (int j = 0; j < 2 * MOST_LAYERS; j++) moekit_layer_free(pair[j % 2].layers[j / 2]);
        MK_TRY(status);
    }
    return MOEKIT_OK;
}

int main(int argc, char **argv) {
    moekit_error error;
    return finish(play_all(argv + (argc > 0), &error), &error);
}
