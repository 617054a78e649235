/* The GEMM for every card from sm_80 on: a pipeline of cp.async into mma.sync. It runs once for
 * gate and up and once for down, with a block for each tile and ROW_TILES row tiles. */
#include "gpu/cuda/tiles.cuh"

/* The instruction needs a constant, and the number of stages is chosen at run time. */
template <int PENDING = 0> INLINE void wait_for_oldest_stage(int stages) {
    if constexpr (PENDING + 2 < MK_CUDA_MAX_MMA_STAGES)
        if (stages > PENDING + 2) return wait_for_oldest_stage<PENDING + 1>(stages);
    wait_for_copies<PENDING>();
}

/* A warpgroup copies its row tile's next records. */
template <class L> INLINE void copy_weights(const mk_cuda_gemm &g, u32 to, const uint8_t *from) {
    constexpr int AT_ONCE = 16 * WARPGROUP;
    int own = thread_index() % WARPGROUP * 16;
    UNROLL for (int at = 0; at < MK_CUDA_PANELS * L::MAX_BYTES; at += AT_ONCE) {
        copy_16(to + own + at, from + own + at,
                at + AT_ONCE <= MK_CUDA_PANELS * L::CODE_BYTES || own + at < row_tile_bytes(g));
    }
}

/* One stage. `tokens` is its address, and `records` are this warp's two. */
template <class L, int N>
INLINE void multiply_stage(const mk_cuda_gemm &g, u32 tokens, const uint8_t *records, int count,
                           float (&sums)[2][N / 2]) {
    constexpr int GRAIN = N > MK_CUDA_SMALL_TILE ? 16 : 8; /* tokens between two looks at `count` */
    int lane = lane_index();
    Record<L> panels[2];
    UNROLL for (int p = 0; p < 2; p++) {
        panels[p].template load<false>(g.weights, records + p * g.weights.record_bytes);
    }
    UNROLL for (int slice = 0; slice < SLICES<L>; slice++) {
        u32 a[4][2][4];
        UNROLL for (int i = 0; i < 8; i++) panels[i % 2].decode(4 * slice + i / 2, a[i / 2][i % 2]);
        u32 rows = tokens + slice * slice_stride(g) + lane % 8 * SLICE_BYTES;
        UNROLL for (int first = 0; first < N; first += GRAIN) {
            if (first > 0 && first >= count) break;
            UNROLL for (int half = 0; half < 2; half++) {
                UNROLL for (int token = first; token < first + GRAIN; token += 8) {
                    u32 b[4];
                    load_matrices(b, rows + token * SLICE_BYTES +
                                         ((4 * half + lane / 8) ^ lane % 8) * 16);
                    UNROLL for (int i = 0; i < 4; i++) {
                        mma(sums[i % 2] + token / 2, a[2 * half + i / 2][i % 2], b[i / 2 * 2],
                            b[i / 2 * 2 + 1]);
                    }
                }
            }
        }
    }
}

template <class L, int N, int ROW_TILES> INLINE void multiply_tile(const mk_cuda_gemm &g) {
    const mk_cuda_matrix &m = g.weights;
    if (g.wait == MK_CUDA_WAIT_FIRST) wait_for_previous_kernel();
    if (g.wait != MK_CUDA_WAIT_FOR_INPUT) start_next_kernel();
    int row_blocks = ceil_div(m.row_tiles, ROW_TILES);
    mk_cuda_tile tile = load_tile(g, block_index() / row_blocks);
    if (!tile.count) return;

    /* With an odd number of row tiles, the last warpgroup repeats one and stores nothing. */
    int warp = uniform(warp_index()), wanted = block_index() % row_blocks * ROW_TILES + warp / 4;
    int first_panel = min(wanted, m.row_tiles - 1) * MK_CUDA_PANELS;
    const uint8_t *weights = panel_data(m, tile.expert, first_panel);
    int own_weights = SLICES<L> * slice_stride(g) + warp / 4 * row_tile_bytes(g);
    u32 stages = shared_address(dynamic_shared());

    int ahead = min(g.stages - 1, m.records);
    for (int s = 0; s < ahead; s++, weights += row_tile_bytes(g))
        copy_weights<L>(g, stages + s * g.stage_bytes + own_weights, weights);
    TokenCopier<N, WARPGROUP * ROW_TILES> copier(g, tile, thread_index());
    int panel = first_panel + warp % 4 * 2;
    float2 factors = load_factors(m, tile.expert);
    if (g.wait == MK_CUDA_WAIT_FOR_INPUT) follow_previous_kernel();
    for (int s = 0; s < g.stages - 1; s++) {
        if (s < ahead) copier.template copy<L>(g, stages + s * g.stage_bytes, s);
        commit_copies();
    }

    float sums[2][N / 2] = {};
    int current = 0, vacant = (g.stages - 1) * g.stage_bytes;
    NO_UNROLL for (int record = 0; record < m.records; record++) {
        wait_for_oldest_stage(g.stages);
        block_barrier(); /* all copies to `current` have landed, and all are done with `vacant` */
        if (record + ahead < m.records) {
            copy_weights<L>(g, stages + vacant + own_weights, weights);
            copier.template copy<L>(g, stages + vacant, record + ahead);
            weights += row_tile_bytes(g);
        }
        commit_copies();
        multiply_stage<L, N>(g, stages + current,
                             dynamic_shared() + current + own_weights +
                                 warp % 4 * 2 * m.record_bytes,
                             tile.count, sums);
        vacant = current;
        current = current + g.stage_bytes == g.stages * g.stage_bytes ? 0 : current + g.stage_bytes;
    }
    if (wanted < m.row_tiles) store_panels(g, tile, panel, factors, sums);
}

/* A kernel must not end before the one before it, even if it has no tile. Codes of 6 bits need too
 * many registers for four small blocks to share a multiprocessor. */
#define MMA_KERNEL(name, layout, tokens, row_tiles, blocks)                                        \
    CUDA_KERNEL(WARPGROUP *(row_tiles), blocks) name(ARGUMENTS mk_cuda_gemm g) {                   \
        multiply_tile<layout, tokens, row_tiles>(g);                                               \
        if (block_index() == 0) wait_for_previous_kernel();                                        \
    }

#define MMA_KERNELS(name, ...)                                                                     \
    MMA_KERNEL(mma_small_##name, layout_##name, MK_CUDA_SMALL_TILE, 1,                             \
               layout_##name::BITS % 6 ? 4 : 3)                                                    \
    MMA_KERNEL(mma_large_##name, layout_##name, MK_CUDA_LARGE_TILE, 2, 1)
MK_CUDA_LAYOUTS(MMA_KERNELS)
