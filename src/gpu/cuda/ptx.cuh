/* Every PTX instruction that the kernels use, one small wrapper each. The emulator has a twin of
 * this file, which defines the same guard. Hopper's own instructions are in ptx_hopper.cuh. */
#ifndef MK_GPU_CUDA_PTX_CUH
#define MK_GPU_CUDA_PTX_CUH

#include <stdint.h>

#define INLINE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define SHARED __shared__ __align__(32)
#define CONSTANT static __device__ const
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

/* `blocks` of that many threads should fit a multiprocessor at once. */
#define CUDA_KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void

/* A kernel's struct of arguments, which it may index and refer to without a copy. */
#define ARGUMENTS const __grid_constant__

#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

/* Threads and blocks */

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_index() { return blockIdx.x; }
INLINE int block_threads() { return blockDim.x; }
INLINE int grid_blocks() { return gridDim.x; }
INLINE void block_barrier() { __syncthreads(); }
INLINE bool block_any(bool value) { return __syncthreads_or(value); }

INLINE uint8_t *dynamic_shared() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return memory;
}

INLINE uint32_t shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

/* From sm_90 on, a kernel may start while the one before it runs. The first call waits until that
 * one has ended, and the second lets the next one start. */
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    PTX("griddepcontrol.wait;");
#endif
}

INLINE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    PTX("griddepcontrol.launch_dependents;");
#endif
}

/* Warps. All 32 lanes must take part. */

INLINE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(~0U, value, lane); }
INLINE uint32_t shuffle_xor(uint32_t value, int mask) { return __shfl_xor_sync(~0U, value, mask); }
INLINE void warp_barrier() { __syncwarp(); }
INLINE uint32_t warp_ballot(bool value) { return __ballot_sync(~0U, value); }

/* Arithmetic */

INLINE float as_float(uint32_t bits) { return __uint_as_float(bits); }
INLINE uint32_t as_uint(float value) { return __float_as_uint(value); }

/* Of the low 16 bits. */
INLINE float from_f16(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)bits));
    return value;
}

INLINE uint32_t to_f16(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE int add_byte_products(uint32_t a, uint32_t b, int sum) {
    return __dp4a((int)a, (int)b, sum);
}

INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
    return __byte_perm(low, high, picks);
}

#if __CUDA_ARCH__ >= 800
#define HAS_BF16_CONVERSION

INLINE uint32_t to_bf16_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* a * b + c for two bf16 at once, with one rounding. Subnormal numbers are kept. */
INLINE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

/* One half of a word, twice. Written so, it costs nothing, since the multiplication can pick halves
 * of its operands; pick_bytes() would cost an instruction. */
INLINE uint32_t repeat_half(uint32_t pair, int half) {
    uint32_t twice;
    if (half)
        asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h}; }"
            : "=r"(twice)
            : "r"(pair));
    else
        asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l}; }"
            : "=r"(twice)
            : "r"(pair));
    return twice;
}

/* Unlike fminf() and fmaxf(), these pass NaN on. */
INLINE float min_or_nan(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float approximate_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float approximate_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0U, value); }
INLINE uint32_t warp_min(uint32_t value) { return __reduce_min_sync(~0U, value); }

/* Tensor cores */

/* d += a * b, with g = lane / 4 and c = lane % 4:
 *   a[i] is row g + 8 (i % 2), in columns 2c + 8 (i / 2) and the next;
 *   b0 and b1 are the same two pairs of columns, of token g;
 *   d[i] is row g + 8 (i / 2) of token 2c + i % 2. */
INLINE void mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Lane l names the 16 bytes of row l % 8 of matrix l / 8. b[i] gets word c of row g of matrix i. */
INLINE void load_matrices(uint32_t *b, uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(address)
                 : "memory");
}

/* Memory */

/* For weights, which are read once: they do not push activations out of the first-level cache.
 * With .nc, ptxas would be free to delay the load until after a wait for the previous kernel. */
INLINE uint4 stream_16(const void *from) {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
}

/* From the second-level cache, for what another block or an overlapping kernel has written. */
template <class T> INLINE T load_coherent(const T *from) { return __ldcg(from); }

INLINE void device_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
INLINE int atomic_add(int *counter, int amount) { return atomicAdd(counter, amount); }

/* Gives the old value, and goes from `last` back to 0. */
INLINE uint32_t atomic_count(uint32_t *counter, uint32_t last) { return atomicInc(counter, last); }

/* By a whole warp. The address and the size are multiples of 16. */
INLINE void prefetch_to_l2(const uint8_t *from, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 == 0)
        PTX("cp.async.bulk.prefetch.L2.global [%0], %1;", "l"(from), "r"(bytes));
#else
    for (int at = threadIdx.x % 32 * 64; at < bytes; at += 32 * 64)
        PTX("prefetch.global.L2 [%0];", "l"(from + at));
#endif
}

/* Starts a copy to shared memory. The condition is inside the instruction: around it, the compiler
 * would make a branch and work the addresses out again there. */
INLINE void copy_16(uint32_t to, const void *from, bool wanted) {
    PTX("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }",
        "r"(to), "l"(from), "r"((uint32_t)wanted));
}

INLINE void commit_copies() { PTX("cp.async.commit_group;"); }

/* Until at most PENDING of this thread's committed groups are unfinished. */
template <int PENDING> INLINE void wait_for_copies() {
    PTX("cp.async.wait_group %0;", "n"(PENDING));
}

/* Hides where a value came from. The compiler then neither derives it again, nor reuses what it
 * derived from it earlier, nor moves its uses across a fence or a wait. */
INLINE void pin(uint32_t &value) { asm volatile("" : "+r"(value)); }
INLINE void pin(float &value) { asm volatile("" : "+f"(value)); }
template <class T> INLINE void pin(const T *&pointer) { asm("" : "+l"(pointer)); }
#endif

#endif
