/* The experts for a few tokens. Nothing is sorted, and weights go straight to registers. A block
 * looks its layout up once, so the shared expert can have another than the routed ones. */
#include "gpu/cuda/epilogue.cuh"

constexpr int GEMV_THREADS = MK_CUDA_MAX_GEMV_WARPS * MK_GPU_LANES;

/* A warp multiplies records `first` to `last` of a panel by a vector. Lanes get the sums of rows g
 * and g + 8.
 *
 * The tensor cores take eight tokens, and there is only one. So each of the eight brings the
 * vector's columns for two of the record's fragments, which is one load of 16 bytes. Fragments 2n
 * and 2n + 1 go to sums[n], of which only token n's column is of use. */
template <class L>
INLINE float2 panel_times_vector(const mk_cuda_matrix &m, const uint8_t *panel,
                                 const uint16_t *vector, int first, int last) {
    constexpr int DEPTH = L::WORDS > 8 && L::CODES != MK_CUDA_BF16 ? 1 : 2; /* records in flight */
    constexpr int SUMS = L::FRAGMENTS / 2;
    constexpr int PER_BLOCK = 8 / L::FRAGMENTS;
    int stride = MK_CUDA_PANELS * m.record_bytes;
    float sums[SUMS][4] = {};
    panel += (int64_t)first * stride;
    vector += 32 * fragment_column() + 8 * (fragment_row() % SUMS);
    NO_UNROLL for (int k = first; k < last; k += DEPTH, panel += DEPTH * stride) {
        Record<L> records[DEPTH];
        uint4 b[DEPTH];
        UNROLL for (int i = 0; i < DEPTH; i++) {
            if (i == 0 || k + i < last) records[i].template load<true>(m, panel + i * stride);
        }
        if (k == first) follow_previous_kernel(); /* the first weights are on their way by now */
        UNROLL for (int i = 0; i < DEPTH; i++) {
            u32 record = k + i,
                column = record / PER_BLOCK * MK_CUDA_K_BLOCK + record % PER_BLOCK * 16;
            if (i == 0 || k + i < last) b[i] = *(const uint4 *)(vector + column);
        }
        UNROLL for (int i = 0; i < DEPTH; i++) {
            if (i > 0 && k + i >= last) break;
            UNROLL for (int j = 0; j < L::FRAGMENTS; j++) {
                int fragment = j % SUMS * 2 + j / SUMS; /* neighbours go to different sums */
                u32 a[4];
                records[i].decode(fragment, a);
                mma(sums[fragment / 2], a, fragment % 2 ? b[i].z : b[i].x,
                    fragment % 2 ? b[i].w : b[i].y);
            }
        }
    }
    float2 total = {0, 0};
    UNROLL for (int n = 0; n < SUMS; n++) {
        if (fragment_column() != n / 2) continue;
        total.x += sums[n][n % 2];
        total.y += sums[n][2 + n % 2];
    }
    return {total.x + exchange_lanes(total.x, 1), total.y + exchange_lanes(total.y, 1)};
}

/* Part `part` of `parts` of a panel's columns. Only lanes with c = 0 get the result. */
INLINE float2 multiply_part(const mk_cuda_matrix &m, int expert, int panel, const uint16_t *vector,
                            int part, int parts) {
    float2 sums = {0, 0};
    int first = m.records * part / parts, last = m.records * (part + 1) / parts;
    const uint8_t *data = panel_data(m, expert, panel);
    with_layout(m.layout, [&](auto layout) {
        sums = panel_times_vector<decltype(layout)>(m, data, vector, first, last);
    });
    return sums;
}

/* Adds up the warps' results in a fixed order. Thread g < 8 gets those of rows g and g + 8. */
INLINE float2 sum_over_warps(float2 own) {
    SHARED float2 parts[MK_CUDA_MAX_GEMV_WARPS][8];
    if (fragment_column() == 0) parts[warp_index()][fragment_row()] = own;
    block_barrier();
    float2 sums = {0, 0};
    if (warp_index() != 0) return sums;
    for (int warp = lane_index() / 8; warp < block_threads() / MK_GPU_LANES; warp += 4) {
        sums.x += parts[warp][lane_index() % 8].x;
        sums.y += parts[warp][lane_index() % 8].y;
    }
    UNROLL for (int mask = 8; mask < MK_GPU_LANES; mask *= 2) {
        sums.x += exchange_lanes(sums.x, mask);
        sums.y += exchange_lanes(sums.y, mask);
    }
    return sums;
}

