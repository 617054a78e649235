/* Sums and maxima over a block, in a fixed order. `room` has a float for each thread. */

INLINE float reduce_pair(bool largest, float a, float b) { return largest ? fmax(a, b) : a + b; }

/* The first half of a reduction over those lanes of a warp that are `period` apart. */
INLINE void post_lanes(bool largest, LOCAL float *room, int period, float value) {
#ifdef HAS_LANE_EXCHANGE
    UNROLL for (int mask = period; mask < MK_GPU_LANES; mask *= 2) {
        value = reduce_pair(largest, value, exchange_lanes(value, mask));
    }
#endif
    room[thread_index()] = value;
}

/* The second, after a barrier: the result for `lane`, over the threads from `begin` to `end`. */
INLINE float collect_lanes(bool largest, LOCAL const float *room, int period, int lane, int begin,
                           int end) {
#ifdef HAS_LANE_EXCHANGE
    period = MK_GPU_LANES;
#endif
    float value = room[begin + lane];
    for (int i = begin + lane + period; i < end; i += period)
        value = reduce_pair(largest, value, room[i]);
    return value;
}

/* Every thread must call it, and every thread gets the result. */
INLINE float reduce_block(bool largest, LOCAL float *room, float value) {
    post_lanes(largest, room, 1, value);
    block_barrier();
    if (thread_index() == 0) room[0] = collect_lanes(largest, room, 1, 0, 0, MK_GPU_THREADS);
    block_barrier();
    value = room[0];
    block_barrier();
    return value;
}

INLINE float block_sum(LOCAL float *room, float value) { return reduce_block(false, room, value); }
INLINE float block_max(LOCAL float *room, float value) { return reduce_block(true, room, value); }
