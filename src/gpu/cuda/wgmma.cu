/* The GEMM for sm_90a. One block stays on each multiprocessor, and takes jobs from a counter. A job
 * is a tile by two row tiles. One warpgroup fills a ring of stages, and runs on into the next job
 * while the other two decode weights into registers and multiply with wgmma. */
#include "gpu/cuda/ptx_hopper.cuh"
#include "gpu/cuda/tiles.cuh"

constexpr int ROW_TILES = 2, THREADS = WARPGROUP * (ROW_TILES + 1), MAX_HEIGHT = MK_CUDA_WGMMA_TILE;

/* All threads start with 168 registers, which the loader shares with the others. */
constexpr int LOADER_REGISTERS = 56, MULTIPLIER_REGISTERS = 224;

struct Job {
    mk_cuda_tile tile; /* a count of 0 ends the block */
    int first_row_tile;
};

struct Control {
    uint64_t full[MK_CUDA_MAX_WGMMA_STAGES], empty[MK_CUDA_MAX_WGMMA_STAGES];
    Job jobs[MK_CUDA_MAX_WGMMA_STAGES]; /* by the stage in which each begins */
    int tickets[2];
};
static_assert(sizeof(Control) <= MK_CUDA_WGMMA_CONTROL_BYTES, "the host reserves room for it");

/* A thread's place in the ring. */
struct Ring {
    const mk_cuda_gemm &g;
    int stage = 0, parity = 0;

    METHOD Control &control() const {
        return *(Control *)(dynamic_shared() + g.stages * g.stage_bytes);
    }
    METHOD uint8_t *data() const { return dynamic_shared() + stage * g.stage_bytes; }
    METHOD u32 full() const { return shared_address(&control().full[stage]); }
    METHOD u32 empty() const { return shared_address(&control().empty[stage]); }
    METHOD void wait_until_full() const { mbarrier_wait(full(), parity); }
    METHOD void wait_until_empty() const { mbarrier_wait(empty(), parity ^ 1); }
    METHOD void advance() {
        if (++stage == g.stages) stage = 0, parity ^= 1;
    }
};

/* With an odd number of row tiles, the last warpgroup repeats one and stores nothing. */
INLINE int first_panel_of(const mk_cuda_gemm &g, const Job &job, int warpgroup) {
    return min(job.first_row_tile + warpgroup, g.weights.row_tiles - 1) * MK_CUDA_PANELS;
}

template <class L> INLINE void load_job(const mk_cuda_gemm &g, Ring &ring, const Job &job) {
    int thread = thread_index() % WARPGROUP, bytes = row_tile_bytes(g);
    TokenCopier<MAX_HEIGHT, WARPGROUP> copier(g, job.tile, thread);
    const uint8_t *weights =
        panel_data(g.weights, job.tile.expert, first_panel_of(g, job, thread % ROW_TILES));
    NO_UNROLL for (int record = 0; record < g.weights.records; record++, weights += bytes) {
        u32 stage = shared_address(ring.data());
        ring.wait_until_empty();
        if (thread < ROW_TILES) {
            if (record == 0 && thread == 0) ring.control().jobs[ring.stage] = job;
            mbarrier_arrive_expecting(ring.full(), bytes);
            copy_bulk(stage + SLICES<L> * slice_stride(g) + thread * bytes, weights, bytes,
                      ring.full());
        }
        copier.template copy<L>(g, stage, record);
        mbarrier_arrive_after_copies(ring.full());
        ring.advance();
    }
}

/* A block's first job is its index, and the counter hands out the rest. Each ticket is drawn a job
 * ahead, so that nobody waits for the atomic. */
template <class L> INLINE void load_jobs(const mk_cuda_gemm &g) {
    Ring ring = {g};
    int thread = thread_index() % WARPGROUP, row_blocks = ceil_div(g.weights.row_tiles, ROW_TILES);
    for (int ticket = block_index(), turn = 0; ticket < g.max_tiles * row_blocks; turn ^= 1) {
        Job job = {load_tile(g, ticket / row_blocks), ticket % row_blocks * ROW_TILES};
        if (!job.tile.count) break;
        int next = thread == 0 ? atomic_add(g.next_job, 1) : 0;
        load_job<L>(g, ring, job);
        if (thread == 0) ring.control().tickets[turn] = grid_blocks() + next;
        warpgroup_barrier();
        ticket = ring.control().tickets[turn];
    }
    commit_copies();
    wait_for_copies<0>();
    ring.wait_until_empty();
    if (thread == 0) ring.control().jobs[ring.stage].tile.count = 0;
    if (thread < ROW_TILES) mbarrier_arrive(ring.full());
    mbarrier_arrive(ring.full());
}