INLINE uint16_t *activated_row(const mk_cuda_call &c, int token, int slot) {
    const mk_cuda_experts &experts = c.kinds[slot == c.shape.top_k];
    int64_t row = slot == c.shape.top_k ? token : token * c.shape.top_k + slot;
    return experts.activated + row * experts.columns;
}

/* A block for one panel of one request; its warps share out the columns. */
CUDA_KERNEL(GEMV_THREADS, 1) gemv_gate_up(ARGUMENTS mk_cuda_call c) {
    int top_k = c.shape.top_k, panels = c.kinds[MK_CUDA_ROUTED].up.row_tiles * MK_CUDA_PANELS;
    int shared_panels = c.kinds[MK_CUDA_SHARED].up.row_tiles * MK_CUDA_PANELS;
    int blocks = top_k * panels + (c.shape.per_token > top_k ? shared_panels : 0);
    int token = block_index() / blocks, panel = block_index() % blocks;
    int slot = min(panel / panels, top_k);
    panel -= slot * panels;
    const mk_cuda_experts &experts = c.kinds[slot == top_k];

    follow_previous_kernel();
    int expert = load_coherent(&c.requests[token * c.shape.per_token + slot].expert);
    if (expert < 0) return;
    float2 sums =
        multiply_part(experts.up, expert, panel, c.input + (int64_t)token * c.padded_hidden,
                      uniform(warp_index()), block_threads() / MK_GPU_LANES);

    /* Memory would idle until the next kernel runs, so it fetches that kernel's first weights. */
    int64_t ahead = (int64_t)panel * c.prefetch_bytes;
    if (warp_index() == 0 && c.prefetch_bytes && ahead + c.prefetch_bytes <= experts.down.trailer)
        prefetch_to_l2(expert_data(experts.down, expert) + ahead, c.prefetch_bytes);

    RowTerms terms = {load_factors(experts.up, expert),
                      load_biases(experts.up, expert, panel, thread_index() % 8)};
    sums = sum_over_warps(sums);
    if (thread_index() >= 8) return;
    sums = terms.apply(sums.x, sums.y);
    uint16_t *to = activated_row(c, token, slot) +
                   column_at_position(output_position(experts.up.gated, panel, thread_index()));
    const mk_gpu_activation &a = experts.activation;
    if (experts.up.gated) *to = (uint16_t)to_bf16_pair(gated_activation(a, sums), 0);
    else *(u32 *)to = to_bf16_pair(relu_squared(a, sums.x), relu_squared(a, sums.y));
}

/* A block for 16 columns of a token's result, with some warps for each of its requests. */
CUDA_KERNEL(GEMV_THREADS, 1) gemv_down(ARGUMENTS mk_cuda_call c) {
    int panels = c.padded_hidden / 16, token = block_index() / panels,
        panel = block_index() % panels;
    int slot = uniform(warp_index()) / c.down_parts, part = uniform(warp_index()) % c.down_parts;
    float2 total = {0, 0};
    if (slot < c.shape.per_token) {
        const mk_cuda_request *request = c.requests + token * c.shape.per_token + slot;
        int expert = load_coherent(&request->expert);
        float weight = load_coherent(&request->weight);
        if (expert >= 0) {
            const mk_cuda_matrix &down = c.kinds[slot == c.shape.top_k].down;
            total = multiply_part(down, expert, panel, activated_row(c, token, slot), part,
                                  c.down_parts);
            RowTerms terms = {load_factors(down, expert),
                              load_biases(down, expert, panel, fragment_row())};
            if (part > 0) terms.biases = {0, 0};
            total = terms.apply(total.x, total.y);
        }
        total = {weight * total.x, weight * total.y};
    }
    wait_for_previous_kernel(); /* if this block had nothing to do, the call must still not end
                                   first */
    float start = load_coherent(c.starts + token);
    total = sum_over_warps(total);
    if (thread_index() >= 8) return;
    int column = output_position(false, panel, thread_index());
    int64_t at = (int64_t)token * c.hidden + column;
    if (column < c.hidden) store_typed((uint8_t *)c.y, c.y_type, at, start + total.x);
    if (column + 1 < c.hidden) store_typed((uint8_t *)c.y, c.y_type, at + 1, start + total.y);
}
