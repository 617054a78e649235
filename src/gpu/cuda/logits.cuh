/* The routers' matmul in f32: one logit by a block, or a tile of them on tensor cores. */
#ifndef MK_GPU_CUDA_LOGITS_CUH
#define MK_GPU_CUDA_LOGITS_CUH

#include "gpu/cuda/activations.cuh"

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

INLINE uint4 load_input_term(const mk_cuda_call &c, int token, int column, int term) {
    float x[8];
    u32 pairs[4];
    load_input(c, token, column, x);
    UNROLL for (int i = 0; i < 4; i++) {
        pairs[i] = bf16_term(x[2 * i], term) | bf16_term(x[2 * i + 1], term) << 16;
    }
    return join_words(pairs);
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
        auto as_they_are = [&](int token, int column) {
            return *(const uint4 *)((const uint16_t *)c.x + (int64_t)token * c.hidden + column);
        };
        int x_terms = c.x_type == MK_GPU_TYPE_BF16 ? 1 : c.x_type == MK_GPU_TYPE_F16 ? 2 : 3;
        if (x_terms == 1 && is_aligned(c.x, c.hidden)) {
            NO_UNROLL for (int term = c.router.term_count - 1; term >= 0; term--) {
                add_product<M * N == 1 ? 8 : 2>(c, term, as_they_are);
            }
            return;
        }
        NO_UNROLL for (int term = c.router.term_count - 1; term >= 0; term--) {
            NO_UNROLL for (int x_term = min(x_terms - 1, 2 - term); x_term >= 0; x_term--) {
                add_product<1>(c, term, [&](int token, int column) {
                    return load_input_term(c, token, column, x_term);
                });
            }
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

#endif
