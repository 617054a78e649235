/* The tiles' configuration belongs to the thread, and hosts use it too. ggml loads its own once and
 * expects it to stay, and oneDNN may leave any behind. So a task assumes nothing about what it
 * finds, and puts it back. The tiles' contents need no saving, since no call preserves them. */
#include "kernels/x86/tiles.h"

static _Thread_local struct {
    struct mk_tile_config found;
    int rows, depth; /* 0 while the configuration is the host's */
} borrowed;

/* Loading a configuration takes as long as a small product, so it waits until tiles are needed. */
void mk_borrow_tiles(void) { borrowed.rows = 0; }

void mk_return_tiles(void) {
    if (!borrowed.rows) return;
    if (borrowed.found.palette) MK_LOAD_CONFIG(&borrowed.found);
    else MK_RELEASE_TILES();
    borrowed.rows = 0;
}

void mk_shape_tiles(int64_t tokens, int depth) {
    int rows = (int)mk_min(tokens, MK_TILE_ROWS);
    if (rows == borrowed.rows && depth == borrowed.depth) return;
    if (!borrowed.rows) MK_STORE_CONFIG(&borrowed.found);
    borrowed.rows = rows;
    borrowed.depth = depth;
    struct mk_tile_config config = {.palette = 1};
    for (int tile = 0; tile < MK_TILES; tile++) {
        config.rows[tile] = (uint8_t)(tile < MK_WEIGHTS_TILE ? rows : depth / MK_QUAD);
        config.row_bytes[tile] =
            (uint16_t)(tile >= MK_X_TILE && tile < MK_WEIGHTS_TILE ? depth : MK_LINE);
    }
    MK_LOAD_CONFIG(&config);
}

#define PROBE(name, depth)                                                                         \
    mk_shape_tiles(MK_TILE_ROWS, MK_LINE);                                                         \
    for (int64_t round = 0; round < rounds; round++) {                                             \
        MK_MULTIPLY(name, 0, 0, 0);                                                                \
        MK_MULTIPLY(name, 1, 1, 1);                                                                \
    }                                                                                              \
    return rounds * 2 * MK_TILE_ROWS * MK_PANEL * (depth)

int64_t mk_probe_integer_tiles(int64_t rounds) { PROBE(tdpbssd, MK_LINE); }
int64_t mk_probe_bf16_tiles(int64_t rounds) { PROBE(tdpbf16ps, MK_KBLOCK); }

void mk_integer_kernels_amx(struct mk_kernels *kernels) {
    mk_one_level_kernels_amx(kernels);
    mk_two_level_kernels_amx(kernels);
}
