/* From x to requests: one kernel before a GEMV, and two before a GEMM. */
#include "gpu/cuda/activations.cuh"
#include "gpu/cuda/top_k.cuh"

constexpr int ROUTER_WARPS = MK_CUDA_ROUTER_THREADS / MK_GPU_LANES;

INLINE const uint16_t *router_row(const mk_cuda_call &c, int term, int row) {
    return c.router.terms + ((int64_t)term * (c.shape.experts + 1) + row) * c.padded_hidden;
}

INLINE void store_logit(const mk_cuda_call &c, int token, int row, float logit) {
    if (row == c.shape.experts) c.shared_logits[token] = logit;
    else c.logits[(int64_t)token * c.shape.experts + row] = logit;
}

INLINE void compute_logit(const mk_cuda_call &c, int token, int row) {
    SHARED float sums[ROUTER_WARPS];
    float bias = c.router.bias[row], sum = 0;
    NO_UNROLL for (int column = 8 * thread_index(); column < c.hidden;
                   column += 8 * MK_CUDA_ROUTER_THREADS) {
        u32 terms[3][4] = {};
        UNROLL for (int term = 0; term < 3; term++) {
            if (term < c.router.term_count)
                split_words(stream_16(router_row(c, term, row) + column), terms[term]);
        }
        float x[8];
        load_input(c, token, column, x);
        UNROLL for (int i = 0; i < 8; i++) {
            float weight = 0;
            UNROLL for (auto &term : terms) weight += (i % 2 ? high_bf16 : low_bf16)(term[i / 2]);
            sum = fmaf(weight, x[i], sum);
        }
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) sums[warp_index()] = sum;
    block_barrier();
    if (thread_index() != 0) return;
    UNROLL for (int warp = 1; warp < ROUTER_WARPS; warp++) sum += sums[warp];
    store_logit(c, token, row, sum + bias);
}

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

/* The logits of 16 M experts for 8 N tokens. The warps take turns at 32 columns. Both operands come
 * straight from their rows, 16 bytes a lane: that shuffles the columns, but alike on both sides. */
template <int M, int N> struct LogitTile {
    int first_row, first_token;
    float sums[M][N][4] = {};

    /* The loads of DEPTH turns are in flight together. */
    template <int DEPTH, class LoadTokens>
    METHOD void add_product(const mk_cuda_call &c, int router_term, const LoadTokens &load_tokens) {
        int g = fragment_row();
        NO_UNROLL for (int first = 32 * warp_index(); first < c.hidden;
                       first += 32 * ROUTER_WARPS * DEPTH) {
            uint4 w[DEPTH][2 * M], x[DEPTH][N];
            UNROLL for (int i = 0; i < DEPTH; i++) {
                /* Clamping rather than a condition lets the compiler issue all loads first. */
                int column = min(first + 32 * ROUTER_WARPS * i + 8 * fragment_column(),
                                 (c.hidden - 1) / 8 * 8);
                UNROLL for (int m = 0; m < 2 * M; m++) {
                    int row = min(first_row + 8 * m + g, c.last_logit - 1);
                    w[i][m] = *(const uint4 *)(router_row(c, router_term, row) + column);
                }
                UNROLL for (int n = 0; n < N; n++) {
                    x[i][n] = load_tokens(min(first_token + 8 * n + g, c.shape.tokens - 1), column);
                }
            }
            UNROLL for (int i = 0; i < DEPTH; i++) {
                bool inside = first + 32 * ROUTER_WARPS * i + 8 * fragment_column() < c.hidden;
                UNROLL for (int m = 0; m < M; m++) {
                    uint4 upper = inside ? w[i][2 * m] : uint4{};
                    uint4 lower = inside ? w[i][2 * m + 1] : uint4{};
                    u32 a[8] = {upper.x, lower.x, upper.y, lower.y,
                                upper.z, lower.z, upper.w, lower.w};
                    UNROLL for (int n = 0; n < N; n++) mma(sums[m][n], a, x[i][n].x, x[i][n].y);
                    UNROLL for (int n = 0; n < N; n++) mma(sums[m][n], a + 4, x[i][n].z, x[i][n].w);
                }
            }
        }
    }

    /* Each pair of terms is a pass, the smallest first. Pairs below f32's last bit are left out. */
    METHOD void multiply(const mk_cuda_call &c) {
        bool plain = c.x_type == MK_GPU_TYPE_BF16 && is_aligned(c.x, c.hidden);
        int x_terms = c.x_type == MK_GPU_TYPE_BF16 ? 1 : c.x_type == MK_GPU_TYPE_F16 ? 2 : 3;
        NO_UNROLL for (int term = c.router.term_count - 1; term >= 0; term--) {
            if (plain)
                add_product<M * N == 1 ? 8 : 2>(c, term, [&](int token, int column) {
                    return *(const uint4 *)((const uint16_t *)c.x + (int64_t)token * c.hidden +
                                            column);
                });
            NO_UNROLL for (int x_term = min(x_terms - 1, 2 - term); !plain && x_term >= 0;
                           x_term--) add_product<1>(c, term, [&](int token, int column) {
                float x[8];
                u32 pairs[4];
                load_input(c, token, column, x);
                UNROLL for (int i = 0; i < 4; i++) {
                    pairs[i] = bf16_term(x[2 * i], x_term) | bf16_term(x[2 * i + 1], x_term) << 16;
                }
                return join_words(pairs);
            });
        }
    }

    METHOD void store(const mk_cuda_call &c) const {
        SHARED float parts[ROUTER_WARPS][4 * M * N / (M > 1 ? 2 : 1)][MK_GPU_LANES];
        constexpr int AT_ONCE = sizeof parts[0] / sizeof parts[0][0];
        UNROLL for (int done = 0; done < 4 * M * N; done += AT_ONCE) {
            if (done) block_barrier();
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                int at = done + i;
                parts[warp_index()][i][lane_index()] = sums[at / 4 / N][at / 4 % N][at % 4];
            }
            block_barrier();
            for (int i = warp_index(); i < AT_ONCE; i += ROUTER_WARPS) {
                float sum = 0;
                UNROLL for (auto &part : parts) sum += part[i][lane_index()];
                int at = done + i;
                int row = first_row + at / 4 / N * 16 + at % 4 / 2 * 8 + fragment_row();
                int token = first_token + at / 4 % N * 8 + 2 * fragment_column() + at % 2;
                if (row < c.last_logit && token < c.shape.tokens)
                    store_logit(c, token, row, sum + c.router.bias[row]);
            }
        }
    }
};

