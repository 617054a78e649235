/* What all kernels use. */

#define KERNEL KERNEL_FOR(2)

/* OpenCL has no pointer into the middle of a buffer, so an array is two parameters. */
#define ARRAY(name) GLOBAL uint8_t *name##_memory, int64_t name##_offset
#define OPEN(type, name) GLOBAL type *name = (GLOBAL type *)(name##_memory + name##_offset)

/* The block's threads share the indices below `count`. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define FOR_BLOCK(i, count) for (int i = thread_index(); i < (count); i += MK_GPU_THREADS)

#define NOT_A_NUMBER as_float(0x7FC00000U)
#define LOWEST as_float(0xFF800000U)

INLINE int lane_index(void) { return thread_index() % MK_GPU_LANES; }
INLINE int warp_index(void) { return thread_index() / MK_GPU_LANES; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE float sigmoid(float x) { return 1 / (1 + exp(-x)); }
INLINE bool is_finite(float x) { return (as_uint(x) & 0x7F800000) != 0x7F800000; }

INLINE void split_words(uint4 four, uint32_t *words) {
    words[0] = four.x;
    words[1] = four.y;
    words[2] = four.z;
    words[3] = four.w;
}

INLINE uint4 join_words(const uint32_t *words) {
    uint4 four = {words[0], words[1], words[2], words[3]};
    return four;
}

/* An element of the caller's x or y, whose type is an enum mk_gpu_type. */
INLINE float load_typed(GLOBAL const uint8_t *array, int type, int64_t index) {
    if (type == MK_GPU_TYPE_F32) return ((GLOBAL const float *)array)[index];
    uint32_t bits = ((GLOBAL const uint16_t *)array)[index];
    return type == MK_GPU_TYPE_F16 ? from_f16(bits) : as_float(bits << 16);
}

INLINE void store_typed(GLOBAL uint8_t *array, int type, int64_t index, float value) {
    if (type == MK_GPU_TYPE_F32) ((GLOBAL float *)array)[index] = value;
    else
        ((GLOBAL uint16_t *)array)[index] =
            (uint16_t)(type == MK_GPU_TYPE_F16 ? to_f16(value) : to_bf16_pair(value, 0));
}

INLINE GLOBAL const struct mk_gpu_matrix *matrix_at(GLOBAL const uint8_t *weights, int index) {
    return (GLOBAL const struct mk_gpu_matrix *)weights + index;
}

/* 0 if the expert is not on the device. */
INLINE int expert_rows(GLOBAL const uint8_t *weights, int expert) {
    return matrix_at(weights, expert * MK_GPU_PROJECTIONS + MK_GPU_UP)->rows;
}

/* No kernel can refuse a wrong id, so its token comes out as NaN. */
enum { EMPTY_SLOT = -1, WRONG_ID = -2 };

INLINE int slot_expert(struct mk_gpu_requests r, GLOBAL const int32_t *ids, int token, int slot) {
    if (slot == r.top_k) return r.experts;
    int id = ids[token * r.top_k + slot];
    return id >= EMPTY_SLOT && id < r.experts ? id : WRONG_ID;
}

/* `routing_weights` is NULL if they have gone into the experts' input already. */
INLINE float slot_weight(struct mk_gpu_requests r, GLOBAL const float *routing_weights,
                         GLOBAL const float *shared_logits, int token, int slot) {
    if (slot < r.top_k) return routing_weights ? routing_weights[token * r.top_k + slot] : 1;
    return shared_logits ? sigmoid(shared_logits[token]) : 1;
}
