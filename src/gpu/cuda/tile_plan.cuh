/* Cuts the experts' lists of requests into the tiles that a GEMM multiplies. */
#ifndef MK_GPU_CUDA_TILE_PLAN_CUH
#define MK_GPU_CUDA_TILE_PLAN_CUH

#include "gpu/cuda/common.cuh"

/* Splits an expert's requests evenly, so that 130 make two tiles of about 65, not 128 and 2. */
INLINE void write_tiles(mk_cuda_tile *tiles, int tile_tokens, int expert, int count, int list,
                        int row) {
    int grain = tile_tokens % 16 ? 8 : 16;
    NO_UNROLL for (int first = 0, left = ceil_div(count, tile_tokens); left > 0; left--) {
        int height = min(count - first, ceil_div(count - first, left * grain) * grain);
        *tiles++ = {expert, list + first, height, row + first};
        first += height;
    }
}

/* The sum of `value` over the threads before this one, and over all. */
INLINE int2 block_prefix_sum(int value, int *room) {
    int sum = value;
    UNROLL for (int step = 1; step < MK_GPU_LANES; step *= 2) {
        int before = (int)shuffle(sum, (lane_index() - step) & (MK_GPU_LANES - 1));
        if (lane_index() >= step) sum += before;
    }
    if (lane_index() == MK_GPU_LANES - 1) room[warp_index()] = sum;
    block_barrier();
    int2 sums = {sum - value, 0};
    UNROLL for (int warp = 0; warp < MK_CUDA_TOKEN_THREADS / MK_GPU_LANES; warp++) {
        sums.x += warp < warp_index() ? room[warp] : 0;
        sums.y += room[warp];
    }
    return sums;
}

/* By one block, once all requests are counted. Each thread has a run of experts. */
INLINE void plan_tiles(const mk_cuda_call &c) {
    SHARED int room[2][MK_CUDA_TOKEN_THREADS / MK_GPU_LANES];
    const mk_cuda_experts &routed = c.kinds[MK_CUDA_ROUTED];
    int run = ceil_div(c.shape.experts, MK_CUDA_TOKEN_THREADS);
    int first = thread_index() * run, last = min(first + run, c.shape.experts);
    int rows = 0, tiles = 0;
    NO_UNROLL for (int expert = first; expert < last; expert++) {
        int count = c.first_rows[expert] = load_coherent(c.counts + expert * MK_CUDA_COUNT_STRIDE);
        rows += count;
        tiles += ceil_div(count, routed.tile_tokens);
    }
    int row = block_prefix_sum(rows, room[0]).x;
    int2 tile = block_prefix_sum(tiles, room[1]);
    NO_UNROLL for (int expert = first; expert < last; expert++) {
        int count = run == 1 ? rows : c.first_rows[expert];
        int index = count && c.device_index ? c.device_index[expert] : expert;
        write_tiles(routed.tiles + tile.x, routed.tile_tokens, index, count,
                    expert * c.list_capacity, row);
        c.first_rows[expert] = row;
        row += count;
        tile.x += ceil_div(count, routed.tile_tokens);
    }
    for (int i = tile.y + thread_index(); i < routed.max_tiles; i += MK_CUDA_TOKEN_THREADS)
        routed.tiles[i] = {};
}

#endif
