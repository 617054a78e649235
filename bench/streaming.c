/* Decodes with a model four times the memory that is left, in moekit and in ggml on a mapping.
 *
 *     streaming SCRATCH.gguf MEMORY SKEW
 *
 * It holds all other free memory itself, so turn swap off, or start it in a cgroup of that size.
 * The two take turns with that memory, and get the same tokens. Prints a Markdown table. */
#include "base/numbers.h"
#include "duel.h"
#include "ggml_peer.h"
#include "os/clock.h"
#include "os/system.h"
#include "random_gguf.h"
#include "threads/parallel.h"
#include <fcntl.h>
#include <moekit/moekit.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 5, WARMING_TOKENS = 25, TIMED_TOKENS = 30, MOST_HIDDEN = 8192 };

struct match {
    const char *path;
    int64_t memory, hidden;
    int layer_count;
    moekit_workspace *workspace;
};

struct side {
    const struct match *match;
    double skew;
    uint64_t random;
    struct peer *peer; /* or these: */
    moekit_cache *cache;
    moekit_layer *layers[PEER_MOST_LAYERS];
};

static moekit_status decode(struct side *side, int tokens, double *tokens_per_second,
                            moekit_error *error) {
    const struct match *match = side->match;
    double seconds = 0;
    for (int call = 0; call < tokens * match->layer_count; call++) {
        int layer = call % match->layer_count;
        float own[MOST_HIDDEN];
        float *x = side->peer ? ggml_engine.input(side->peer, 0, layer) : own;
        fill_tokens(&side->random, side->skew, x, 1, match->hidden);
        double start = mk_seconds_now();
        MK_TRY(side->peer
                   ? ggml_engine.forward(side->peer, 0, layer, error)
                   : moekit_forward(side->layers[layer], match->workspace, x, NULL, 1, x, error));
        seconds += mk_seconds_now() - start;
    }
    *tokens_per_second = tokens / seconds;
    return MOEKIT_OK;
}

struct streamed {
    double tokens_per_second, hit_rate;
};

static moekit_status stream(struct side *side, moekit_model *model, struct streamed *result,
                            moekit_error *error) {
    moekit_options options = moekit_default_options();
    options.cache = side->cache;
    for (int i = 0; i < side->match->layer_count; i++)
        MK_TRY(moekit_model_layer(model, i, &options, &side->layers[i], error));
    MK_TRY(decode(side, WARMING_TOKENS, &result->tokens_per_second, error));
    moekit_cache_counters before = moekit_default_cache_counters();
    moekit_cache_counters after = before;
    moekit_cache_count(side->cache, &before);
    MK_TRY(decode(side, TIMED_TOKENS, &result->tokens_per_second, error));
    moekit_cache_count(side->cache, &after);
    double hits = (double)(after.hits - before.hits);
    result->hit_rate = hits / (hits + (double)(after.misses - before.misses));
    return MOEKIT_OK;
}

/* A `memory` of 0 is the budget that moekit chooses. */
static moekit_status run_moekit(struct side side, int64_t memory, struct streamed *result,
                                moekit_error *error) {
    moekit_cache_options options = moekit_default_cache_options();
    options.memory = memory;
    moekit_model *model = NULL;
    moekit_status status = moekit_model_open(side.match->path, &model, error);
    if (status == MOEKIT_OK) status = moekit_cache_create(&options, &side.cache, error);
    if (status == MOEKIT_OK) status = stream(&side, model, result, error);
    for (int i = 0; i < side.match->layer_count; i++) moekit_layer_free(side.layers[i]);
    moekit_cache_free(side.cache);
    moekit_model_close(model);
    return status;
}

static moekit_status run_ggml(struct side side, int advice, double *tokens_per_second,
                              moekit_error *error) {
    moekit_status status =
        open_mapped_ggml(side.match->path, mk_default_threads(), advice, &side.peer, error);
    if (status == MOEKIT_OK) status = ggml_engine.set_tokens(side.peer, 1, error);
    if (status == MOEKIT_OK) status = decode(&side, WARMING_TOKENS, tokens_per_second, error);
    if (status == MOEKIT_OK) status = decode(&side, TIMED_TOKENS, tokens_per_second, error);
    ggml_engine.close(side.peer);
    return status;
}

enum { GGML_ADVISED, GGML_PLAIN, SET, SET_HITS, SET_RATIO, AUTO, AUTO_HITS, AUTO_RATIO, COLUMNS };

