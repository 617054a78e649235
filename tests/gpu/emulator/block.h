/* One block of a kernel on the CPU. Its threads are fibers, and the schedule is as unkind as CUDA
 * allows: a warp chosen by the seed runs as far as it can, and an asynchronous operation takes
 * effect only when something waits for it. So code that lacks a wait or a barrier computes wrong
 * results. */
#ifndef MK_TESTS_EMULATOR_BLOCK_H
#define MK_TESTS_EMULATOR_BLOCK_H

#include <boost/context/fiber.hpp>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

namespace emulator {

constexpr int LANES = 32;

/* A copy to shared memory that has started, but not landed. */
struct Copy {
    uint32_t to;
    const void *from;
    int bytes;
};

/* A lane's part of a wgmma that has started. Its registers are read when it ends. */
struct Multiplication {
    float *d;
    const uint32_t *a;
    uint64_t descriptor;
    int tokens;
    int64_t fenced; /* the time of the thread's last proxy fence */
};

/* Operations that have started, and are waited for in the groups that were committed. */
template <class Operation> struct Groups {
    std::deque<std::vector<Operation>> committed;
    std::vector<Operation> open;

    void commit() { committed.push_back(std::exchange(open, {})); }

    /* Takes out all but the newest `pending` groups. */
    std::vector<Operation> take(size_t pending) {
        std::vector<Operation> taken;
        for (; committed.size() > pending; committed.pop_front())
            taken.insert(taken.end(), committed.front().begin(), committed.front().end());
        return taken;
    }
};

struct Thread {
    int index = 0;
    boost::context::fiber fiber, scheduler;
    bool ready = true;
    Groups<Copy> copies;
    Groups<Multiplication> multiplications;
    int64_t fenced = 0;
    bool wgmma_fenced = false;
};

/* An instruction of a whole warp. It gets each lane's operands, and writes its results there. */
using WarpOperation = void (*)(void *const *lanes);

struct Mbarrier {
    int arrivals = 0, missing = 0, bytes = 0, phase = 0;
    std::vector<std::function<void()>> in_flight; /* each lands some copies and counts them off */
    std::vector<Thread *> waiting;
};

struct Launch {
    std::function<void()> kernel;
    int blocks, threads, shared_bytes;
};

class Block {
  public:
    Block(const Launch &launch, int index, bool previous_kernel_ended);
    ~Block();

    /* Until its threads have ended, or all that are left wait for the previous kernel. */
    void run(std::mt19937 &random);
    void end_previous_kernel();

    /* What the running thread can do. */
    void meet_warp(WarpOperation operation, void *operands);
    bool meet(int id, int count, bool vote); /* a count of 0 is all threads that have not ended */
    void wait_for_previous_kernel();
    void sleep(std::vector<Thread *> &list);
    void wake(std::vector<Thread *> &list);
    uint8_t *shared_at(uint32_t address, int bytes);
    void start(const Copy &copy);
    void land(const Copy &copy, bool ordinary);

    const Launch &launch;
    const int index;
    Thread *thread = nullptr;
    std::map<uint32_t, Mbarrier> mbarriers;
    int64_t time = 0;
    std::vector<int64_t> written; /* when cp.async last wrote each 16 bytes of shared memory */

  private:
    struct Warp {
        WarpOperation operation = nullptr;
        void *operands[LANES] = {};
        std::vector<Thread *> waiting;
        int ready = 0;
    };
    struct Barrier {
        std::vector<Thread *> waiting;
        bool votes = false, result = false;
    };

    void run_warp(int warp, std::mt19937 &random);
    bool land_awaited_copies();
    void open(Barrier &barrier);

    std::vector<Thread> threads;
    std::vector<Warp> warps;
    Barrier barriers[2];
    std::vector<uint8_t> shared;
    std::vector<Thread *> early;
    bool previous_kernel_ended;
    int alive;
};

extern Block *block; /* that is running */

/* Records the first thing that a kernel did wrong, which fails the next call that waits. */
void fail(const std::string &reason);

/* For planting faults: whether this wrapper is to do nothing, as if its calls had been deleted. */
bool is_left_out(const char *wrapper);

/* Makes a kernel known by name. The driver's parameters are copied when it is launched. */
using Binder = std::function<std::function<void()>(void **parameters)>;
bool add_kernel(const char *name, Binder binder);

template <class... A, size_t... I>
std::function<void()> bind_parameters(void (*kernel)(A...), void **parameters,
                                      std::index_sequence<I...>) {
    return [kernel, copies = std::make_tuple(*static_cast<A *>(parameters[I])...)] {
        std::apply(kernel, copies);
    };
}

template <class... A> bool add_kernel(const char *name, void (*kernel)(A...)) {
    return add_kernel(name, Binder([kernel](void **parameters) {
                          return bind_parameters(kernel, parameters,
                                                 std::index_sequence_for<A...>());
                      }));
}

#define ADD_KERNEL(name) static const bool added_##name = emulator::add_kernel(#name, name);

} // namespace emulator

#endif
