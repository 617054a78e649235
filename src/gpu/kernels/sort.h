/* A stable counting sort of the requests, with a block for each expert and no atomics. Counts pass
 * through floats, which hold them exactly: a chunk has fewer than 2^24 requests. */

/* Goes through this thread's run of tokens. Gives how many requests are the block's expert's, and
 * lists them unless `found` is NULL. */
INLINE int find_requests(struct mk_gpu_requests a, GLOBAL const int32_t *ids,
                         GLOBAL int32_t *found) {
    int run = ceil_div(a.tokens, MK_GPU_THREADS), count = 0;
    int end = min(a.tokens, (thread_index() + 1) * run);
    for (int token = thread_index() * run; token < end; token++)
        for (int slot = 0; slot < a.per_token; slot++) {
            if (slot_expert(a, ids, token, slot) != block_index()) continue;
            if (found) found[count] = token * a.per_token + slot;
            count++;
        }
    return count;
}

/* An expert that is not on the device gets none. */
KERNEL count_requests(struct mk_gpu_requests a, ARRAY(weights), ARRAY(ids), ARRAY(counts)) {
    SHARED float room[MK_GPU_THREADS];
    OPEN(const uint8_t, weights);
    OPEN(const int32_t, ids);
    OPEN(int32_t, counts);
    int count = expert_rows(weights, block_index()) ? find_requests(a, ids, 0) : 0;
    count = (int)block_sum(room, (float)count);
    if (thread_index() == 0) counts[block_index()] = count;
}

/* Finds the expert's offset, lists its requests from there, and cuts them into tiles. */
KERNEL scatter_requests(struct mk_gpu_requests a, ARRAY(ids), ARRAY(counts), ARRAY(sorted),
                        ARRAY(tiles)) {
    SHARED float room[MK_GPU_THREADS];
    SHARED int32_t thread_counts[MK_GPU_THREADS];
    OPEN(const int32_t, ids);
    OPEN(const int32_t, counts);
    OPEN(int32_t, sorted);
    OPEN(struct mk_gpu_tile, tiles);
    int expert = block_index(), count = counts[expert];
    bool last = expert == a.experts;
    int offset = 0, first_tile = 0;
    FOR_BLOCK(e, count || last ? expert : 0) {
        offset += counts[e];
        first_tile += ceil_div(counts[e], MK_GPU_TILE_TOKENS);
    }
    int own = count ? find_requests(a, ids, 0) : 0;
    thread_counts[thread_index()] = own;
    offset = (int)block_sum(room, (float)offset);
    first_tile = (int)block_sum(room, (float)first_tile);
    if (own) {
        int position = offset;
        for (int i = 0; i < thread_index(); i++) position += thread_counts[i];
        find_requests(a, ids, sorted + position);
    }
    int tile_count = ceil_div(count, MK_GPU_TILE_TOKENS);
    FOR_BLOCK(i, tile_count) {
        int done = i * MK_GPU_TILE_TOKENS;
        struct mk_gpu_tile tile = {expert, offset + done,
                                   min(count - done, (int)MK_GPU_TILE_TOKENS)};
        tiles[1 + first_tile + i] = tile;
    }
    if (last && thread_index() == 0) tiles[0].count = first_tile + tile_count;
}
