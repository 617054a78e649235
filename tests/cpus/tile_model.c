#include "tile_model.h"

#include "kernels/x86/tiles.h"
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS = MK_LINE / 4 };

static _Thread_local struct {
    struct mk_tile_config config;
    uint32_t tiles[MK_TILES][MK_TILE_ROWS][WORDS];
} state;

static void require(bool holds, const char *rule) {
    if (holds) return;
    fprintf(stderr, "AMX would fault: %s\n", rule);
    abort();
}

bool model_request_tiles(void) {
    stack_t stack;
    if (sigaltstack(NULL, &stack)) return false;
    return stack.ss_flags & SS_DISABLE || stack.ss_size > sizeof state;
}

void model_tilerelease(void) { memset(&state, 0, sizeof state); }

void model_sttilecfg(void *config) { memcpy(config, &state.config, sizeof state.config); }

void model_ldtilecfg(const void *config) {
    const struct mk_tile_config *given = config;
    model_tilerelease();
    if (given->palette == 0) return;
    require(given->palette == 1, "the palette is 0 or 1");
    for (int i = 0; i < MK_COUNT(given->reserved); i++)
        require(given->reserved[i] == 0, "reserved bytes are 0");
    for (int tile = 0; tile < MK_COUNT(given->rows); tile++) {
        require(given->rows[tile] <= (tile < MK_TILES ? MK_TILE_ROWS : 0) &&
                    given->row_bytes[tile] <= MK_LINE,
                "a tile is at most 16 rows of 64 bytes");
        require(!given->rows[tile] == !given->row_bytes[tile], "a tile has both sizes or neither");
    }
    state.config = *given;
}

static int rows_of(int tile) {
    require(tile < MK_TILES && state.config.rows[tile], "a tile is configured before its use");
    require(state.config.row_bytes[tile] % 4 == 0, "a row is whole words");
    return state.config.rows[tile];
}

void model_tilezero(int tile) {
    memset(state.tiles[tile], 0, rows_of(tile) * sizeof state.tiles[tile][0]);
}

void model_tileloadd(int tile, const void *from, int64_t stride) {
    for (int row = 0, rows = rows_of(tile); row < rows; row++)
        memcpy(state.tiles[tile][row], (const uint8_t *)from + row * stride,
               state.config.row_bytes[tile]);
}

void model_tilestored(int tile, void *to, int64_t stride) {
    for (int row = 0, rows = rows_of(tile); row < rows; row++)
        memcpy((uint8_t *)to + row * stride, state.tiles[tile][row], state.config.row_bytes[tile]);
}

/* Returns the product's depth in words. Its other loops may cover whole rows, because the words
 * beyond a tile's width are zeros. */
static int depth_of(int sums, int left, int right) {
    const uint16_t *bytes = state.config.row_bytes;
    require(sums != left && sums != right && left != right, "a product has three tiles");
    require(rows_of(sums) == rows_of(left) && bytes[left] == 4 * rows_of(right) &&
                bytes[sums] == bytes[right],
            "a product's shapes agree");
    return rows_of(right);
}

static void multiply_bytes(int sums, int left, int right, bool signed_right) {
    int depth = depth_of(sums, left, right);
    int flip = signed_right ? 128 : 0;
    for (int row = 0; row < state.config.rows[sums]; row++) {
        uint32_t totals[WORDS];
        memcpy(totals, state.tiles[sums][row], sizeof totals);
        for (int k = 0; k < depth; k++)
            for (int shift = 0; shift < 32; shift += 8) {
                int a = (int)((state.tiles[left][row][k] >> shift & 255) ^ 128) - 128;
                for (int i = 0; i < WORDS; i++)
                    totals[i] +=
                        a * ((int)((state.tiles[right][k][i] >> shift & 255) ^ flip) - flip);
            }
        memcpy(state.tiles[sums][row], totals, sizeof totals);
    }
}

void model_tdpbssd(int sums, int left, int right) { multiply_bytes(sums, left, right, true); }
void model_tdpbsud(int sums, int left, int right) { multiply_bytes(sums, left, right, false); }

/* The instruction takes subnormal operands as zeros, and makes its subnormal results zeros. */
static float flushed(float value) { return fabsf(value) < FLT_MIN ? copysignf(0, value) : value; }

static float half_of(uint32_t word, int half) {
    return flushed(mk_from_bf16((uint16_t)(word >> 16 * half)));
}

/* The even and the odd columns are summed apart from zero, and only then added to the tile. */
void model_tdpbf16ps(int sums, int left, int right) {
    int depth = depth_of(sums, left, right);
    for (int row = 0; row < state.config.rows[sums]; row++) {
        float parts[2][WORDS] = {{0}};
        for (int k = 0; k < depth; k++)
            for (int half = 0; half < 2; half++) {
                float a = half_of(state.tiles[left][row][k], half);
                for (int i = 0; i < WORDS; i++)
                    parts[half][i] =
                        flushed(fmaf(a, half_of(state.tiles[right][k][i], half), parts[half][i]));
            }
        uint32_t *totals = state.tiles[sums][row];
        for (int i = 0; i < WORDS; i++)
            totals[i] = mk_to_bits(
                flushed(flushed(mk_load_f32(totals + i)) + flushed(parts[0][i] + parts[1][i])));
    }
}
