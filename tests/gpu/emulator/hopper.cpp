/* Barriers in shared memory, bulk copies and wgmma. */
#include "fragments.h"
#include "ptx_hopper.h"

using namespace emulator;

namespace {

Mbarrier &barrier_at(uint32_t address) {
    Mbarrier &barrier = block->mbarriers[address];
    if (!barrier.arrivals) fail("an mbarrier is used before it is initialised");
    return barrier;
}

void count_off(Mbarrier &barrier, int arrivals, int bytes) {
    barrier.missing -= arrivals;
    barrier.bytes -= bytes;
    if (barrier.missing < 0) fail("an mbarrier has too many arrivals");
    if (barrier.missing || barrier.bytes) return;
    barrier.missing = barrier.arrivals;
    barrier.phase ^= 1;
    block->wake(barrier.waiting);
}

/* Eight tokens' 16 columns, for a descriptor of K-major rows with the 128-byte swizzle. */
void read_tokens(const Multiplication &m, int first, Fragments &f) {
    uint32_t start = (m.descriptor & 0x3FFF) * 16, stride = (m.descriptor >> 32 & 0x3FFF) * 16;
    if (m.descriptor >> 49 != 1 << 13) fail("a descriptor has a base offset, or another swizzle");
    for (int i = 0; i < 16; i++) {
        int token = i / 2, half = i % 2;
        uint32_t address = start + first / 8 * stride + token * 128 + half * 16;
        address ^= (address >> 7 & 7) << 4;
        uint16_t values[8];
        memcpy(values, block->shared_at(address, 16), 16);
        for (int k = 0; k < 8; k++) f.b[8 * half + k][token] = Fragments::half_of(values[k], 0);
        if (address / 16 < block->written.size() && block->written[address / 16] > m.fenced)
            fail("wgmma reads what cp.async wrote, with no proxy fence between");
    }
}

/* Each warp of the warpgroup has its own 16 of the 64 rows, so it can finish alone. */
void finish_multiplications(void *const *operands) {
    auto of = [&](int lane) -> auto & {
        return *static_cast<std::vector<Multiplication> *>(operands[lane]);
    };
    for (size_t i = 0; i < of(0).size(); i++) {
        Fragments f;
        for (int lane = 0; lane < LANES; lane++) f.set_a(lane, of(lane).at(i).a);
        for (int first = 0; first < of(0)[i].tokens; first += 8) {
            read_tokens(of(0)[i], first, f);
            f.multiply([&](int lane) { return of(lane)[i].d + first / 2; });
        }
    }
}

} // namespace

void mbarrier_init(uint32_t barrier, int arrivals) {
    block->mbarriers[barrier].arrivals = block->mbarriers[barrier].missing = arrivals;
}

void mbarrier_arrive(uint32_t barrier) { count_off(barrier_at(barrier), 1, 0); }
void mbarrier_arrive_expecting(uint32_t barrier, int bytes) {
    count_off(barrier_at(barrier), 1, -bytes);
}

void mbarrier_arrive_after_copies(uint32_t address) {
    Mbarrier &barrier = barrier_at(address);
    commit_copies();
    barrier.in_flight.emplace_back([&barrier, copies = block->thread->copies.take(0)] {
        for (const Copy &copy : copies) block->land(copy, true);
        count_off(barrier, 1, 0);
    });
}

void copy_bulk(uint32_t to, const void *from, int bytes, uint32_t address) {
    Mbarrier &barrier = barrier_at(address);
    block->start({to, from, bytes});
    barrier.in_flight.emplace_back([&barrier, copy = Copy{to, from, bytes}] {
        block->land(copy, false);
        count_off(barrier, 0, copy.bytes);
    });
}

/* The loading warpgroup is the block's last. Its waits are left out apart from the others'. */
void mbarrier_wait(uint32_t address, int parity) {
    if (thread_index() >= block_threads() - 128 && is_left_out("the loader's mbarrier_wait"))
        return;
    Mbarrier &barrier = barrier_at(address);
    while (barrier.phase == parity) block->sleep(barrier.waiting);
}

void async_proxy_fence() {
    if (!is_left_out(__func__)) block->thread->fenced = block->time;
}

void wgmma_fence() { block->thread->wgmma_fenced = !is_left_out(__func__); }

/* Registers may be written after this, so the next wgmma needs a fence again. */
void wgmma_commit() {
    block->thread->multiplications.commit();
    block->thread->wgmma_fenced = false;
}

void start_wgmma(float *d, const uint32_t *a, uint64_t descriptor, int tokens) {
    if (!block->thread->wgmma_fenced) fail("a wgmma has no wgmma.fence before it");
    block->thread->multiplications.open.push_back(
        {d, a, descriptor, tokens, block->thread->fenced});
}

void wait_for_wgmma(int pending) {
    std::vector<Multiplication> due = block->thread->multiplications.take(pending);
    block->meet_warp(finish_multiplications, &due);
}