/* Rows of 128 bytes with the 128-byte swizzle, of which eight take 1024 bytes. */
INLINE uint64_t describe_tokens(u32 address) {
    return 1ULL << 62 | (1024ULL / 16) << 32 | (address & 0x3FFFF) / 16;
}

/* The two panels take turns: one is decoded while the other is multiplied. */
template <class L, int HEIGHT>
INLINE void multiply_job(const mk_cuda_gemm &g, Ring &ring, int warp,
                         float (&results)[2][MAX_HEIGHT / 2]) {
    float sums[2][HEIGHT / 2] = {};
    int own_records = SLICES<L> * slice_stride(g) + 2 * warp * g.weights.record_bytes;
    NO_UNROLL for (int record = 0; record < g.weights.records; record++) {
        ring.wait_until_full();
        async_proxy_fence();
        Record<L> panels[2];
        auto load_panel = [&](int p) {
            panels[p].template load<false>(g.weights,
                                           ring.data() + own_records + p * g.weights.record_bytes);
        };
        u32 a[2][4][4];
        UNROLL for (int turn = 0; turn < 2 * SLICES<L>; turn++) {
            int p = turn % 2, slice = turn / 2;
            if (turn < 2) load_panel(p);
            else wgmma_wait<1>(); /* a[p] is free again */
            UNROLL for (int j = 0; j < 4; j++) panels[p].decode(4 * slice + j, a[p][j]);
            UNROLL for (int i = 0; i < 16; i++) pin(a[p][i / 4][i % 4]);
            wgmma_fence();
            uint64_t tokens =
                describe_tokens(shared_address(ring.data()) + slice * slice_stride(g));
            UNROLL for (int j = 0; j < 4; j++) wgmma<HEIGHT>(sums[p], a[p][j], tokens + 2 * j);
            wgmma_commit();
        }
        /* If one stayed in flight over the loop's end, ptxas would serialise them all. */
        wgmma_wait<0>();
        if (lane_index() == 0) mbarrier_arrive(ring.empty());
        ring.advance();
    }
    UNROLL for (int i = 0; i < HEIGHT; i++) {
        pin(sums[i % 2][i / 2]);
        results[i % 2][i / 2] = sums[i % 2][i / 2];
    }
}

/* The instruction's height is a constant, so each multiple of 16 has a loop of its own. */
template <class L, int HEIGHT = 16>
INLINE void multiply_at_height(const mk_cuda_gemm &g, Ring &ring, int warp, int count,
                               float (&results)[2][MAX_HEIGHT / 2]) {
    if constexpr (HEIGHT < MAX_HEIGHT)
        if (count > HEIGHT)
            return multiply_at_height<L, HEIGHT + 16>(g, ring, warp, count, results);
    multiply_job<L, HEIGHT>(g, ring, warp, results);
}

template <class L> INLINE void multiply_jobs(const mk_cuda_gemm &g, int warp) {
    for (Ring ring = {g};;) {
        ring.wait_until_full();
        Job job = ring.control().jobs[ring.stage];
        job.tile.count = uniform(job.tile.count);
        if (!job.tile.count) return;
        int panel = first_panel_of(g, job, warp / 4) + warp % 4 * 2;
        float2 factors = load_factors(g.weights, job.tile.expert);
        float results[2][MAX_HEIGHT / 2];
        multiply_at_height<L>(g, ring, warp, job.tile.count, results);
        if (job.first_row_tile + warp / 4 < g.weights.row_tiles)
            store_panels(g, job.tile, panel, factors, results);
    }
}

template <class L> INLINE void run_block(const mk_cuda_gemm &g) {
    /* A stage is full when every loading thread's copies and both bulk copies have landed, and
     * empty when every multiplying warp is done with it. */
    if (thread_index() < g.stages) {
        Ring ring = {g, thread_index()};
        mbarrier_init(ring.full(), WARPGROUP + ROW_TILES);
        mbarrier_init(ring.empty(), 4 * ROW_TILES);
        async_proxy_fence();
    }
    block_barrier();
    if (g.wait != MK_CUDA_WAIT_LAST) wait_for_previous_kernel();
    start_next_kernel();
    int warp = uniform(warp_index());
    if (warp >= 4 * ROW_TILES) {
        shrink_registers<LOADER_REGISTERS>();
        load_jobs<L>(g);
        if (block_index() == 0) wait_for_previous_kernel();
    } else {
        grow_registers<MULTIPLIER_REGISTERS>();
        multiply_jobs<L>(g, warp);
    }
}

#define WGMMA_KERNEL(name, ...)                                                                    \
    CUDA_KERNEL(THREADS, 1) wgmma_##name(ARGUMENTS mk_cuda_gemm g) { run_block<layout_##name>(g); }
MK_CUDA_LAYOUTS(WGMMA_KERNEL)
