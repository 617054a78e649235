/* The GEMM, for many tokens. A block multiplies up to 64 sorted requests of one expert by 128 rows:
 * 64 of gate and the same 64 of up, or 128 of one matrix.
 *
 * It goes through the columns in chunks. Each thread decodes one K-block of one row into local
 * memory, as floats or as bf16, and the warps multiply from there. `halves` is a constant. */

enum {
    CHUNK_WORDS = 32,
    CHUNK_STRIDE = CHUNK_WORDS + 4, /* keeps neighbouring rows out of each other's banks */
    SIDE_ROWS = MK_GPU_TILE_ROWS / 2,
    ROW_WARPS = MK_GPU_TILE_ROWS / WARP_TILE,
    RESULT_STRIDE = MK_GPU_TILE_ROWS + 4,
    TILE_WORDS = (MK_GPU_TILE_ROWS + MK_GPU_TILE_TOKENS) * CHUNK_STRIDE,
};

/* Zeros past the matrix's end. */
INLINE void stage_weights(bool halves, GLOBAL const uint8_t *weights, int matrix, int row,
                          int kblock, LOCAL uint32_t *staged) {
    GLOBAL const struct mk_gpu_matrix *m = matrix_at(weights, matrix);
    float values[MK_KBLOCK] = {0};
    if (row < m->rows && kblock < m->kblocks)
        decode_kblock(weights, m, is_integer(m), row, kblock, values);
    UNROLL for (int first = 0; first < (halves ? MK_KBLOCK / 2 : MK_KBLOCK); first += 4) {
        uint32_t words[4];
        UNROLL for (int i = 0; i < 4; i++) {
            int at = halves ? 2 * (first + i) : first + i;
            words[i] = halves ? to_bf16_pair(values[at], values[at + 1]) : as_uint(values[at]);
        }
        *(LOCAL uint4 *)(staged + first) = join_words(words);
    }
}

/* Four words of a token's row, from `word` on, in the matrix's column order if it has one. */
INLINE uint4 load_token_words(bool halves, GLOBAL const uint32_t *row, GLOBAL const int32_t *order,
                              int word) {
    if (!order) return *(GLOBAL const uint4 *)(row + word);
    uint32_t words[4] = {0};
    UNROLL for (int i = 0; i < (halves ? 8 : 4); i++) {
        int column = order[(halves ? 2 * word : word) + i];
        if (column < 0) continue;
        if (halves) words[i / 2] |= (row[column / 2] >> 16 * (column % 2) & 0xFFFF) << 16 * (i % 2);
        else words[i] = row[column];
    }
    return join_words(words);
}

/* What a block works on. Each half of its rows is a side. */
struct tile {
    int expert, count;
    int matrices[2], first_rows[2];
    bool second; /* of a plain matmul's matrices */
};

INLINE int side_matrix(const struct tile *t, int side) {
    return side ? t->matrices[1] : t->matrices[0];
}

INLINE int side_row(const struct tile *t, int row) {
    return (row < SIDE_ROWS ? t->first_rows[0] : t->first_rows[1]) + row % SIDE_ROWS;
}

/* A row's result, from its sum. */
INLINE float finish_row(GLOBAL const uint8_t *weights, const struct tile *t, int row, float sum) {
    GLOBAL const struct mk_gpu_matrix *m = matrix_at(weights, side_matrix(t, row / SIDE_ROWS));
    row = side_row(t, row);
    return row < m->rows ? fma(sum, m->factor, row_bias(weights, m, row)) : 0;
}

