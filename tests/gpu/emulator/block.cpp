#include "block.h"

#include <algorithm>
#include <cstring>

namespace emulator {

Block *block;

namespace {

/* Stacks are kept for the next block, since mapping them would take longer than most kernels. */
struct Stacks {
    static constexpr size_t BYTES = 128 << 10,
                            SKEW = 64 * 5; /* which spreads them over the cache */
    static inline std::vector<std::unique_ptr<char[]>> all;
    static inline std::vector<void *> spare;

    static boost::context::stack_context allocate() {
        if (spare.empty()) {
            all.emplace_back(new char[BYTES + 64 * SKEW]);
            spare.push_back(all.back().get() + BYTES + all.size() % 64 * SKEW);
        }
        boost::context::stack_context stack;
        stack.size = BYTES;
        stack.sp = spare.back();
        spare.pop_back();
        return stack;
    }

    static void deallocate(boost::context::stack_context &stack) { spare.push_back(stack.sp); }
};

} // namespace

/* Shared memory starts as NaN in every float type. */
Block::Block(const Launch &launch_, int index_, bool ended)
    : launch(launch_), index(index_), written(launch.shared_bytes / 16), threads(launch.threads),
      warps(launch.threads / LANES), shared(launch.shared_bytes, 0xFF),
      previous_kernel_ended(ended), alive(launch.threads) {
    for (Warp &warp : warps) warp.ready = LANES;
    for (int i = 0; i < launch.threads; i++) {
        threads[i].index = i;
        threads[i].fiber = {std::allocator_arg, Stacks(),
                            [this, i](boost::context::fiber &&scheduler) {
                                threads[i].scheduler = std::move(scheduler);
                                launch.kernel();
                                threads[i].ready = false;
                                warps[i / LANES].ready--;
                                if (--alive == (int)barriers[0].waiting.size()) open(barriers[0]);
                                return std::move(threads[i].scheduler);
                            }};
    }
}

Block::~Block() = default;

void Block::run_warp(int warp, std::mt19937 &random) {
    for (int turn = 0, order = (int)(random() % LANES); warps[warp].ready; turn++) {
        thread = &threads[warp * LANES + (turn % LANES ^ order)];
        if (thread->ready) thread->fiber = std::move(thread->fiber).resume();
    }
}

bool Block::land_awaited_copies() {
    for (auto &[address, barrier] : mbarriers) {
        if (barrier.waiting.empty() || barrier.in_flight.empty()) continue;
        for (auto &operation : std::exchange(barrier.in_flight, {})) operation();
        return true;
    }
    return false;
}

void Block::run(std::mt19937 &random) {
    block = this;
    std::vector<int> ready;
    do {
        ready.clear();
        for (int warp = 0; warp < (int)warps.size(); warp++)
            if (warps[warp].ready) ready.push_back(warp);
        if (!ready.empty()) run_warp(ready[random() % ready.size()], random);
    } while (!ready.empty() || land_awaited_copies());
    if (alive && early.empty()) fail("a block hangs");
}

void Block::end_previous_kernel() {
    previous_kernel_ended = true;
    wake(early);
}

void Block::sleep(std::vector<Thread *> &list) {
    Thread *own = thread;
    list.push_back(own);
    own->ready = false;
    warps[own->index / LANES].ready--;
    own->scheduler = std::move(own->scheduler).resume();
}

void Block::wake(std::vector<Thread *> &list) {
    for (Thread *sleeper : list) {
        sleeper->ready = true;
        warps[sleeper->index / LANES].ready++;
    }
    list.clear();
}

void Block::meet_warp(WarpOperation operation, void *operands) {
    Warp &warp = warps[thread->index / LANES];
    if (warp.waiting.empty()) warp.operation = operation;
    warp.operands[thread->index % LANES] = operands;
    if (warp.operation != operation) {
        fail("the lanes of a warp are at different instructions");
        std::vector<Thread *> for_ever;
        return sleep(for_ever);
    }
    if (warp.waiting.size() < LANES - 1) return sleep(warp.waiting);
    operation(warp.operands);
    wake(warp.waiting);
}

void Block::open(Barrier &barrier) {
    barrier.result = std::exchange(barrier.votes, false);
    wake(barrier.waiting);
}

bool Block::meet(int id, int count, bool vote) {
    Barrier &barrier = barriers[id];
    barrier.votes |= vote;
    if ((int)barrier.waiting.size() + 1 == (count ? count : alive)) open(barrier);
    else sleep(barrier.waiting);
    return barrier.result;
}

void Block::wait_for_previous_kernel() {
    if (!previous_kernel_ended) sleep(early);
}

uint8_t *Block::shared_at(uint32_t address, int bytes) {
    if (address % 16 == 0 && address + (size_t)bytes <= shared.size())
        return shared.data() + address;
    fail("an address is misaligned, or outside the block's shared memory");
    static std::vector<uint8_t> nowhere(1 << 20);
    return nowhere.data();
}

/* The old bytes may be gone at once, and the new ones need not be there before a wait. */
void Block::start(const Copy &copy) {
    if ((uintptr_t)copy.from % 16 || copy.bytes % 16) fail("a copy is misaligned");
    memset(shared_at(copy.to, copy.bytes), 0xFF, copy.bytes);
}

void Block::land(const Copy &copy, bool ordinary) {
    memcpy(shared_at(copy.to, copy.bytes), copy.from, copy.bytes);
    if (ordinary && copy.to / 16 < written.size()) written[copy.to / 16] = ++time;
}

} // namespace emulator
