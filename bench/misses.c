/* Decodes with so small a budget that nearly every expert is a miss, from a GGUF file and from its
 * packed file, and compares the bytes read with what the disk can give.
 *
 *     misses SCRATCH.gguf SCRATCH.packed FORMAT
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

enum { LAYERS = 13, WARMING_TOKENS = 10, TIMED_TOKENS = 5, ROUNDS = 21, MOST_HIDDEN = 8192 };
enum { BUDGET = 360 << 20 }; /* the least at which a token's misses in Q4_K all go out at once */
enum { DISK, SPREAD_DISK, MOEKIT, SHARE, SPREAD_SHARE, PACE, FIGURES };
static const double disk_seconds = 0.3;

/* Each file has its own test of the disk, since a disk may serve one better than another. */
struct side {
    const char *name;
    struct disk_test disk;
    moekit_cache *cache;
    moekit_workspace *workspace;
    moekit_layer *layers[LAYERS];
    uint64_t random;
    double figures[FIGURES][ROUNDS];
};

static moekit_status decode(struct side *side, int tokens, int round, moekit_error *error) {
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
    side->figures[MOEKIT][round] = (double)(after.bytes_read - before.bytes_read) / seconds / 1e9;
    side->figures[PACE][round] = tokens / seconds;
    return MOEKIT_OK;
}

static moekit_status open_side(struct side *side, moekit_model *model, const char *path,
                               bool is_packed, moekit_error *error) {
    MK_TRY(open_disk_test(&side->disk, path, BUDGET, error));
    moekit_cache_options sized = moekit_default_cache_options();
    sized.memory = BUDGET;
    MK_TRY(moekit_cache_create(&sized, &side->cache, error));
    MK_TRY(moekit_workspace_create(&side->workspace, error));
    moekit_options options = moekit_default_options();
    options.cache = side->cache;
    options.packed = is_packed ? path : "";
    for (int i = 0; i < LAYERS; i++)
        MK_TRY(moekit_model_layer(model, i, &options, &side->layers[i], error));
    return decode(side, WARMING_TOKENS, 0, error);
}

static void close_side(struct side *side) {
    for (int i = 0; i < LAYERS; i++) moekit_layer_free(side->layers[i]);
    moekit_workspace_free(side->workspace);
    moekit_cache_free(side->cache);
    close_disk_test(&side->disk);
}

/* The turns are short because a shared disk's speed drifts. They follow each other without a pause,
 * so none can ride on a burst that the disk allows and cannot keep up. */
static moekit_status take_turn(struct side *side, int round, moekit_error *error) {
    double(*figures)[ROUNDS] = side->figures;
    figures[DISK][round] = disk_rate(&side->disk, false, disk_seconds) / 1e9;
    MK_TRY(decode(side, TIMED_TOKENS, round, error));
    figures[SPREAD_DISK][round] = disk_rate(&side->disk, true, disk_seconds) / 1e9;
    figures[SHARE][round] = 100 * figures[MOEKIT][round] / figures[DISK][round];
    figures[SPREAD_SHARE][round] = 100 * figures[MOEKIT][round] / figures[SPREAD_DISK][round];
    return MOEKIT_OK;
}

static void print_medians(struct side *side) {
    double row[FIGURES];
    for (int i = 0; i < FIGURES; i++) row[i] = median(side->figures[i], ROUNDS);
    printf("| %s | %.2f | %.2f | %.0f | %.2f | %.0f | %.1f |\n", side->name, row[MOEKIT], row[DISK],
           row[SHARE], row[SPREAD_DISK], row[SPREAD_SHARE], row[PACE]);
}

static moekit_status run(int argc, char **argv, moekit_model **model, struct side sides[2],
                         moekit_error *error) {
    if (argc != 4)
        return mk_fail(error, MOEKIT_ERR_ARGUMENT,
                       "usage: misses SCRATCH.gguf SCRATCH.packed FORMAT");
    struct recipe recipe;
    MK_TRY(find_recipe(argv[3], &recipe, error));
    sides[0].name = argv[3];
    sides[1].name = "packed";
    if (!mk_path_exists(argv[1]))
        MK_TRY(write_random_gguf(argv[1], preset_at(0), &recipe, LAYERS, error));
    MK_TRY(moekit_model_open(argv[1], model, error));
    if (!mk_path_exists(argv[2])) MK_TRY(moekit_model_pack(*model, argv[2], NULL, NULL, error));
    for (int i = 0; i < 2; i++) MK_TRY(open_side(&sides[i], *model, argv[1 + i], i, error));
    for (int turn = 0; turn < 2 * ROUNDS; turn++)
        MK_TRY(take_turn(&sides[turn % 2], turn / 2, error));
    puts("| file | moekit, GB/s | disk, GB/s | share, % | disk into 360 MiB, GB/s | share, % | "
         "tokens/s |\n|---|---|---|---|---|---|---|");
    for (int i = 0; i < 2; i++) print_medians(&sides[i]);
    return MOEKIT_OK;
}

int main(int argc, char **argv) {
    moekit_error error;
    moekit_model *model = NULL;
    struct side sides[2] = {{.random = 1}, {.random = 1}};
    moekit_status status = run(argc, argv, &model, sides, &error);
    for (int i = 0; i < 2; i++) close_side(&sides[i]);
    moekit_model_close(model);
    return finish(status, &error);
}
