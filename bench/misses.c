/* Decodes with so small a budget that nearly every expert is a miss, from a Q4_K file and from its
 * packed file, and compares the bytes read with what the disk can give.
 *
 *     misses SCRATCH.gguf SCRATCH.packed ROUNDS
 *
 * It writes the files unless they exist, and leaves them. Prints a Markdown table. */
#include "base/numbers.h"
#include "disk_rate.h"
#include "duel.h"
#include "os/clock.h"
#include "os/paths.h"
#include "random_gguf.h"
#include <moekit/moekit.h>
#include <stdio.h>
#include <stdlib.h>

enum { LAYERS = 13, WARMING_TOKENS = 25, TIMED_TOKENS = 60, MOST_HIDDEN = 8192 };
enum { BUDGET = 360 << 20 }; /* the least at which a token's misses all go out at once */
enum { DISK, MOEKIT, SHARE, PACE, FIGURES };

struct side {
    moekit_cache *cache;
    moekit_workspace *workspace;
    moekit_layer *layers[LAYERS];
    uint64_t random;
};

static moekit_status decode(struct side *side, int tokens, double *figures, moekit_error *error) {
    moekit_cache_counters before = moekit_default_cache_counters();
    moekit_cache_counters after = before;
    moekit_cache_count(side->cache, &before);
    double seconds = 0;
    for (int call = 0; call < tokens * LAYERS; call++) {
        float x[MOST_HIDDEN];
        fill_tokens(&side->random, 0, x, 1, preset_at(0)->hidden);
        double start = mk_seconds_now();
        MK_TRY(moekit_forward(side->layers[call % LAYERS], side->workspace, x, NULL, 1, x, error));
        seconds += mk_seconds_now() - start;
    }
    moekit_cache_count(side->cache, &after);
    figures[MOEKIT] = (double)(after.bytes_read - before.bytes_read) / seconds / 1e9;
    figures[PACE] = tokens / seconds;
    return MOEKIT_OK;
}

static moekit_status stream(struct side *side, moekit_model *model, const char *packed,
                            double *figures, moekit_error *error) {
    moekit_cache_options sized = moekit_default_cache_options();
    sized.memory = BUDGET;
    MK_TRY(moekit_cache_create(&sized, &side->cache, error));
    MK_TRY(moekit_workspace_create(&side->workspace, error));
    moekit_options options = moekit_default_options();
    options.cache = side->cache;
    options.packed = packed;
    for (int i = 0; i < LAYERS; i++)
        MK_TRY(moekit_model_layer(model, i, &options, &side->layers[i], error));
    MK_TRY(decode(side, WARMING_TOKENS, figures, error));
    return decode(side, TIMED_TOKENS, figures, error);
}

/* Each file has its own disk rate, since a disk may serve one better than another. */
static moekit_status measure(moekit_model *model, const char *path, bool is_packed, uint64_t seed,
                             double *figures, moekit_error *error) {
    MK_TRY(measure_disk_rate(path, &figures[DISK], error));
    struct side side = {.random = seed};
    moekit_status status = stream(&side, model, is_packed ? path : "", figures, error);
    figures[DISK] /= 1e9;
    figures[SHARE] = 100 * figures[MOEKIT] / figures[DISK];
    for (int i = 0; i < LAYERS; i++) moekit_layer_free(side.layers[i]);
    moekit_workspace_free(side.workspace);
    moekit_cache_free(side.cache);
    return status;
}

static void print_row(const char *name, int is_packed, const double *figures) {
    printf("| %s | %s | %.2f | %.2f | %.0f%% | %.1f |\n", name, is_packed ? "packed" : "Q4_K",
           figures[DISK], figures[MOEKIT], figures[SHARE], figures[PACE]);
    fflush(stdout);
}

static moekit_status play(moekit_model *model, char *const paths[2], int rounds,
                          moekit_error *error) {
    double columns[2][FIGURES][MOST_ROUNDS];
    double row[FIGURES] = {0};
    puts("| | file | disk, GB/s | moekit, GB/s | share | tokens/s |\n|---|---|---|---|---|---|");
    for (int round = 0; round < rounds; round++)
        for (int is_packed = 0; is_packed < 2; is_packed++) {
            MK_TRY(measure(model, paths[is_packed], is_packed, 1 + round, row, error));
            print_row("round", is_packed, row);
            for (int i = 0; i < FIGURES; i++) columns[is_packed][i][round] = row[i];
        }
    for (int is_packed = 0; is_packed < 2; is_packed++) {
        for (int i = 0; i < FIGURES; i++) row[i] = median(columns[is_packed][i], rounds);
        print_row("median", is_packed, row);
    }
    return MOEKIT_OK;
}

static moekit_status run(int argc, char **argv, moekit_model **model, moekit_error *error) {
    if (argc != 4)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "usage: misses SCRATCH.gguf SCRATCH.packed ROUNDS");
    int64_t rounds = strtoll(argv[3], NULL, 10);
    MK_TRY(mk_check_range("ROUNDS", rounds, 1, MOST_ROUNDS, error));
    struct recipe recipe;
    MK_TRY(find_recipe(preset_at(0)->format, &recipe, error));
    if (!mk_path_exists(argv[1]))
        MK_TRY(write_random_gguf(argv[1], preset_at(0), &recipe, LAYERS, error));
    MK_TRY(moekit_model_open(argv[1], model, error));
    if (!mk_path_exists(argv[2])) MK_TRY(moekit_model_pack(*model, argv[2], NULL, NULL, error));
    return play(*model, argv + 1, (int)rounds, error);
}

int main(int argc, char **argv) {
    moekit_error error;
    moekit_model *model = NULL;
    moekit_status status = run(argc, argv, &model, &error);
    moekit_model_close(model);
    return finish(status, &error);
}