/* It runs even if no logit is wanted, since it also clears the counters. */
template <int M, int N> INLINE void compute_logit_tile(const mk_cuda_call &c) {
    follow_previous_kernel();
    if (block_index() == 0)
        for (int i = thread_index(); i < c.counter_count; i += MK_CUDA_ROUTER_THREADS)
            c.counts[i * MK_CUDA_COUNT_STRIDE] = 0;
    int row_blocks = ceil_div(c.last_logit - c.first_logit, 16 * M);
    if (!row_blocks) return;
    LogitTile<M, N> tile = {c.first_logit + block_index() % row_blocks * 16 * M,
                            block_index() / row_blocks * 8 * N};
    tile.multiply(c);
    tile.store(c);
}

CUDA_KERNEL(MK_CUDA_ROUTER_THREADS, 2) logits_16x8(ARGUMENTS mk_cuda_call c) {
    compute_logit_tile<1, 1>(c);
}

CUDA_KERNEL(MK_CUDA_ROUTER_THREADS, 1) logits_64x32(ARGUMENTS mk_cuda_call c) {
    compute_logit_tile<4, 4>(c);
}

/* Splits an expert's requests evenly, so that 130 make two tiles of about 65, not 128 and 2. */
INLINE void write_tiles(mk_cuda_tile *tiles, int tile_tokens, int expert, int count, int row) {
    int grain = tile_tokens % 16 ? 8 : 16;
    NO_UNROLL for (int first = 0, left = ceil_div(count, tile_tokens); left > 0; left--) {
        int height = min(count - first, ceil_div(count - first, left * grain) * grain);
        *tiles++ = {expert, first, height, row + first};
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
        write_tiles(routed.tiles + tile.x, routed.tile_tokens, expert, count, row);
        c.first_rows[expert] = row;
        row += count;
        tile.x += ceil_div(count, routed.tile_tokens);
    }
    for (int i = tile.y + thread_index(); i < routed.max_tiles; i += MK_CUDA_TOKEN_THREADS)
        routed.tiles[i] = {};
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
            write_tiles(shared.tiles, shared.tile_tokens, 0, c.shape.tokens, 0);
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