/* The epilogue, for the `count` requests whose sums are in `results`. */
INLINE void write_results(bool halves, const struct mk_gpu_matmul *a, const struct tile *t,
                          GLOBAL const uint8_t *weights, GLOBAL const float *factors,
                          LOCAL const uint32_t *results, LOCAL const int32_t *members, int count,
                          GLOBAL float *out, GLOBAL float *more_out) {
    int rows = matrix_at(weights, t->matrices[1])->rows;
    int across = a->mode == MK_GPU_GATE_UP ? (int)SIDE_ROWS : MK_GPU_TILE_ROWS;
    int own = thread_index() % across, row = side_row(t, own);
    for (int i = thread_index() / across; i < count; i += MK_GPU_THREADS / across) {
        LOCAL const uint32_t *sums = results + i * RESULT_STRIDE + own;
        float value = finish_row(weights, t, own, as_float(sums[0]));
        int64_t at = (int64_t)members[i] * a->columns + row;
        if (a->mode == MK_GPU_PLAIN) {
            struct mk_gpu_target target = a->first;
            if (t->second) target = a->second;
            write_plain(target, rows, factors, members[i], row, value, t->second ? more_out : out);
        } else if (a->mode == MK_GPU_DOWN_SUM) {
            if (row < rows) out[at] = value;
        } else if (row < ceil_div(rows, MK_KBLOCK) * MK_KBLOCK) {
            float up = finish_row(weights, t, own + SIDE_ROWS, as_float(sums[SIDE_ROWS]));
            float h = row < rows ? activate(a, factors, members[i], value, up) : 0;
            if (halves) ((GLOBAL uint16_t *)more_out)[at] = (uint16_t)to_bf16_pair(h, 0);
            else out[at] = h;
        }
    }
}

/* Gives the first of its requests' sorted positions. A block with nothing to do has a count of 0.
 */
INLINE int find_tile(const struct mk_gpu_matmul *a, GLOBAL const uint8_t *weights,
                     GLOBAL const struct mk_gpu_tile *tiles, struct tile *t) {
    int index = block_index() / a->row_blocks, row_block = block_index() % a->row_blocks;
    struct mk_gpu_tile found = {0, index * MK_GPU_TILE_TOKENS, 0};
    bool plain = a->mode == MK_GPU_PLAIN, gate_up = a->mode == MK_GPU_GATE_UP;
    if (plain) found.count = min(a->requests.tokens - found.first, (int)MK_GPU_TILE_TOKENS);
    else if (index < tiles[0].count) found = tiles[1 + index];
    t->second = plain && row_block >= a->first.row_blocks;
    if (t->second) row_block -= a->first.row_blocks;
    t->expert = found.expert;
    t->matrices[1] = plain
                         ? (t->second ? a->second.matrix : a->first.matrix)
                         : found.expert * MK_GPU_PROJECTIONS + (gate_up ? MK_GPU_UP : MK_GPU_DOWN);
    t->matrices[0] = t->matrices[1] - (gate_up ? MK_GPU_UP - MK_GPU_GATE : 0);
    t->first_rows[0] = row_block * (gate_up ? (int)SIDE_ROWS : MK_GPU_TILE_ROWS);
    t->first_rows[1] = t->first_rows[0] + (gate_up ? 0 : SIDE_ROWS);
    t->count = t->first_rows[0] < matrix_at(weights, t->matrices[1])->rows ? found.count : 0;
    return found.first;
}

