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
    /* DEPTH records are in flight, and each is fetched anew as soon as it has been multiplied. */
    constexpr int DEPTH = L::WORDS > 8 && L::CODES != MK_CUDA_BF16 ? 1 : 2;
    constexpr int SUMS = L::FRAGMENTS / 2, PER_BLOCK = 8 / L::FRAGMENTS;
    Record<L> records[DEPTH];
    uint4 b[DEPTH];
    vector += 32 * fragment_column() + 8 * (fragment_row() % SUMS);
    auto fetch_weights = [&](int i, u32 k) {
        records[i].template load<true>(m, panel + k * (u32)(MK_CUDA_PANELS * m.record_bytes));
    };
    auto fetch_vector = [&](int i, u32 k) {
        b[i] = *(const uint4 *)(vector + (k / PER_BLOCK * MK_CUDA_K_BLOCK + k % PER_BLOCK * 16));
    };
    UNROLL for (int i = 0; i < DEPTH; i++) fetch_weights(i, max(0, min(first + i, last - 1)));
    follow_previous_kernel(); /* the first weights are on their way by now */
    UNROLL for (int i = 0; i < DEPTH; i++) fetch_vector(i, max(0, min(first + i, last - 1)));

    float sums[SUMS][4] = {};
    NO_UNROLL for (int k = first; k < last; k += DEPTH) {
        UNROLL for (int i = 0; i < DEPTH; i++) {
            if (i > 0 && k + i >= last) break;
            UNROLL for (int j = 0; j < L::FRAGMENTS; j++) {
                int fragment = j % SUMS * 2 + j / SUMS; /* neighbours go to different sums */
                u32 a[4];
                records[i].decode(fragment, a);
                mma(sums[fragment / 2], a, fragment % 2 ? b[i].z : b[i].x,
                    fragment % 2 ? b[i].w : b[i].y);
            }
            if (k + i + DEPTH >= last) continue;
            fetch_weights(i, k + i + DEPTH);
            fetch_vector(i, k + i + DEPTH);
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

/* What a warp works on. Kernels work it out again after their loops, which need all registers. */
struct Work {
    int token, slot, panel, part;
};

INLINE Work gate_up_work(const mk_cuda_call &c) {
    u32 block = block_index();
    pin(block);
    int top_k = c.shape.top_k, panels = c.kinds[MK_CUDA_ROUTED].up.row_tiles * MK_CUDA_PANELS;
    int shared_panels = c.kinds[MK_CUDA_SHARED].up.row_tiles * MK_CUDA_PANELS;
    u32 blocks = top_k * panels + (c.shape.per_token > top_k ? shared_panels : 0);
    int panel = (int)(block % blocks), slot = min((int)((u32)panel / panels), top_k);
    return {(int)(block / blocks), slot, panel - slot * panels, uniform(warp_index())};
}

INLINE Work down_work(const mk_cuda_call &c) {
    u32 block = block_index(), warp = uniform(warp_index()), panels = c.padded_hidden / 16;
    pin(block);
    pin(warp);
    return {(int)(block / panels), (int)(warp / c.down_parts), (int)(block % panels),
            (int)(warp % c.down_parts)};
}

INLINE const mk_cuda_experts &kind_of(const mk_cuda_call &c, const Work &work) {
    return c.kinds[work.slot == c.shape.top_k];
}

INLINE const mk_cuda_request *request_of(const mk_cuda_call &c, const Work &work) {
    return c.requests + work.token * c.shape.per_token + work.slot;
}

INLINE uint16_t *activated_row(const mk_cuda_call &c, const Work &work) {
    int64_t row = work.slot == c.shape.top_k ? work.token : work.token * c.shape.top_k + work.slot;
    return kind_of(c, work).activated + row * kind_of(c, work).columns;
}

/* A block for one panel of one request; its warps share out the columns. */
CUDA_KERNEL(GEMV_THREADS, 1) gemv_gate_up(ARGUMENTS mk_cuda_call c) {
    Work work = gate_up_work(c);
    follow_previous_kernel();
    int expert = load_coherent(&request_of(c, work)->expert);
    if (expert < 0) return;
    float2 sums = multiply_part(kind_of(c, work).up, expert, work.panel,
                                c.input + (int64_t)work.token * c.padded_hidden, work.part,
                                block_threads() / MK_GPU_LANES);
    work = gate_up_work(c);
    const mk_cuda_experts &experts = kind_of(c, work);
    int panel = work.panel;

    /* Memory would idle until the next kernel runs, so it fetches that kernel's first weights. */
    int64_t ahead = (int64_t)panel * c.prefetch_bytes;
    if (warp_index() == 0 && c.prefetch_bytes && ahead + c.prefetch_bytes <= experts.down.trailer)
        prefetch_to_l2(expert_data(experts.down, expert) + ahead, c.prefetch_bytes);

    RowTerms terms = {load_factors(experts.up, expert),
                      load_biases(experts.up, expert, panel, thread_index() % 8)};
    sums = sum_over_warps(sums);
    if (thread_index() >= 8) return;
    sums = terms.apply(sums.x, sums.y);
    uint16_t *to = activated_row(c, work) +
                   column_at_position(output_position(experts.up.gated, panel, thread_index()));
    const mk_gpu_activation &a = experts.activation;
    if (experts.up.gated) *to = (uint16_t)to_bf16_pair(gated_activation(a, sums), 0);
    else *(u32 *)to = to_bf16_pair(relu_squared(a, sums.x), relu_squared(a, sums.y));
}

/* A block for 16 columns of a token's result, with some warps for each of its requests. */
CUDA_KERNEL(GEMV_THREADS, 1) gemv_down(ARGUMENTS mk_cuda_call c) {
    Work work = down_work(c);
    float2 total = {0, 0};
    if (work.slot < c.shape.per_token) {
        int expert = load_coherent(&request_of(c, work)->expert);
        if (expert >= 0)
            total = multiply_part(kind_of(c, work).down, expert, work.panel, activated_row(c, work),
                                  work.part, c.down_parts);
        work = down_work(c);
        float weight = load_coherent(&request_of(c, work)->weight);
        if (expert >= 0) {
            const mk_cuda_matrix &down = kind_of(c, work).down;
            RowTerms terms = {load_factors(down, expert),
                              load_biases(down, expert, work.panel, fragment_row())};
            if (work.part > 0) terms.biases = {0, 0};
            total = terms.apply(total.x, total.y);
        }
        total = {weight * total.x, weight * total.y};
    }
    /* Even a block that had nothing to do must not end the call before the other kernels have. */
    wait_for_previous_kernel();
    float start = load_coherent(c.starts + work.token);
    total = sum_over_warps(total);
    if (thread_index() >= 8) return;
    int column = output_position(false, work.panel, thread_index());
    int64_t at = (int64_t)work.token * c.hidden + column;
    if (column < c.hidden) store_typed((uint8_t *)c.y, c.y_type, at, start + total.x);
    if (column + 1 < c.hidden) store_typed((uint8_t *)c.y, c.y_type, at + 1, start + total.y);
}
