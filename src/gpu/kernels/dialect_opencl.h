/* The kernels' words, in OpenCL C 1.2. Another dialect defines the same ones, and may add:
 *   HAS_LANE_EXCHANGE  exchange_lanes(), which reduce.h then uses in place of local memory;
 *   HAS_BF16_CONVERSION  to_bf16_pair(), which bf16.h has otherwise;
 *   HAS_TENSOR_CORES   struct tensor_sums and its three calls, whose twins are in warp_tile.h. */
#define uint8_t uchar
#define uint16_t ushort
#define int32_t int
#define uint32_t uint
#define int64_t long

/* `blocks` of it should fit a multiprocessor at once. */
#define KERNEL_FOR(blocks) __kernel __attribute__((reqd_work_group_size(MK_GPU_THREADS, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global /* a pointer's target is in device memory */
#define LOCAL __local   /* or in the block's, which SHARED declares */
#define SHARED __local __attribute__((aligned(32)))
#define CONSTANT __constant
#define NO_UNROLL _Pragma("unroll 1")

/* Unrolling keeps small arrays in a GPU's registers. On a CPU it only slows the compiler. */
#if defined(ON_CPU) && !defined(AS_FOR_GPU)
#define FOR_CPU
#define UNROLL
#else
#define UNROLL _Pragma("unroll")
#endif

#define thread_index() ((int)get_local_id(0))
#define block_index() ((int)get_group_id(0))
#define block_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

/* Of the low 16 bits. */
INLINE float from_f16(uint32_t bits) {
    uint16_t stored = (uint16_t)bits;
    return vload_half(0, (const half *)&stored);
}

/* To nearest, ties to even. */
INLINE uint32_t to_f16(float value) {
    uint16_t stored;
    vstore_half_rte(value, 0, (half *)&stored);
    return stored;
}

/* The bytes are signed. */
INLINE int add_byte_products(uint32_t a, uint32_t b, int sum) {
    char4 x = as_char4(a), y = as_char4(b);
    return sum + x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
}

/* Byte i is the one of the eight that the low three bits of nibble i of `picks` name. */
INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
    ulong bytes = (ulong)high << 32 | low;
    uint32_t picked = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        picked |= ((uint32_t)(bytes >> 8 * (picks >> 4 * i & 7)) & 0xFF) << 8 * i;
    }
    return picked;
}
