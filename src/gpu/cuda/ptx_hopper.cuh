/* The instructions of sm_90a: barriers in shared memory, bulk copies and wgmma. The emulator has a
 * twin of this file too. */
#ifndef MK_GPU_CUDA_PTX_HOPPER_CUH
#define MK_GPU_CUDA_PTX_HOPPER_CUH

#include "gpu/cuda/ptx.cuh"

/* A barrier for the 128 threads of one warpgroup; only one warpgroup of a block may use it. */
INLINE void warpgroup_barrier() { PTX("bar.sync 1, 128;"); }

/* A warpgroup gives registers back to its block, or waits until it can take them. */
template <int COUNT> INLINE void shrink_registers() {
    PTX("setmaxnreg.dec.sync.aligned.u32 %0;", "n"(COUNT));
}

template <int COUNT> INLINE void grow_registers() {
    PTX("setmaxnreg.inc.sync.aligned.u32 %0;", "n"(COUNT));
}

/* An mbarrier's phase ends when it has had all its arrivals and all the bytes that it expects. */
INLINE void mbarrier_init(uint32_t barrier, int arrivals) {
    PTX("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(barrier), "r"(arrivals));
}

INLINE void mbarrier_arrive(uint32_t barrier) {
    PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(barrier));
}

INLINE void mbarrier_arrive_expecting(uint32_t barrier, int bytes) {
    PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(barrier), "r"(bytes));
}

/* Arrives once all of this thread's copy_16() calls so far have finished. */
INLINE void mbarrier_arrive_after_copies(uint32_t barrier) {
    PTX("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", "r"(barrier));
}

/* Until the phase of this parity has ended. On a new barrier, parity 1 counts as ended. */
INLINE void mbarrier_wait(uint32_t barrier, int parity) {
    PTX("{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra L; }",
        "r"(barrier), "r"(parity));
}

/* The copy engine moves the bytes, and counts them off on the barrier. */
INLINE void copy_bulk(uint32_t to, const void *from, int bytes, uint32_t barrier) {
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];",
        "r"(to), "l"(from), "r"(bytes), "r"(barrier));
}

/* wgmma and the copy engine see ordinary writes to shared memory only after this. */
INLINE void async_proxy_fence() { PTX("fence.proxy.async.shared::cta;"); }

INLINE void wgmma_fence() { PTX("wgmma.fence.sync.aligned;"); }
INLINE void wgmma_commit() { PTX("wgmma.commit_group.sync.aligned;"); }
template <int PENDING> INLINE void wgmma_wait() {
    PTX("wgmma.wait_group.sync.aligned %0;", "n"(PENDING));
}

/* Starts d += a * b for N tokens. Each warp of the warpgroup brings its own fragment. `a` and every
 * four of `d` are as for mma(), and the descriptor says where the tokens are in shared memory. */
template <int N> INLINE void wgmma(float *d, const uint32_t *a, uint64_t descriptor);

/* The instruction names each register of the sums, so each N has its own text. */
/* clang-format off */
#define SUMS(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_16 SUMS(0)
#define SUMS_32 SUMS_16, SUMS(8)
#define SUMS_48 SUMS_32, SUMS(16)
#define SUMS_64 SUMS_48, SUMS(24)
#define SUMS_80 SUMS_64, SUMS(32)
#define SUMS_96 SUMS_80, SUMS(40)
#define SUMS_112 SUMS_96, SUMS(48)
#define SUMS_128 SUMS_112, SUMS(56)
#define SUMS_144 SUMS_128, SUMS(64)
#define WGMMA(n, operands) \
    template <> METHOD void wgmma<n>(float *d, const uint32_t *a, uint64_t descriptor) { \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##n "}, " \
                     operands ", 1, 1, 1, 0;" \
                     : SUMS_##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor)); \
    }
WGMMA(16, "{%8, %9, %10, %11}, %12")
WGMMA(32, "{%16, %17, %18, %19}, %20")
WGMMA(48, "{%24, %25, %26, %27}, %28")
WGMMA(64, "{%32, %33, %34, %35}, %36")
WGMMA(80, "{%40, %41, %42, %43}, %44")
WGMMA(96, "{%48, %49, %50, %51}, %52")
WGMMA(112, "{%56, %57, %58, %59}, %60")
WGMMA(128, "{%64, %65, %66, %67}, %68")
WGMMA(144, "{%72, %73, %74, %75}, %76")
/* clang-format on */

#endif
