/* The small kernels around the experts: one before a GEMV, and two before a GEMM and one after. */
#include "gpu/cuda/logits.cuh"
#include "gpu/cuda/tile_plan.cuh"
#include "gpu/cuda/top_k.cuh"

/* With few tokens only latency counts, so each logit has a block, and all loads go out at once. One
 * more block rounds the token. Whichever of them ends last chooses its experts. */
CUDA_KERNEL(MK_CUDA_ROUTER_THREADS, 4) gemv_route(ARGUMENTS mk_cuda_call c) {
    follow_previous_kernel();
    int blocks = c.last_logit - c.first_logit + 1;
    int token = block_index() / blocks, row = c.first_logit + block_index() % blocks;
    if (row < c.last_logit) compute_logit(c, token, row);
    else if (c.input) round_input(c, token, false);
    if (is_last_to_arrive(c.arrivals + token, blocks) && warp_index() == 0) route_token(c, token);
}

CUDA_KERNEL(MK_CUDA_ROUTER_THREADS, 2) logits_16x8(ARGUMENTS mk_cuda_call c) {
    compute_logit_tile<1, 1>(c);
}

CUDA_KERNEL(MK_CUDA_ROUTER_THREADS, 1) logits_64x32(ARGUMENTS mk_cuda_call c) {
    compute_logit_tile<4, 4>(c);
}

/* The first blocks route, with a warp for each token, and the last of them to end makes the tiles.
 * Then come blocks that round a token each. */
CUDA_KERNEL(MK_CUDA_TOKEN_THREADS, 8) gemm_dispatch(ARGUMENTS mk_cuda_call c) {
    constexpr int WARPS = MK_CUDA_TOKEN_THREADS / MK_GPU_LANES;
    follow_previous_kernel();
    int routing_blocks = ceil_div(c.shape.tokens, WARPS);
    if (block_index() >= routing_blocks) {
        const mk_cuda_experts &shared = c.kinds[MK_CUDA_SHARED];
        if (block_index() == routing_blocks && thread_index() == 0 && shared.tiles)
            write_tiles(shared.tiles, shared.tile_tokens, 0, c.shape.tokens, 0, 0);
        round_input(c, block_index() - routing_blocks, true);
        return;
    }
    int token = block_index() * WARPS + warp_index();
    if (token < c.shape.tokens) route_token(c, token);
    if (c.lists && is_last_to_arrive(c.arrivals, routing_blocks)) plan_tiles(c);
}

/* A thread for 8 columns of a token. It adds the token's requests in the order of their slots. */
CUDA_KERNEL(MK_CUDA_TOKEN_THREADS, 6) gemm_combine(ARGUMENTS mk_cuda_call c) {
    constexpr int BATCH = 8; /* requests whose loads are in flight together */
    int blocks = ceil_div(c.hidden, 8 * MK_CUDA_TOKEN_THREADS), token = block_index() / blocks;
    int column = 8 * (block_index() % blocks * MK_CUDA_TOKEN_THREADS + thread_index());
    int per_token = c.shape.per_token;
    if (!per_token) wait_for_previous_kernel(); /* no GEMM has come between */
    float sums[8];
    float start = load_coherent(c.starts + token);
    UNROLL for (float &sum : sums) sum = start;
    NO_UNROLL for (int first = 0; first < per_token; first += BATCH) {
        /* Lane k finds the row of slot k, while the last GEMM is still running. */
        int slot = first + lane_index() % BATCH, request = token * per_token + slot, row = -1;
        float weight = 0;
        if (slot < per_token) {
            int expert = load_coherent(&c.requests[request].expert);
            weight = load_coherent(&c.requests[request].weight);
            if (slot == c.shape.top_k) row = token;
            else if (expert >= 0)
                row = load_coherent(c.first_rows + expert) + load_coherent(c.positions + request);
        }
        wait_for_previous_kernel();
        u32 pairs[BATCH][4];
        UNROLL for (int k = 0; k < BATCH; k++) {
            const uint16_t *outputs = c.kinds[first + k == c.shape.top_k].outputs;
            int64_t from = (int)shuffle(row, k);
            bool wanted = from >= 0 && column < c.hidden;
            split_words(wanted ? *(const uint4 *)(outputs + from * c.padded_hidden + column)
                               : uint4{},
                        pairs[k]);
        }
        UNROLL for (int k = 0; k < BATCH; k++) {
            float factor = from_lane(weight, k);
            UNROLL for (int i = 0; i < 8; i++) {
                sums[i] = fmaf(factor, (i % 2 ? high_bf16 : low_bf16)(pairs[k][i / 2]), sums[i]);
            }
        }
    }
    if (column < c.hidden) store_output(c, token, column, sums);
}
