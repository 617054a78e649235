/* AMX's tile instructions, and how the kernels use the eight tile registers.
 *
 * A product adds (tokens x depth) times (depth x 16) to a tile of sums. The unpacked lines of a
 * panel are already what it wants as weights, and each row of sums is a token's 16 outputs. */
#ifndef MK_KERNELS_X86_TILES_H
#define MK_KERNELS_X86_TILES_H

#include "kernels/kernels.h"

/* Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights. */
enum { MK_SUMS_TILE = 0, MK_X_TILE = 4, MK_WEIGHTS_TILE = 6, MK_TILES = 8, MK_TILE_ROWS = 16 };

/* The operand of `ldtilecfg`. A palette of 0 means that the tiles are not in use. */
struct mk_tile_config {
    _Alignas(MK_CACHE_LINE) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

/* These are assembly because gcc 12's intrinsics do not tell it which memory they touch. A
 * register's number must be a constant expression. The tests' build defines these macros as
 * calls to a software model instead. */
#ifndef MK_SIMDE
#define MK_LOAD_CONFIG(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(config)))
#define MK_STORE_CONFIG(config) __asm__ volatile("sttilecfg %0" : "=m"(*(config)))
#define MK_RELEASE_TILES() __asm__ volatile("tilerelease")
#define MK_ZERO_TILE(tile) __asm__ volatile("tilezero %%tmm%c0" : : "i"(tile))
#define MK_LOAD_TILE(name, tile, from, stride)                                                     \
    __asm__ volatile(#name " (%1,%2), %%tmm%c0"                                                    \
                     :                                                                             \
                     : "i"(tile), "r"(from), "r"((int64_t)(stride))                                \
                     : "memory")
#define MK_STORE_TILE(tile, to)                                                                    \
    __asm__ volatile("tilestored %%tmm%c0, (%1,%2)"                                                \
                     :                                                                             \
                     : "i"(tile), "r"(to), "r"((int64_t)MK_LINE)                                   \
                     : "memory")
#define MK_MULTIPLY_TILES(name, sums, x, weights)                                                  \
    __asm__ volatile(#name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(x), "i"(weights))
#endif

/* A batch's activations outgrow the L1 cache, so they are loaded past it. */
#define MK_LOAD_X(index, from, stride) MK_LOAD_TILE(tileloaddt1, MK_X_TILE + (index), from, stride)
#define MK_LOAD_WEIGHTS(index, from)                                                               \
    MK_LOAD_TILE(tileloadd, MK_WEIGHTS_TILE + (index), from, MK_LINE)

/* `name` is the instruction. The indices count within each kind of register. */
#define MK_MULTIPLY(name, sums, x, weights)                                                        \
    MK_MULTIPLY_TILES(name, sums, MK_X_TILE + (x), MK_WEIGHTS_TILE + (weights))

/* A kernel's `begin` and `end`. Between them, the configuration is the kernels' own. */
void mk_borrow_tiles(void);
void mk_return_tiles(void);

/* Configures the tiles for a batch of `tokens`, and `depth` bytes of each in a product. */
void mk_shape_tiles(int64_t tokens, int depth);

/* The tokens of one tile. The last tile of a batch reaches back into the one before, so that it
 * reads no row beyond the batch. Only its rows from `skipped` on are new. */
struct mk_tile_tokens {
    int64_t first, skipped, rows;
};

static inline struct mk_tile_tokens mk_tile_at(int64_t token, int64_t tokens) {
    int64_t rows = mk_min(tokens, MK_TILE_ROWS);
    int64_t first = mk_min(token, tokens - rows);
    return (struct mk_tile_tokens){first, token - first, rows};
}

static inline int64_t mk_row_spacing(const void *const *x, int64_t tokens) {
    return tokens > 1 ? (const uint8_t *)x[1] - (const uint8_t *)x[0] : 0;
}

/* Prefetches a later super-block of integer weights, a little with each step of this one. */
struct mk_tile_fetcher {
    const uint8_t *next, *due;
    int64_t step_bytes, plane_stride, planes;
};

/* `steps` is how many each tile of tokens takes for a super-block. */
static inline struct mk_tile_fetcher mk_fetcher_for(const struct mk_packed *w, const uint8_t *codes,
                                                    int64_t tokens, uint32_t steps) {
    uint32_t bytes = MK_SUPER_KBLOCKS * (w->layout.bits < 8 ? MK_LINE : 2 * MK_LINE);
    uint32_t tiles = ((uint32_t)tokens + MK_TILE_ROWS - 1) / MK_TILE_ROWS;
    const uint8_t *next = codes + (int64_t)2 * bytes;
    return (struct mk_tile_fetcher){next, next, bytes / steps / tiles, w->plane_stride,
                                    mk_plane_count(w->layout.bits)};
}

MK_INLINE void mk_fetch_step(struct mk_tile_fetcher *fetcher) {
    for (fetcher->due += fetcher->step_bytes; fetcher->next < fetcher->due;
         fetcher->next += MK_LINE)
        for (int64_t plane = 0; plane < fetcher->planes; plane++)
            __builtin_prefetch(fetcher->next + plane * fetcher->plane_stride, 0, 2);
}

static inline struct mk_cpu_kernel mk_tile_kernel(mk_panel_kernel *run, enum mk_form form,
                                                  mk_probe *probe, int spaced_from) {
    return (struct mk_cpu_kernel){
        run, MK_TILE_ROWS, form, probe, .begin = mk_borrow_tiles, mk_return_tiles, spaced_from};
}

mk_probe mk_probe_integer_tiles, mk_probe_bf16_tiles;
mk_level_init mk_one_level_kernels_amx, mk_two_level_kernels_amx;

#endif