INLINE void multiply_tile(bool halves, const struct mk_gpu_matmul *a, GLOBAL const uint8_t *weights,
                          GLOBAL const uint32_t *inputs, GLOBAL const float *factors,
                          GLOBAL const struct mk_gpu_tile *tiles, GLOBAL const int32_t *sorted,
                          GLOBAL float *out, GLOBAL float *more_out, LOCAL uint32_t *room,
                          LOCAL int32_t *members) {
    struct tile t;
    int first = find_tile(a, weights, tiles, &t);
    if (t.count == 0) return;
    LOCAL int32_t *input_rows = members + MK_GPU_TILE_TOKENS;
    FOR_BLOCK(i, t.count) {
        members[i] = sorted ? sorted[first + i] : first + i;
        input_rows[i] = members[i] / (a->mode == MK_GPU_GATE_UP ? a->requests.per_token : 1);
    }
    block_barrier();

    int chunk_steps = halves ? 2 : 1, step_words = CHUNK_WORDS / chunk_steps;
    int own_step = thread_index() / MK_PANEL % chunk_steps;
    int own_row = thread_index() / (MK_PANEL * chunk_steps) * MK_PANEL + thread_index() % MK_PANEL;
    int warp_row = warp_index() % ROW_WARPS * WARP_TILE;
    int warp_token = warp_index() / ROW_WARPS * WARP_TILE;
    LOCAL uint32_t *tokens = room + MK_GPU_TILE_ROWS * CHUNK_STRIDE;
    struct lane_sums exact;
    struct tensor_sums rounded;
    if (halves) clear_tensor(&rounded);
    else clear_lanes(&exact);

    /* Gate and up share their staged tokens, unless a column order makes them take turns. */
    GLOBAL const struct mk_gpu_matrix *low = matrix_at(weights, t.matrices[0]);
    GLOBAL const struct mk_gpu_matrix *high = matrix_at(weights, t.matrices[1]);
    bool apart = low->order != high->order;
    int low_chunks = apart ? ceil_div(low->kblocks, chunk_steps) : 0;
    int chunks = low_chunks + ceil_div(high->kblocks, chunk_steps);
    NO_UNROLL for (int chunk = 0; chunk < chunks; chunk++) {
        int side = chunk >= low_chunks, kblock = (chunk - side * low_chunks) * chunk_steps;
        GLOBAL const struct mk_gpu_matrix *m = side ? high : low;
        GLOBAL const int32_t *order = m->order ? (GLOBAL const int32_t *)(weights + m->order) : 0;
        FOR_BLOCK(i, MK_GPU_TILE_TOKENS * CHUNK_WORDS / 4) {
            int token = i / (CHUNK_WORDS / 4), word = i % (CHUNK_WORDS / 4) * 4;
            uint4 words = {0, 0, 0, 0};
            if (token < t.count && kblock + word / step_words < m->kblocks) {
                int64_t input = input_rows[token];
                words = load_token_words(halves, inputs + input * a->input_kblocks * step_words,
                                         order, kblock * step_words + word);
            }
            *(LOCAL uint4 *)(tokens + token * CHUNK_STRIDE + word) = words;
        }
        if (own_row < MK_GPU_TILE_ROWS && (!apart || own_row / SIDE_ROWS == side))
            stage_weights(halves, weights, side_matrix(&t, own_row / SIDE_ROWS),
                          side_row(&t, own_row), kblock + own_step,
                          room + own_row * CHUNK_STRIDE + own_step * step_words);
        block_barrier();
        if (warp_token < t.count && (!apart || warp_row / SIDE_ROWS == side)) {
            LOCAL const uint32_t *x = tokens + warp_token * CHUNK_STRIDE;
            LOCAL const uint32_t *w = room + warp_row * CHUNK_STRIDE;
            if (halves) multiply_tensor(&rounded, x, w, CHUNK_WORDS, CHUNK_STRIDE);
            else multiply_lanes(false, &exact, x, w, CHUNK_WORDS, CHUNK_STRIDE);
        }
        block_barrier();
    }

    /* The room holds the sums of one warp's tokens at a time. */
    NO_UNROLL for (int done = 0; done < t.count; done += WARP_TILE) {
        if (warp_token == done && halves) store_tensor(&rounded, room + warp_row, RESULT_STRIDE);
        if (warp_token == done && !halves) store_lanes(&exact, room + warp_row, RESULT_STRIDE);
        block_barrier();
        write_results(halves, a, &t, weights, factors, room, members + done,
                      min(t.count - done, (int)WARP_TILE), out, more_out);
        block_barrier();
    }
}

/* A block for each run of rows of each tile. A plain matmul has neither `tiles` nor `sorted`. */
#define GEMM_KERNEL(name, halves, inputs)                                                          \
    KERNEL name(struct mk_gpu_matmul a, MATMUL_ARRAYS, ARRAY(tiles), ARRAY(sorted)) {              \
        SHARED uint32_t room[TILE_WORDS];                                                          \
        SHARED int32_t members[2 * MK_GPU_TILE_TOKENS];                                            \
        OPEN(const uint8_t, weights);                                                              \
        OPEN(const uint32_t, inputs);                                                              \
        OPEN(float, out);                                                                          \
        OPEN(float, more_out);                                                                     \
        OPEN(const float, factors);                                                                \
        OPEN(const struct mk_gpu_tile, tiles);                                                     \
        OPEN(const int32_t, sorted);                                                               \
        multiply_tile(halves, &a, weights, inputs, factors, tiles, sorted, out, more_out, room,    \
                      members);                                                                    \
    }

GEMM_KERNEL(gemm_f32, false, floats)
GEMM_KERNEL(gemm_bf16, true, narrow)
