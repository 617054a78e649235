/* The kernels in this folder are written once, for vectors of any width. An instruction set's
 * header sets the constants listed here, includes this file and defines the functions that it
 * declares. A source file includes that header, and then the kernels that it wants.
 *
 * A vector holds MK_LANES of a panel's 16 rows, which is called a part of the panel. "Halves" are
 * 16-bit numbers. A tile is the tokens whose sums one loop keeps in registers.
 *
 *     MK_LANES              32-bit lanes in a vector
 *     MK_HALF_LANES         halves that are loaded at once, at least MK_LANES
 *     MK_REGISTERS          the number of vector registers
 *     MK_VECTOR_REGISTER    their name in an asm constraint
 *     MK_SHIFTS_BYTES       whether there is a shift that treats each byte separately
 *     MK_GEMV_FLOAT_TOKENS  the most tokens on the float GEMV path
 *     MK_FLOAT_TOKENS       the most tokens in a float tile */
#ifndef MK_KERNELS_VECTOR_VECTOR_H
#define MK_KERNELS_VECTOR_VECTOR_H

#include "kernels/loops.h"

enum { MK_VECTOR_BYTES = 4 * MK_LANES, MK_PARTS = MK_PANEL / MK_LANES }; /* per panel */

#define MK_VECTOR(type, bytes) type __attribute__((vector_size(bytes)))
typedef MK_VECTOR(float, MK_VECTOR_BYTES) mk_floats;
typedef MK_VECTOR(int32_t, MK_VECTOR_BYTES) mk_ints;
typedef MK_VECTOR(uint32_t, MK_VECTOR_BYTES) mk_words;
typedef MK_VECTOR(uint16_t, MK_VECTOR_BYTES) mk_shorts;
typedef MK_VECTOR(uint8_t, MK_VECTOR_BYTES) mk_bytes;
typedef MK_VECTOR(int16_t, 2 * MK_HALF_LANES) mk_halves;

MK_DEFINE_LOAD(mk_load_floats, mk_floats)
MK_DEFINE_LOAD(mk_load_bytes, mk_bytes)

MK_INLINE void mk_store_floats(float *to, mk_floats values) { memcpy(to, &values, sizeof values); }

/* Loads the vector of a panel's 16 halves that includes those of `part`. */
MK_INLINE mk_halves mk_load_halves(const uint8_t *panel, int64_t part) {
    mk_halves halves;
    memcpy(&halves, panel + part * MK_LANES / MK_HALF_LANES * sizeof halves, sizeof halves);
    return halves;
}

MK_INLINE mk_floats mk_to_floats(mk_ints values) {
    return __builtin_convertvector(values, mk_floats);
}

/* Converts the FP8 numbers in the high bytes to f16, divided by 256. Their NaN becomes a finite
 * number. */
MK_INLINE mk_halves mk_e4m3_halves(mk_halves words) { return words >> 1 & (int16_t)0xBF80; }

/* Hides a value from the optimiser, so that it is computed once, at this point, and kept in a
 * register. MK_TOUCH() does so even if nothing uses the value. */
#ifdef MK_SIMDE
#define MK_KEEP(vector) (void)(vector)
#define MK_TOUCH(vector) __asm__ volatile("" : "+m"(vector))
#else
#define MK_KEEP(vector) __asm__("" : "+" MK_VECTOR_REGISTER(vector))
#define MK_TOUCH(vector) __asm__ volatile("" : "+" MK_VECTOR_REGISTER(vector))
#endif

/* Hides a pointer from the optimiser, which would otherwise split it into a base and an index or
 * merge its loads with others. */
#define MK_KEEP_POINTER(pointer) __asm__ volatile("" : "+r"(pointer))

/* The loop of an mk_probe: `step` updates `sum` from `operand`, for enough independent sums to hide
 * its latency. */
enum { MK_PROBE_SUMS = MK_REGISTERS * 3 / 4 };
#define MK_PROBE(rounds, type, step)                                                               \
    type operand = {0};                                                                            \
    type probe_sums[MK_PROBE_SUMS] = {0};                                                          \
    for (int64_t round = 0; round < (rounds); round++) {                                           \
        MK_UNROLL                                                                                  \
        for (int i = 0; i < MK_PROBE_SUMS; i++) {                                                  \
            type sum = probe_sums[i];                                                              \
            MK_TOUCH(operand);                                                                     \
            step;                                                                                  \
            MK_TOUCH(sum);                                                                         \
            probe_sums[i] = sum;                                                                   \
        }                                                                                          \
    }

MK_INLINE mk_floats mk_splat(float value);
MK_INLINE mk_floats mk_fma(mk_floats a, mk_floats b, mk_floats sum);

/* Loads 32 bits into every lane. */
MK_INLINE mk_ints mk_broadcast(const void *word) { return (mk_ints)mk_splat(mk_load_f32(word)); }

/* Returns a * x[index] + sum. x must be readable in whole groups of four. */
MK_INLINE mk_floats mk_fma_by(mk_floats a, const float *x, int64_t index, mk_floats sum);

/* These two keep a NaN among the values. */
MK_INLINE mk_floats mk_at_most(float limit, mk_floats values);
MK_INLINE mk_floats mk_at_least(float limit, mk_floats values);