static moekit_status play_round(const struct match *match, double skew, uint64_t seed, double *row,
                                moekit_error *error) {
    struct streamed result;
    struct side skewed = {match, skew, .random = seed};
    MK_TRY(run_ggml(skewed, POSIX_FADV_SEQUENTIAL, &row[GGML_ADVISED], error));
    MK_TRY(run_ggml(skewed, POSIX_FADV_NORMAL, &row[GGML_PLAIN], error));
    for (double *cells = &row[SET]; cells <= &row[AUTO]; cells += AUTO - SET) {
        MK_TRY(run_moekit(skewed, cells == &row[SET] ? match->memory / 10 * 9 : 0, &result, error));
        cells[0] = result.tokens_per_second;
        cells[1] = 100 * result.hit_rate;
        cells[2] = result.tokens_per_second / fmax(row[GGML_ADVISED], row[GGML_PLAIN]);
    }
    return MOEKIT_OK;
}

static void print_row(const char *name, const double *row) {
    printf("| %s |", name);
    for (int i = 0; i < COLUMNS; i++)
        printf(i == SET_HITS || i == AUTO_HITS ? " %.0f%% |" : " %.2f |", row[i]);
    putchar('\n');
    fflush(stdout);
}

static moekit_status play(const struct match *match, double skew, moekit_error *error) {
    printf("| | ggml advised as by llama.cpp, tokens/s "
           "| not advised | moekit in 90%% of the memory | hits | ratio | in its automatic budget "
           "| hits | ratio |\n|---|---|---|---|---|---|---|---|---|\n");
    double columns[COLUMNS][ROUNDS];
    double row[COLUMNS];
    for (int round = 0; round < ROUNDS; round++) {
        MK_TRY(play_round(match, skew, 1 + round, row, error));
        print_row("round", row);
        for (int i = 0; i < COLUMNS; i++) columns[i][round] = row[i];
    }
    for (int i = 0; i < COLUMNS; i++) row[i] = median(columns[i], ROUNDS);
    print_row("median", row);
    return MOEKIT_OK;
}

static moekit_status prepare(struct match *match, int64_t memory, struct mk_pages *ballast,
                             moekit_error *error) {
    const struct preset *preset = preset_at(0);
    struct recipe recipe;
    MK_TRY(find_recipe(preset->format, &recipe, error));
    int64_t bytes = 3 * preset->experts * preset->intermediate_size *
                    moekit_row_bytes(recipe.weights, preset->hidden);
    MK_TRY(mk_check_range("MEMORY", memory, 512 << 20, bytes * PEER_MOST_LAYERS / 4, error));
    match->memory = memory;
    match->hidden = preset->hidden;
    match->layer_count = (int)mk_ceil_div(4 * memory, bytes);
    MK_TRY(write_random_gguf(match->path, preset, &recipe, match->layer_count, error));
    MK_TRY(mk_pages_create(ballast, mk_free_memory("") - memory, "the memory to hold", error));
    memset(ballast->data, 1, ballast->bytes);
    char build[256];
    ggml_engine.describe(build, sizeof build);
    printf("ggml %s\n", build);
    printf("%d layers of %s's experts in %s, %.2f GB; %.2f GB of memory left; %d threads\n\n",
           match->layer_count, preset->name, recipe.name,
           (double)(bytes * match->layer_count) / 1e9, (double)mk_free_memory("") / 1e9,
           mk_default_threads());
    return moekit_workspace_create(&match->workspace, error);
}

int main(int argc, char **argv) {
    moekit_error error;
    if (argc != 4)
        return finish(
            mk_fail(&error, MOEKIT_ERR_ARGUMENT, "usage: streaming SCRATCH.gguf MEMORY SKEW"),
            &error);
    struct match match = {.path = argv[1]};
    struct mk_pages ballast = {0};
    int64_t memory = 0;
    moekit_status status = moekit_parse_memory(argv[2], &memory, &error);
    if (status == MOEKIT_OK) status = prepare(&match, memory, &ballast, &error);
    if (status == MOEKIT_OK) status = play(&match, fmin(fmax(strtod(argv[3], NULL), 0), 1), &error);
    remove(match.path);
    mk_pages_free(&ballast);
    moekit_workspace_free(match.workspace);
    return finish(status, &error);
}
