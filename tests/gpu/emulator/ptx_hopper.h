/* The twins of src/gpu/cuda/ptx_hopper.cuh. hopper.cpp has most. */
#ifndef MK_GPU_CUDA_PTX_HOPPER_CUH
#define MK_GPU_CUDA_PTX_HOPPER_CUH

#include "ptx.h"

INLINE void warpgroup_barrier() { emulator::block->meet(1, 128, false); }

template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}

void mbarrier_init(uint32_t barrier, int arrivals);
void mbarrier_arrive(uint32_t barrier);
void mbarrier_arrive_expecting(uint32_t barrier, int bytes);
void mbarrier_arrive_after_copies(uint32_t address);
void mbarrier_wait(uint32_t address, int parity);
void copy_bulk(uint32_t to, const void *from, int bytes, uint32_t address);
void async_proxy_fence();

void wgmma_fence();
void wgmma_commit();
void wait_for_wgmma(int pending);
void start_wgmma(float *d, const uint32_t *a, uint64_t descriptor, int tokens);

template <int PENDING> void wgmma_wait() {
    if (!emulator::is_left_out(PENDING ? "wgmma_wait<1>" : "wgmma_wait<0>"))
        wait_for_wgmma(PENDING);
}

template <int N> void wgmma(float *d, const uint32_t *a, uint64_t descriptor) {
    start_wgmma(d, a, descriptor, N);
}

#endif