/* These take a panel's 16 numbers, and widen those of one part. */
MK_INLINE mk_ints mk_widen_u8(const uint8_t *panel, int64_t part);
MK_INLINE mk_ints mk_widen_i8(const uint8_t *panel, int64_t part);
MK_INLINE mk_halves mk_widen_u8_to_halves(const uint8_t *panel, int64_t part);
MK_INLINE mk_words mk_widen_u16(mk_halves halves, int64_t part);
MK_INLINE mk_floats mk_widen_f16(mk_halves halves, int64_t part);

/* Loads a table of 16 bytes for mk_look_up(). */
MK_INLINE mk_bytes mk_table(const int8_t *values);
MK_INLINE mk_bytes mk_look_up(mk_bytes table, mk_bytes codes);

/* Unpacks the codes of one quad for one part of the panel, a byte each. */
MK_INLINE mk_bytes mk_part_codes(const uint8_t *kblock, int64_t plane_stride, int bits, int quad,
                                 int64_t part) {
    kblock += part * MK_VECTOR_BYTES;
    if (bits == 8) return mk_load_bytes(kblock + mk_wide_quad_offset(plane_stride, bits, quad));
    mk_bytes codes = {0};
    MK_UNROLL
    for (int i = 0; i < MK_PIECES; i++) {
        struct mk_piece piece = mk_code_piece(bits, quad, i);
        if (!piece.width) continue;
        mk_bytes line = mk_load_bytes(kblock + piece.plane * plane_stride);
        int shift = piece.from - piece.to;
        line = MK_SHIFTS_BYTES ? line >> shift : (mk_bytes)((mk_shorts)line >> shift);
        bool alone = MK_SHIFTS_BYTES && piece.to == 0 && piece.from + piece.width == 8;
        codes |= alone ? line : line & (uint8_t)(((1 << piece.width) - 1) << piece.to);
    }
    return codes;
}

/* Returns the size of the next tile, when `left` tokens are divided evenly into tiles of at most
 * `largest`. */
MK_INLINE int64_t mk_even_tile(int64_t left, uint32_t largest) {
    uint32_t tiles = ((uint32_t)left + largest - 1) / largest;
    return ((uint32_t)left + tiles - 1) / tiles;
}

/* How far ahead of their work kernels prefetch each plane. AVX-512 goes through a line in half the
 * time, on servers whose memory takes longer to answer. */
enum { MK_AHEAD_BYTES = MK_LANES == 16 ? 2048 : MK_PREFETCH_BYTES };

MK_INLINE void mk_prefetch_kblock(const uint8_t *kblock, int64_t plane_stride, int bits) {
    MK_UNROLL
    for (int plane = 0; plane < mk_plane_count(bits); plane++) {
        MK_UNROLL
        for (int64_t line = 0; line < mk_kblock_bytes(bits); line += MK_LINE)
            __builtin_prefetch(kblock + plane * plane_stride + line + MK_AHEAD_BYTES);
    }
}

/* While a block is multiplied by many tokens, each tile prefetches its fraction of the next block.
 * Prefetching all of it at once would stall the core. */
struct mk_fetcher {
    const uint8_t *next;
    int64_t credit;
};

MK_INLINE void mk_fetch_part(struct mk_fetcher *fetcher, const struct mk_packed *w, int64_t kblocks,
                             int64_t tile_tokens, int64_t tokens) {
    int bits = w->layout.bits;
    int64_t lines = bits < 8 ? 1 : bits / 4; /* cache lines per plane and K-block */
    for (fetcher->credit += kblocks * lines * tile_tokens; fetcher->credit > 0;
         fetcher->credit -= tokens) {
        for (int plane = 0; plane < mk_plane_count(bits); plane++)
            __builtin_prefetch(fetcher->next + plane * w->plane_stride);
        fetcher->next += MK_LINE;
    }
}

/* Calls a copy of the loop that is specialised for the tile's size, from `least` to `most`. */
#ifdef MK_ROLLED
#define MK_SWITCH_TILE(count, least, most, call)                                                   \
    {                                                                                              \
        if ((count) >= (least) && (count) <= (most)) call((int)(count));                           \
    }
#else
#define MK_TILE_CASE(n, least, most, call)                                                         \
    case n:                                                                                        \
        if ((n) >= (least) && (n) <= (most)) call(n);                                              \
        break;
/* clang-format off */
#define MK_SWITCH_TILE(count, ...)                                                                 \
    switch (count) {                                                                               \
        MK_TILE_CASE(1, __VA_ARGS__) MK_TILE_CASE(2, __VA_ARGS__) MK_TILE_CASE(3, __VA_ARGS__)     \
        MK_TILE_CASE(4, __VA_ARGS__) MK_TILE_CASE(5, __VA_ARGS__) MK_TILE_CASE(6, __VA_ARGS__)     \
        MK_TILE_CASE(7, __VA_ARGS__) MK_TILE_CASE(8, __VA_ARGS__) MK_TILE_CASE(9, __VA_ARGS__)     \
        MK_TILE_CASE(10, __VA_ARGS__) MK_TILE_CASE(11, __VA_ARGS__) MK_TILE_CASE(12, __VA_ARGS__)  \
    }
/* clang-format on */
#endif

#endif
