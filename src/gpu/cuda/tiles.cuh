/* What the two kinds of GEMM share. A tile is some requests of one expert. A warp multiplies them
 * by two panels, so no weight is decoded twice for a tile.
 *
 * A stage of shared memory holds one record's columns: first the tokens, in slices of 64 columns,
 * then the eight records of each row tile. */
#ifndef MK_GPU_CUDA_TILES_CUH
#define MK_GPU_CUDA_TILES_CUH

#include "gpu/cuda/epilogue.cuh"

constexpr int WARPGROUP = 128;   /* threads, which multiply one row tile */
constexpr int SLICE_BYTES = 128; /* of a token */

template <class L> constexpr int SLICES = L::FRAGMENTS / 4;

INLINE int slice_stride(const mk_cuda_gemm &g) { return g.tile_tokens * SLICE_BYTES; }
INLINE int row_tile_bytes(const mk_cuda_gemm &g) { return MK_CUDA_PANELS * g.weights.record_bytes; }

INLINE mk_cuda_tile load_tile(const mk_cuda_gemm &g, int index) {
    int4 tile = load_coherent((const int4 *)g.tiles + index);
    return {tile.x, tile.y, tile.z, tile.w};
}

/* THREADS threads copy up to N tokens into a stage. The 16-byte piece p of token t goes to place
 * p ^ t % 8, which avoids bank conflicts and is what wgmma calls the 128-byte swizzle. Rows past
 * the tile's end keep whatever was there, which only reaches sums that are not stored. */
template <int N, int THREADS> struct TokenCopier {
    static constexpr int AT_ONCE = THREADS / 8, TURNS = (N + AT_ONCE - 1) / AT_ONCE;
    const uint16_t *from;
    int offsets[TURNS], place;

    METHOD TokenCopier(const mk_cuda_gemm &g, const mk_cuda_tile &tile, int thread)
        : from(g.input + thread % 8 * 8),
          place(thread / 8 * SLICE_BYTES + (thread ^ thread / 8) % 8 * 16) {
        UNROLL for (int i = 0; i < TURNS; i++) {
            int t = thread / 8 + i * AT_ONCE;
            offsets[i] = t >= tile.count ? -1
                         : g.lists       ? load_coherent(g.lists + tile.first + t)
                                         : tile.row + t;
        }
        UNROLL for (int &offset : offsets) offset *= g.input_columns;
    }

    template <class L> METHOD void copy(const mk_cuda_gemm &g, u32 stage, int record) const {
        const uint16_t *start = from + record * 64 * SLICES<L>;
        pin(start); /* so that each address costs one instruction */
        UNROLL for (int i = 0; i < TURNS; i++) {
            UNROLL for (int s = 0; s < SLICES<L>; s++) {
                copy_16(stage + place + s * slice_stride(g) + i * AT_ONCE * SLICE_BYTES,
                        start + offsets[i] + 64 * s, offsets[i] >= 0);
            }
        }
    }
};

/* Stores the sums of panels `panel` and `panel + 1`, straight from registers and in whole sectors.
 * Every four sums are eight tokens. */
template <int SUMS>
INLINE void store_panels(const mk_cuda_gemm &g, const mk_cuda_tile &tile, int panel, float2 factors,
                         const float (&sums)[2][SUMS]) {
    RowTerms terms[2];
    UNROLL for (int p = 0; p < 2; p++) {
        terms[p] = {factors, load_biases(g.weights, tile.expert, panel + p, fragment_row())};
    }
    int first = 2 * fragment_column();
    uint16_t *to = g.output + (int64_t)(tile.row + first) * g.output_columns +
                   output_position(g.weights.gated, panel, fragment_row());
    auto for_each_token = [&](const auto &store) {
        UNROLL for (int i = 0; i < SUMS / 2; i++) {
            int token = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
            if (i % 4 == 0 && token >= tile.count) break;
            store(to + token * g.output_columns, first + token < tile.count,
                  terms[0].apply(sums[0][at], sums[0][at + 2]),
                  terms[1].apply(sums[1][at], sums[1][at + 2]));
        }
    };
    const mk_gpu_activation &a = g.activation;
    if (g.weights.gated) {
        for_each_token([&](uint16_t *row, bool wanted, float2 p, float2 q) {
            u32 pair = to_bf16_pair(gated_activation(a, p), gated_activation(a, q));
            if (wanted) *(u32 *)row = pair;
        });
        return;
    }
    for_each_token([&](uint16_t *row, bool wanted, float2 p, float2 q) {
        if (g.activates) {
            p = {relu_squared(a, p.x), relu_squared(a, p.y)};
            q = {relu_squared(a, q.x), relu_squared(a, q.y)};
        }
        if (wanted) *(uint2 *)row = {to_bf16_pair(p.x, p.y), to_bf16_pair(q.x, q.y)};
    });
}

#endif
