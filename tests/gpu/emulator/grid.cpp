/* Kernels, one block after another in an order that the seed shuffles. If a kernel may overlap the
 * one before it, one of its blocks runs up to its wait before that one has even begun. */
#include "block.h"
#include "emulator.h"
#include <algorithm>
#include <cstring>
#include <numeric>

namespace emulator {
namespace {

struct Grid {
    Launch launch;
    std::vector<int> order;
    std::unique_ptr<Block> early;
};

std::map<std::string, Binder> &kernels() {
    static std::map<std::string, Binder> all;
    return all;
}

std::mt19937 random;
std::unique_ptr<Grid> pending;
std::string failure, reported;
const char *left_out;

void run_pending() {
    if (!pending) return;
    if (pending->early) {
        pending->early->end_previous_kernel();
        pending->early->run(random);
    }
    for (int index : pending->order)
        if (failure.empty()) Block(pending->launch, index, true).run(random);
    pending.reset();
}

} // namespace

void fail(const std::string &reason) {
    if (failure.empty()) failure = reason;
}

bool is_left_out(const char *wrapper) { return left_out && !strcmp(left_out, wrapper); }

bool add_kernel(const char *name, Binder binder) {
    return kernels().emplace(name, std::move(binder)).second;
}

} // namespace emulator

using namespace emulator;

const void *emulator_find_kernel(const char *name) {
    auto found = kernels().find(name);
    return found == kernels().end() ? nullptr : &found->second;
}

void emulator_launch(const void *kernel, int blocks, int threads, int shared_bytes, bool overlaps,
                     void **parameters) {
    auto grid = std::make_unique<Grid>();
    grid->launch = {(*static_cast<const Binder *>(kernel))(parameters), blocks, threads,
                    shared_bytes};
    grid->order.resize(blocks);
    std::iota(grid->order.begin(), grid->order.end(), 0);
    std::shuffle(grid->order.begin(), grid->order.end(), emulator::random);
    if (overlaps && pending && failure.empty()) {
        grid->early = std::make_unique<Block>(grid->launch, grid->order.back(), false);
        grid->order.pop_back();
        grid->early->run(emulator::random);
    }
    run_pending();
    pending = std::move(grid);
}

const char *emulator_finish(void) {
    run_pending();
    reported = std::exchange(failure, {});
    return reported.empty() ? nullptr : reported.c_str();
}

void emulator_seed(unsigned seed) { emulator::random.seed(seed); }
void emulator_leave_out(const char *wrapper) { left_out = wrapper; }
